"""Builds every pass that an episode can need before its first action, so that none compiles in mid-episode."""

from collections.abc import Collection
from itertools import product

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.backbone import Backbone, EncodedObservations, ObservationBatch
from gpl.data.robot import RobotInterface
from gpl.inference.denoising import ChunkSampler
from gpl.models.planner import Planner
from gpl.nn.rng import make_generator
from gpl.nn.runner import round_up_batch_size
from gpl.requests.constraint import PlanConstraint
from gpl.settings import Settings


@torch.inference_mode(False)
@torch.no_grad()
def build_passes(
    sampler: ChunkSampler,
    planner: Planner | None,
    interface: RobotInterface,
    settings: Settings,
    max_batch_size: int,
    prompt_lengths: Collection[int],
    uses_monitor: bool,
) -> None:
    """Run each pass on synthetic observations, for every padded batch size and prompt length that is not yet warm.

    Args:
        sampler: The agent's chunk sampler, with its backbone.
        planner: The run's planner, or None for the stock policy.
        interface: The robot's cameras and state.
        settings: The agent's settings.
        max_batch_size: The maximum number of observations in one pass.
        prompt_lengths: A subset of `Backbone.prompt_lengths`.
        uses_monitor: Whether a meta-policy or an alarm reads the signals.
    """
    backbone = sampler.backbone
    is_steered = settings.steering > 0
    camera_count = len(interface.used_cameras)
    bucket_count = round_up_batch_size(max_batch_size).bit_length()
    batch_sizes = [2**exponent for exponent in range(bucket_count)]
    for batch_size, prompt_length in product(batch_sizes, prompt_lengths):
        shapes = (batch_size, prompt_length, camera_count)
        key = (sampler, planner, settings.draws, is_steered, uses_monitor, shapes)
        if key in backbone.runner.warm_keys:
            continue
        inputs = _make_synthetic_inputs(backbone, interface, batch_size)
        encoded = EncodedObservations(backbone.encode(inputs, prompt_length), inputs.state)
        _run_planner_and_sampler(sampler, planner, encoded, settings, uses_monitor)
        backbone.runner.warm_keys.add(key)


def _make_synthetic_inputs(backbone: Backbone, interface: RobotInterface, batch_size: int) -> ObservationBatch:
    """Return a batch of random images. Constant ones would make the comparison with the eager path trivial."""
    generator = make_generator(0)
    image_size = backbone.spec.image_size
    image_shape = (batch_size, 3, image_size, image_size)
    images = {slot: torch.rand(image_shape, generator=generator) for slot in interface.used_cameras.values()}
    state = torch.zeros(batch_size, len(interface.state))
    return ObservationBatch(images, state, [""] * batch_size)


def _run_planner_and_sampler(
    sampler: ChunkSampler, planner: Planner | None, encoded: EncodedObservations, settings: Settings, uses_monitor: bool
) -> None:
    plans = None
    modes = None
    if planner is not None:
        plans, modes = _run_planner(planner, sampler.backbone, encoded, settings, uses_monitor)
    spec = sampler.backbone.spec
    noise_shape = (len(encoded.state), 1, spec.chunk, spec.max_action)
    noise = torch.randn(noise_shape, generator=make_generator(0))
    sampler.sample_chunks(encoded.prefix, encoded.state, noise, plans, modes)


def _run_planner(
    planner: Planner, backbone: Backbone, encoded: EncodedObservations, settings: Settings, uses_monitor: bool
) -> tuple[Float[Tensor, "batch plan"], Int[Tensor, "batch"]]:
    """Return a normalized plan and its mode for each row, sampled under a request for one mode."""
    batch_size = len(encoded.state)
    task = planner.space.tasks[0]
    mode = planner.get_task_modes(task)[0]
    tasks = [task] * batch_size
    constraints = [PlanConstraint("", frozenset([mode]))] * batch_size
    generators = [make_generator(row) for row in range(batch_size)]
    samples, _ = planner.sample_plans(
        encoded.prefix.context,
        encoded.state,
        tasks,
        constraints,
        settings.draws,
        settings.steering,
        generators,
        runner=backbone.runner,
    )
    plans = samples[:, 0]
    if uses_monitor:
        planner.compute_signals(encoded, tasks, plans, [mode] * batch_size, backbone.runner)
    return plans, torch.full((batch_size,), mode)
