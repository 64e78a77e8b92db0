"""The VLM's pass, with each episode's instruction reconciled with its request.

An instruction that names a mode acts as the request while there is no other. Under a request or a fixed plan, the VLM
reads the task's text from the demos, unless the instruction is known to agree. In a conflict the executor would follow
neither, and a named mode is not always detected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpl.backbone import Backbone, EncodedObservations, ObservationBatch
from gpl.inference.named_modes import infer_named_mode, match_named_modes
from gpl.inference.state import EpisodeState, StateUpdate
from gpl.inference.task_matching import TaskMatcher
from gpl.requests.context import RequestContext
from gpl.runs.run import Run


@dataclass(frozen=True)
class InstructionEncoder:
    """Encodes observations, and stages each episode's instruction, task and named modes.

    Attributes:
        backbone: The base.
        run: The fitted run, or None for a stock base.
        task_matcher: The matcher of the run's tasks.
        get_request_context: Returns the names that an instruction can refer to.
    """

    backbone: Backbone
    run: Run | None
    task_matcher: TaskMatcher
    get_request_context: Callable[[], RequestContext]

    def encode_inputs(
        self, inputs: ObservationBatch, states: Sequence[EpisodeState], updates: Sequence[StateUpdate]
    ) -> EncodedObservations:
        """Run the VLM. A new instruction is matched at its first pass, which may take further VLM passes.

        Raises:
            ObservationError: If an instruction is empty or ambiguous.
        """
        new_rows = []
        for row, (text, state, update) in enumerate(zip(inputs.tasks, states, updates, strict=True)):
            instruction = text if state.is_warm_up else self.task_matcher.resolve_instruction(text)
            is_known = self.run is None or state.is_warm_up or instruction in self.task_matcher.tasks
            if is_known or instruction != update.instruction:
                update.task = instruction
                update.named_request = None
            if not is_known and instruction != update.instruction:
                new_rows.append(row)
            update.instruction = instruction

        prompts = list(map(_select_prompt, updates))
        encoded = self._encode_prompts(inputs, prompts)
        for row in new_rows:
            self._match_instruction(_select_row(inputs, row), encoded[[row]], updates[row])
        for update in updates:
            update.apply_named_request()
        final_prompts = list(map(_select_prompt, updates))
        return encoded if final_prompts == prompts else self._encode_prompts(inputs, final_prompts)

    def _encode_prompts(self, inputs: ObservationBatch, prompts: Sequence[str]) -> EncodedObservations:
        return EncodedObservations(self.backbone.encode(replace(inputs, tasks=prompts)), inputs.state)

    def _match_instruction(self, inputs: ObservationBatch, encoded: EncodedObservations, update: StateUpdate) -> None:
        """Stage the task and the named modes of one episode's new instruction."""
        assert self.run is not None
        planner = self.run.planner
        task = self.task_matcher.match_new_instruction(update.instruction, planner, encoded.prefix.context)
        request = match_named_modes(update.instruction, self.get_request_context(), planner.get_task_modes(task))
        if request is None:
            request = infer_named_mode(self.run, task, encoded, lambda: self._encode_prompts(inputs, [task]))
        update.task = task
        update.named_request = request


def _select_prompt(update: StateUpdate) -> str:
    """Return the text for the VLM: the instruction, unless the plan may contradict it."""
    named_modes = frozenset() if update.named_request is None else update.named_request.modes
    if update.fixed_plan is not None:
        is_consistent = update.fixed_plan.mode in named_modes
    else:
        is_consistent = update.explicit_request is None or update.explicit_request.modes <= named_modes
    return update.instruction if is_consistent else update.task


def _select_row(inputs: ObservationBatch, row: int) -> ObservationBatch:
    images = {slot: image[[row]] for slot, image in inputs.images.items()}
    return ObservationBatch(images, inputs.state[[row]], [inputs.tasks[row]])
