"""Which modes an instruction names, when it is not one of the demos' instructions.

The text is matched to the modes' names and descriptions first. If that fails, the base is asked: the instruction names
a mode if it moves the plan-free actions most of the way to those of that mode's plan.
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from gpl.backbone import EncodedObservations
from gpl.errors import RequestError
from gpl.nn import flow
from gpl.requests.constraint import PlanConstraint
from gpl.requests.context import RequestContext
from gpl.requests.free_text import match_free_text
from gpl.requests.parser import compile_requests
from gpl.runs.run import Run

MAX_REMAINING_FRACTION = 0.5  # of the distance to a mode's actions, that the instruction may leave
MIN_RELATIVE_DISTANCE = 0.25  # to a mode's actions without the instruction, over that to the nearest other mode's


def match_named_modes(instruction: str, context: RequestContext, task_modes: Sequence[int]) -> PlanConstraint | None:
    """Return the request that `instruction` is as free text, or None unless it selects only some of `task_modes`."""
    try:
        request = compile_requests(match_free_text(instruction, context), context)
    except RequestError:
        return None
    if request is None or request.has_penalties:
        return None
    named_count = len(request.modes.intersection(task_modes))
    return request if 0 < named_count < len(task_modes) else None


@torch.no_grad()
def infer_named_mode(
    run: Run, task: str, with_instruction: EncodedObservations, encode_with_task: Callable[[], EncodedObservations]
) -> PlanConstraint | None:
    """Return a request for the mode that an instruction steers the base to in one scene, or None if there is none.

    Args:
        run: The fitted run.
        task: The run's task that the instruction was matched to.
        with_instruction: The scene, encoded with the instruction.
        encode_with_task: Encodes the same scene with `task`.
    """
    task_modes = run.planner.get_task_modes(task)
    if len(task_modes) == 1 or run.executor.context_dropout == 1:  # Such an executor reads no text.
        return None
    with_task = encode_with_task()
    plans = _estimate_plans(run, task, with_task)
    mode_chunks = torch.stack([_predict_mean_chunk(run, with_task, plans[[mode]], mode, 1) for mode in task_modes])
    ignored_plan = (plans[task_modes[:1]], task_modes[0])
    task_distances = (mode_chunks - _predict_mean_chunk(run, with_task, *ignored_plan, 0)).norm(dim=1)
    distances = (mode_chunks - _predict_mean_chunk(run, with_instruction, *ignored_plan, 0)).norm(dim=1)

    index = int(distances.argmin())
    mode_distances = (mode_chunks - mode_chunks[index]).norm(dim=1)
    mode_distances[index] = torch.inf
    is_open_choice = task_distances[index] > MIN_RELATIVE_DISTANCE * mode_distances.min()
    if not is_open_choice or distances[index] > MAX_REMAINING_FRACTION * task_distances[index]:
        return None
    mode = task_modes[index]
    return PlanConstraint(run.planner.space.modes[mode], frozenset([mode]))


def _estimate_plans(run: Run, task: str, encoded: EncodedObservations) -> Float[Tensor, "mode plan"]:
    planner = run.planner
    context = encoded.prefix.context
    summary = planner.summary(planner.summary.standardize_context(context))
    task_indices = planner.get_task_indices([task]).to(summary.device)
    return planner.estimate_plans(context, summary, encoded.state, task_indices)[0]


def _predict_mean_chunk(
    run: Run, encoded: EncodedObservations, plan: Float[Tensor, "1 plan"], mode: int, guidance: float
) -> Float[Tensor, "value"]:
    """Return the flattened mean of the chunk's distribution, which is one Euler step from the noise's mean."""
    executor = run.executor
    backbone = executor.backbone
    condition = executor.append_tracking(plan, encoded.prefix.context, torch.tensor([mode]))
    velocity = executor.make_velocity(encoded.prefix, encoded.state.to(backbone.device), condition, guidance)
    noise = torch.zeros(1, 1, backbone.spec.chunk, backbone.spec.max_action, device=backbone.device)
    action_size = len(run.manifest.interface.action)
    return flow.integrate_velocity(velocity, noise, step_count=1)[..., :action_size].flatten()
