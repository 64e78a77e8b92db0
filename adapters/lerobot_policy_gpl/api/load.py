"""`load`: from a run or a base to an agent."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from gpl.config import BASE_INPUT_CHOICES, BaseInputs
from gpl.data.robot import RobotInterface
from gpl.data.trajectory import Trajectory
from gpl.errors import CheckpointError, ConfigError
from gpl.inference.agent import Agent
from gpl.inference.alarm import Alarm
from gpl.outcomes.scorers import SCORERS
from gpl.replanning.options import load_meta_policy
from gpl.requests.context import RequestContext
from gpl.requests.parser import RequestLike, compile_requests, list_requests
from gpl.requests.types import Like
from gpl.runs.manifest import ALARM_FILE, MANIFEST_FILE, SCRATCH_DIRECTORY, Manifest, get_weights_filename
from gpl.runs.run import Run
from gpl.settings import Settings
from gpl.utils.validation import match_choice
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint, resolve_source
from lerobot_policy_gpl.backbones.protocol import Base

logger = logging.getLogger(__name__)


@torch.inference_mode(False)  # Weights that are created in inference mode cannot take part in steering's gradients.
def load(
    run: str | Path,
    *,
    revision: str | None = None,
    base: str | Path | None = None,
    base_inputs: BaseInputs = "auto",
    rename: Mapping[str, str] | None = None,
    device: str | None = None,
    compile: bool | None = None,
    trainable: bool = False,
    settings: Settings | None = None,
    steer: RequestLike = None,
    classes: Mapping[str, Sequence[Trajectory]] | None = None,
    descriptions: Mapping[str, str] | None = None,
) -> Agent:
    """Load the agent of a run, or the stock policy of a base.

    Args:
        run: A run or a base: a directory, a Hub id with an optional `@REVISION`, or a bundled base's name.
        revision: The Hub revision of `run`.
        base: The location of the run's base, if it has moved since the fit.
        base_inputs: For a stock base, the LeRobot version whose input preprocessing to use: "current" or
            "lerobot-0.4". "auto" detects the one that trained it. A run always uses the inputs of its fit.
        rename: The run's camera key for each of your camera keys that differs.
        device: A PyTorch device. None selects CUDA if it is available.
        compile: Whether to use compiled passes or eager ones. None compiles them only on a CUDA GPU, before an
            episode's first action.
        trainable: Whether to keep the LoRA separate from its layers, so that it can be trained further.
        settings: The inference settings.
        steer: The default request of the agent's episodes.
        classes: Example trajectories by class name. They are learned before `steer` is applied.
        descriptions: A few words for some of the modes or classes, by name, which free-text requests are matched to.

    Raises:
        CheckpointError: If the run or its base is missing, unfinished or damaged, or they do not match.
        Refusal: Of another subclass, if an argument is invalid.
    """
    settings = settings or Settings()
    rename = rename or {}
    SCORERS.get(settings.scorer)  # An unknown name raises before the base loads.
    base_inputs = cast(BaseInputs, match_choice(base_inputs, BASE_INPUT_CHOICES, "base_inputs"))
    location = resolve_source(run, revision, kind="run or base")
    directory = location.fetch_files(MANIFEST_FILE, "config.json")
    if not (directory / MANIFEST_FILE).exists():
        _check_base_directory(directory, run)
        if base is not None or list_requests(steer) or classes or descriptions:
            raise ConfigError(f"{run} is a stock base, which takes no request or other base. Fit a run with `gpl fit`.")
        return _load_stock_agent(run, revision, base_inputs, rename, device, compile, settings)
    if base_inputs != "auto":
        raise ConfigError(f"{run} is a run, which uses the inputs of its fit. Set base_inputs in the fit's config.")

    manifest = Manifest.from_directory(directory)
    location.fetch_files(get_weights_filename(manifest.id), ALARM_FILE)
    weights = manifest.read_weights(directory)
    alarm = Alarm.from_directory(directory, manifest.id)
    interface = manifest.interface.rename_cameras(rename)
    if not classes:
        _check_requests(steer, descriptions or {}, manifest)
    load_meta_policy(settings, has_run=True)
    checkpoint = find_base(manifest, base)
    settings.resolve_action_horizon(checkpoint.spec.execute, checkpoint.spec.chunk)

    backbone = checkpoint.load_backbone(device, manifest.config.precision, compile)
    manifest.check_base(backbone.identity)
    fitted_run = Run.from_weights(manifest, weights, backbone)
    agent = Agent(backbone, interface, fitted_run, settings)
    agent.alarm = alarm
    if not trainable:
        backbone.finish()
    if classes:
        agent.learn(classes)
    agent.describe(descriptions or {})
    agent.steer(steer)
    return agent


def _check_base_directory(directory: Path, source: str | Path) -> None:
    """Check that a directory without a manifest holds a base."""
    if (directory / SCRATCH_DIRECTORY).exists():
        raise CheckpointError(f"The fit in {source} is unfinished. Repeat its `gpl fit` command with --resume.")
    if not (directory / "config.json").exists():
        raise CheckpointError(f"{source} is neither a run nor a base: it has no {MANIFEST_FILE} and no config.json.")


def _load_stock_agent(
    source: str | Path,
    revision: str | None,
    base_inputs: BaseInputs,
    rename: Mapping[str, str],
    device: str | None,
    compile: bool | None,
    settings: Settings,
) -> Agent:
    base = open_base(source, revision).with_inputs(base_inputs)
    if not isinstance(base, Checkpoint):
        raise CheckpointError(
            f"{source} is an encoder, which has no action head. Train one with `gpl fit --base {source}`."
        )
    base.check_state_key()
    interface = RobotInterface.from_base(base.spec).rename_cameras(rename)
    settings.resolve_action_horizon(base.spec.execute, base.spec.chunk)
    load_meta_policy(settings, has_run=False)
    if base.spec != base.with_inputs("current").spec:
        logger.info("\n".join(base.describe_inputs()))
    backbone = base.load_backbone(device, compile=compile)
    return Agent(backbone, interface, settings=settings)


def _check_requests(steer: RequestLike, descriptions: Mapping[str, str], manifest: Manifest) -> None:
    """Validate the requests before the base loads, except each `Like`, which needs the planner."""
    requests = [request for request in list_requests(steer) if not isinstance(request, Like)]
    compile_requests(requests, RequestContext(manifest.plans).with_descriptions(descriptions))


def resolve_agent(run: Agent | str | Path, steer: RequestLike = None, **load_options: Any) -> Agent:
    """Return an agent with the request `steer`.

    Args:
        run: An agent, which is not changed, or the first argument of `load`.
        steer: A request. None keeps the agent's.
        load_options: The other arguments of `load`.

    Raises:
        TypeError: If `run` is an agent and there are `load_options`.
    """
    if not isinstance(run, Agent):
        return load(run, steer=steer, **load_options)
    if load_options:
        raise TypeError(f"{', '.join(load_options)} must be given when the agent is loaded.")
    return run if steer is None else run.variant(steer)


def find_base(manifest: Manifest, moved_source: str | Path | None = None) -> Base:
    """Open a run's base, with its spec for the run's robot.

    Args:
        manifest: The run's manifest.
        moved_source: The base's location, if it is not the one in `manifest`.

    Raises:
        CheckpointError: If the base is no longer at the directory in `manifest`.
    """
    if moved_source is not None:
        base = open_base(moved_source)
    else:
        recorded_path = Path(manifest.base.source)
        if recorded_path.is_absolute() and not recorded_path.exists():
            raise CheckpointError(
                f"This run's base, {manifest.base}, is no longer there. Give its new location with --base."
            )
        base = open_base(manifest.base.source, manifest.base.revision, manifest.base.adapted_model)
    interface = manifest.interface
    slots = list(interface.used_cameras.values())
    return base.with_robot(slots, len(interface.state), len(interface.action), manifest.config)
