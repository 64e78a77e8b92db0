"""The offline check of the executor: predict action chunks under sampled plans, and measure their error."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.evaluation.offline_plans import FirstFramePlans
from gpl.evaluation.offline_result import ActionError, DimensionError
from gpl.fitting.prefix_cache import PrefixCache
from gpl.inference.agent import Agent
from gpl.models.ridge import fit_ridge
from gpl.nn.rng import make_generator
from gpl.task import ACTION

BATCH_SIZE = 8  # Frames.
MAX_ACTION_EPISODES = 16
FRAMES_PER_EPISODE = 12
MAX_BASELINE_FRAMES = 2000
MIN_BASELINE_ERROR = 1e-9  # Prevents a division by zero.

MAX_REQUEST_EPISODES = 24
REQUEST_EPISODES_PER_MODE = 4
REQUEST_FRACTIONS = (0, 0.1, 0.2, 0.35)  # Of an episode's length. In later frames, the state determines the mode.
MIN_REQUEST_ERROR_RATIO = 1.2  # The action error under another mode's plan, over that under the demonstrated mode's.


class ActionChecker:
    """Predicts action chunks on a dataset's frames, and compares them with the demonstrated actions.

    Args:
        agent: An agent with a run.
        cache: The encoder of the dataset's frames.
    """

    def __init__(self, agent: Agent, cache: PrefixCache) -> None:
        self.agent = agent
        self.cache = cache
        self.table = cache.table
        self.interface = agent.interface

    def compute_action_error(self, frames: Sequence[FirstFramePlans]) -> ActionError | None:
        """Measure the action error at evenly spaced frames, under the plan that was selected at the first frame.

        Args:
            frames: The first frames of held-out episodes. At most `MAX_ACTION_EPISODES` are used.

        Returns:
            The error, or None if `frames` is empty.
        """
        frames = frames[:MAX_ACTION_EPISODES]
        if not frames:
            return None
        fractions = np.linspace(0, 1, FRAMES_PER_EPISODE)
        episode_rows = [self._select_rows(frame, fractions) for frame in frames]
        episode_chunks = [
            self._predict_chunks(frame, frame.reference.mode, rows)
            for frame, rows in zip(frames, episode_rows, strict=True)
        ]
        rows = np.concatenate(episode_rows)
        expected_chunks, valid_mask = self._get_demo_chunks(rows)
        residuals = torch.cat(episode_chunks) - expected_chunks
        blind_residuals = self._predict_from_state(rows) - expected_chunks
        errors = residuals[valid_mask].abs().mean(dim=0)
        blind_errors = blind_residuals[valid_mask].abs().mean(dim=0)

        is_varying = torch.from_numpy(np.ptp(self.table.action, axis=0) > 0)
        baseline_error = blind_errors[is_varying].sum().clamp(min=MIN_BASELINE_ERROR)
        relative_error = errors[is_varying].sum() / baseline_error
        return ActionError(
            episode_count=len(frames),
            relative=float(relative_error),
            dimensions=self._build_dimension_errors(errors, blind_errors),
        )

    def compute_step_errors(self, frame: FirstFramePlans) -> Float[Tensor, "row chunk"]:
        """Return the mean absolute error of each predicted action, at the frames that `compute_action_error` uses.

        The unit is the standard deviation of the dataset's actions, so runs with other normalizers are comparable.
        Constant dimensions are omitted, and a step after the episode's end is NaN.
        """
        rows = self._select_rows(frame, np.linspace(0, 1, FRAMES_PER_EPISODE))
        expected_chunks, valid_mask = self._get_demo_chunks(rows)
        residuals = self._predict_chunks(frame, frame.reference.mode, rows) - expected_chunks
        errors = residuals.abs() * torch.tensor(self.interface.action.spread)
        is_varying = np.ptp(self.table.action, axis=0) > 0
        stds = torch.from_numpy(self.table.action.std(axis=0)[is_varying])
        return (errors[..., torch.from_numpy(is_varying)] / stds).mean(dim=-1).masked_fill(~valid_mask, torch.nan)

    def _build_dimension_errors(
        self, errors: Float[Tensor, "action"], blind_errors: Float[Tensor, "action"]
    ) -> list[DimensionError]:
        """Convert normalized errors to the dataset's units."""
        scale = torch.tensor(self.interface.action.spread)
        names = self.table.get_dimension_names(ACTION, len(scale))
        scaled_errors = (errors * scale).tolist()
        scaled_blind_errors = (blind_errors * scale).tolist()
        return list(map(DimensionError, names, scaled_errors, scaled_blind_errors))

    def compute_request_following(self, frames: Sequence[FirstFramePlans]) -> dict[str, float]:
        """Measure whether the requested mode determines the predicted actions.

        Args:
            frames: The first frames of episodes, in order of preference. Those of single-mode tasks are skipped.

        Returns:
            By mode, the fraction of its demos that are predicted better under its plan than under another mode's.
        """
        results_by_mode: dict[int, list[bool]] = defaultdict(list)
        episode_count = 0
        for frame in frames:
            if episode_count >= MAX_REQUEST_EPISODES:
                break
            if len(frame.requested_plans) == 1:
                continue
            mode_results = results_by_mode[frame.reference.mode]
            if len(mode_results) < REQUEST_EPISODES_PER_MODE:
                mode_results.append(self._is_request_followed(frame))
                episode_count += 1

        mode_names = self.agent.modes
        return {mode_names[mode]: float(np.mean(results)) for mode, results in sorted(results_by_mode.items())}

    def _is_request_followed(self, frame: FirstFramePlans) -> bool:
        rows = self._select_rows(frame, np.array(REQUEST_FRACTIONS))
        expected_chunks, valid_mask = self._get_demo_chunks(rows)
        error_by_mode = {}
        for mode in frame.requested_plans:
            residuals = self._predict_chunks(frame, mode, rows) - expected_chunks
            error_by_mode[mode] = float(residuals[valid_mask].abs().mean())
        demo_mode_error = error_by_mode.pop(frame.reference.mode)
        return min(error_by_mode.values()) > MIN_REQUEST_ERROR_RATIO * demo_mode_error

    def _predict_chunks(
        self, frame: FirstFramePlans, mode: int, rows: Int[np.ndarray, "row"]
    ) -> Float[Tensor, "row chunk action"]:
        """Return the normalized chunks at `rows`, under the plan that was selected for `mode` at the first frame."""
        spec = self.agent.backbone.spec
        sampler = self.agent.make_chunk_sampler()
        chunk_batches = []
        for batch_rows in batched(rows.tolist(), BATCH_SIZE):
            batch_size = len(batch_rows)
            prefix = self.cache[[(row, 0) for row in batch_rows]]
            generator = make_generator(batch_rows[0])
            noise = torch.randn(batch_size, 1, spec.chunk, spec.max_action, generator=generator)
            plans = frame.requested_plans[mode].expand(batch_size, -1)
            modes = torch.full((batch_size,), mode)
            states = self._get_normalized_states(np.array(batch_rows))
            # Any `guide` selects the eager path. Compilation would take longer than these few chunks.
            chunks = sampler.sample_chunks(prefix, states, noise, plans, modes, guide=lambda velocity: velocity)
            chunk_batches.append(chunks)
        padded_chunks = torch.cat(chunk_batches).cpu()
        return padded_chunks[:, 0, :, : len(self.interface.action)]

    def _predict_from_state(self, rows: Int[np.ndarray, "row"]) -> Float[Tensor, "row chunk action"]:
        """Return the chunks of a linear policy on the state. It is fitted on the other episodes, if there are any."""
        row_episodes = self.table.episode
        training_rows = np.flatnonzero(~np.isin(row_episodes, row_episodes[rows]))
        if len(training_rows) == 0:
            training_rows = np.arange(len(self.table))
        stride = len(training_rows) // MAX_BASELINE_FRAMES + 1
        training_rows = training_rows[::stride]

        chunks, _ = self._get_demo_chunks(training_rows)
        states = self._get_normalized_states(training_rows)
        state_size = states.shape[1]
        ridge = fit_ridge(states, chunks.flatten(1), row_episodes[training_rows], [state_size])
        predictions = self._get_normalized_states(rows) @ ridge.weight + ridge.bias
        return predictions.view(-1, *chunks.shape[1:])

    def _select_rows(self, frame: FirstFramePlans, fractions: np.ndarray) -> Int[np.ndarray, "row"]:
        """Return the distinct table rows at these fractions of the episode's length."""
        span = self.table.spans[frame.reference.episode]
        last_offset = span.stop - span.start - 1
        offsets = (fractions * last_offset).round().astype(int)
        return np.unique(span.start + offsets)

    def _get_normalized_states(self, rows: Int[np.ndarray, "row"]) -> Float[Tensor, "row state"]:
        states = torch.from_numpy(self.table.state[rows])
        return self.interface.state.normalize(states)

    def _get_demo_chunks(
        self, rows: Int[np.ndarray, "row"]
    ) -> tuple[Float[Tensor, "row chunk action"], Bool[Tensor, "row chunk"]]:
        """Return the normalized demonstrated chunks, and the mask of the steps that are within their episode."""
        chunks, valid_mask = self.table.get_action_chunks(rows, self.agent.backbone.spec.chunk)
        states = torch.from_numpy(self.table.state[rows])
        return self.interface.encode_actions(chunks, states), valid_mask
