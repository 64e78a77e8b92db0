"""Fitting the plan estimator: its linear readouts, the gates that mix them, and its plan-to-pixel map."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.keypoint_readout import fit_keypoint_readout
from gpl.fitting.keypoint_trainer import Keypoint, KeypointTrainer, load_heatmaps
from gpl.fitting.presence import choose_presence_thresholds
from gpl.fitting.training_data import TrainingData
from gpl.models.estimator import READOUTS, EstimatorLayout, PlanEstimator, Readout, mix_estimates
from gpl.models.ridge import fit_robust_ridge

DETECTION_BATCH_SIZE = 64
MIN_STATE_STD = 1e-3
MIN_START_STD = 0.1  # of a state dimension's standard deviation over all frames
MIN_KEYPOINT_STD = 0.05
MIN_FIRST_FRAMES = 4  # of a group, to fit a readout on them alone
GATE_STEPS = 100
GATE_LEARNING_RATE = 0.2
GATE_PENALTY = 0.02  # on the squared gate weights, divided by a group's number of episodes
MIN_TOTAL_ERROR = 1e-3  # of the best candidate, by which the gates' loss is divided
RIDGE_ONLY_LOGIT = 100.0
MIN_CONSTANT_ERROR = 1e-6
MAX_BASE_ERROR_RATIO = 0.2  # for a known scene. On the nanos, bundled scenes give up to 0.12 and variants over 0.26.
MAX_PIXEL_ERROR_RATIO = 0.7  # of the plan-to-pixel map's held-out error to that of a constant
MISDETECTION_THRESHOLD = 4.0  # median errors of that map, beyond which a keypoint is on another object
# The candidates are the ridge estimate, followed by those of `READOUTS`.
BLIND_CANDIDATE_INDEX = 1 + READOUTS.index(Readout(reads_keypoints=False, is_for_first_frames=True))

type Candidates = Float[Tensor, "frame candidate plan"]
type Detections = Float[Tensor, "frame keypoint 3"]


@dataclass(frozen=True)
class GroupEstimates:
    """The held-out plan estimates of one group's frames.

    Attributes:
        group_index: The group's index in `PlanSpace.groups`.
        indices: The indices of its frames among the planner's.
        estimates: Each frame's estimate, from a fit that excludes its episode.
    """

    group_index: int
    indices: Int[np.ndarray, "frame"]
    estimates: Float[Tensor, "frame plan"]


@dataclass(frozen=True)
class EstimatorFit:
    """A fitted estimator, with its results on the planner's frames from fits that exclude each frame's episode.

    Attributes:
        estimator: The estimator, fitted on all episodes.
        keypoints: Each frame's keypoints.
        estimates: The estimates of each group's frames, in the order of the ridge estimates.
        blind_estimates: The corresponding estimates from the state alone.
        base_error_ratio: The error with which the base's features locate the most useful keypoint, relative to the
            error of each mode's mean position. It is 0 if there is no keypoint.
    """

    estimator: PlanEstimator
    keypoints: Detections
    estimates: list[Tensor]
    blind_estimates: list[Tensor]
    base_error_ratio: float


class EstimatorTrainer:
    """Fits a `PlanEstimator` on the planner's frames.

    Args:
        training_data: The labeled demos.
        frames: The encoded frames.
        summaries: Each frame's summary, which the ridge estimate reads.
        summary_blocks: The sizes of a summary's blocks.
    """

    def __init__(
        self,
        training_data: TrainingData,
        frames: EncodedFrames,
        summaries: Float[Tensor, "frame feature"],
        summary_blocks: Sequence[int],
    ) -> None:
        self.training_data = training_data
        self.frames = frames
        self.summaries = summaries
        self.summary_blocks = summary_blocks
        self.is_combined = training_data.config.head.estimator == "combined"
        self.states = training_data.get_states(frames.rows)

    def fit_estimator(self, ridge_estimates: Sequence[GroupEstimates]) -> EstimatorFit:
        """Find the keypoints, and fit everything that reads them.

        Args:
            ridge_estimates: The held-out ridge estimates of each group that has frames.
        """
        keypoint_trainer = KeypointTrainer(self.training_data, self.frames)
        keypoints = keypoint_trainer.find_keypoints() if self.is_combined else []
        base_error_ratio = self._compute_base_error_ratio(keypoints, keypoint_trainer.first_indices)
        estimator = self._build_estimator(keypoints, base_error_ratio)

        detections = self._detect_held_out(estimator, keypoints, keypoint_trainer.get_folds())
        load_heatmaps(estimator.detector, keypoints)
        self._fit_statistics(estimator, detections)
        is_misdetected = self._fit_pixel_maps(estimator, keypoints, detections)

        mode_detections = detections[:, None]  # A frame has detections for its labeled mode only.
        features = estimator.compute_features(self.frames.pixels, self.states, mode_detections)[:, 0]
        gate_inputs = estimator.compute_gate_inputs(self.states, mode_detections)[:, 0]
        group_candidates = [self._fit_readouts(estimator, group, features, is_misdetected) for group in ridge_estimates]
        return EstimatorFit(
            estimator=estimator,
            keypoints=detections,
            estimates=self._fit_gates(estimator, ridge_estimates, group_candidates, gate_inputs),
            blind_estimates=[candidates[:, BLIND_CANDIDATE_INDEX] for candidates in group_candidates],
            base_error_ratio=base_error_ratio,
        )

    def _compute_base_error_ratio(self, keypoints: Sequence[Keypoint], first_indices: np.ndarray) -> float:
        """Return `EstimatorFit.base_error_ratio`, from a ridge regression on the summaries of the first frames."""
        if not keypoints:
            return 0
        heatmap = keypoints[0].heatmap
        target_episodes = heatmap.target.episodes
        indices = first_indices[target_episodes.numpy()]
        positions = heatmap.held_out[target_episodes, :2]
        modes = self.frames.modes[indices]
        ridge_errors = []
        constant_errors = []
        for mode in np.unique(modes):
            mode_indices = indices[modes == mode]
            mode_positions = positions[modes == mode]
            fit = fit_robust_ridge(
                self.summaries[mode_indices],
                mode_positions,
                self.frames.episodes[mode_indices],
                self.summary_blocks,
            )
            ridge_errors.append(_compute_distances(fit.held_out, mode_positions))
            constant_errors.append(_compute_distances(mode_positions.mean(dim=0), mode_positions))
        ridge_error = torch.cat(ridge_errors).median()
        constant_error = torch.cat(constant_errors).median()
        return float(ridge_error / constant_error.clamp(min=MIN_CONSTANT_ERROR))

    def _build_estimator(self, keypoints: Sequence[Keypoint], base_error_ratio: float) -> PlanEstimator:
        training_data = self.training_data
        scene_setting = training_data.config.scene
        is_new_scene = scene_setting == "new"
        if scene_setting == "auto":
            is_assumed_new = training_data.config.new_scene.assumed
            is_new_scene = base_error_ratio > MAX_BASE_ERROR_RATIO if keypoints else is_assumed_new
        layout = EstimatorLayout(
            keypoint_cameras=tuple(keypoint.camera for keypoint in keypoints),
            episode_count=len(training_data.table.starts),
            is_new_scene=is_new_scene,
            min_peak_logits=choose_presence_thresholds(training_data, self.frames, keypoints),
            guides_given_modes=False,
        )
        state_size = self.states.shape[1]
        return PlanEstimator(layout, training_data.space, training_data.backbone, state_size)

    def _detect_held_out(
        self, estimator: PlanEstimator, keypoints: Sequence[Keypoint], folds: np.ndarray
    ) -> Detections:
        """Return each frame's keypoints, by loading the heatmaps that were trained without its fold."""
        detections = torch.zeros(len(folds), len(keypoints), 3)
        for fold in np.unique(folds).tolist():
            load_heatmaps(estimator.detector, keypoints, fold)
            fold_indices = np.flatnonzero(folds == fold).tolist()
            for batch in batched(fold_indices, DETECTION_BATCH_SIZE):
                indices = list(batch)
                context = self.frames.get_context(indices)
                modes = torch.from_numpy(self.frames.modes[indices])
                detections[indices] = estimator.detector(context, modes[:, None])[:, 0]
        return detections

    def _fit_statistics(self, estimator: PlanEstimator, detections: Detections) -> None:
        start_states = self.states[self.frames.first_indices]
        start_std = start_states.std(dim=0, correction=0)
        state_std = self.states.std(dim=0, correction=0).clamp(min=MIN_STATE_STD)
        estimator.start_mean[:] = start_states.mean(dim=0)
        estimator.start_std[:] = start_std.maximum(MIN_START_STD * state_std)

        positions = detections[..., :2]
        estimator.keypoint_mean[:] = positions.mean(dim=0)
        deviations = positions - estimator.keypoint_mean
        mean_variances = deviations.square().mean(dim=(0, 2))
        estimator.keypoint_std[:, 0] = mean_variances.sqrt().clamp(min=MIN_KEYPOINT_STD)

    def _fit_pixel_maps(
        self, estimator: PlanEstimator, keypoints: Sequence[Keypoint], detections: Detections
    ) -> Bool[np.ndarray, "frame"]:
        """Regress each keypoint's position on its contact's plan dimensions, in each mode's first frames.

        Returns:
            The mask of the first frames in which a keypoint is far from where an accurate map predicts it.
        """
        frames = self.frames
        is_misdetected = np.zeros_like(frames.is_first_frame)
        first_indices = frames.first_indices
        first_modes = frames.modes[first_indices]
        for mode in np.unique(first_modes).tolist():
            indices = first_indices[first_modes == mode]
            for keypoint_index, keypoint in enumerate(keypoints):
                dimensions = keypoint.heatmap.target.dimensions
                positions = detections[indices, keypoint_index, :2]
                poses = frames.plans[indices][:, dimensions]
                fit = fit_robust_ridge(poses, positions, frames.episodes[indices], [len(dimensions)])
                estimator.pixel_weights[mode, keypoint_index, dimensions] = fit.weight
                estimator.pixel_biases[mode, keypoint_index] = fit.bias

                errors = _compute_distances(fit.held_out, positions)
                constant_error = _compute_distances(positions.mean(dim=0), positions).median()
                if errors.median() < MAX_PIXEL_ERROR_RATIO * constant_error:
                    estimator.has_pixel_map[mode, keypoint_index] = True
                    is_misdetected[indices] |= (errors > MISDETECTION_THRESHOLD * errors.median()).numpy()
        return is_misdetected

    def _fit_readouts(
        self, estimator: PlanEstimator, group: GroupEstimates, features: Tensor, is_misdetected: np.ndarray
    ) -> Candidates:
        """Fit one group's readouts. Return its frames' held-out ridge estimates, followed by those of the readouts."""
        plans = self.frames.plans[group.indices]
        episodes = self.frames.episodes[group.indices]
        keypoint_count = len(estimator.layout.keypoint_cameras)
        candidates = [group.estimates]
        weights, feature_blocks = estimator.get_group_weights(group.group_index)
        for readout_index, readout in enumerate(READOUTS):
            blocks = feature_blocks if readout.reads_keypoints else feature_blocks[:1]  # The state is the first.
            is_used = self._select_frames(readout, group, is_misdetected)
            feature_count = sum(blocks)
            inputs = features[group.indices, :feature_count]
            if readout.reads_keypoints and readout.is_for_first_frames:
                fit = fit_keypoint_readout(inputs, plans, episodes, blocks, keypoint_count, is_used)
            else:
                fit = fit_robust_ridge(inputs, plans, episodes, blocks, is_used)
            weights[readout_index, :feature_count] = fit.weight
            estimator.biases[group.group_index, readout_index] = fit.bias
            candidates.append(fit.held_out)
        return torch.stack(candidates, dim=1)

    def _select_frames(self, readout: Readout, group: GroupEstimates, is_misdetected: np.ndarray) -> np.ndarray:
        """Return the mask of the group's frames that a readout is fitted on."""
        is_used = self.frames.is_first_frame[group.indices]
        if readout.reads_keypoints:
            is_used = is_used & ~is_misdetected[group.indices]
        if readout.is_for_first_frames and is_used.sum() >= MIN_FIRST_FRAMES:
            return is_used
        return np.ones_like(is_used)

    def _fit_gates(
        self,
        estimator: PlanEstimator,
        groups: Sequence[GroupEstimates],
        group_candidates: list[Candidates],
        gate_inputs: Float[Tensor, "frame input"],
    ) -> list[Tensor]:
        """Fit the weights that mix the candidates. Return each group's mixed estimates."""
        batch = self._make_gate_batch(groups, group_candidates, gate_inputs)
        if self.is_combined:
            penalties = self._compute_gate_penalties(estimator, groups)
            estimator.gate_weights[:] = _optimize_gates(estimator.gate_weights, batch, penalties)
        else:
            estimator.gate_weights[:, 0, 0] = RIDGE_ONLY_LOGIT  # the first candidate, on the constant input
        estimates = estimator.combine_estimates(batch.candidates, batch.gate_inputs, batch.group_indices)
        group_sizes = [len(group.indices) for group in groups]
        return list(estimates.split(group_sizes))

    def _make_gate_batch(
        self,
        groups: Sequence[GroupEstimates],
        group_candidates: list[Candidates],
        gate_inputs: Tensor,
    ) -> "_GateBatch":
        group_indices = []
        error_weights = []
        for group, candidates in zip(groups, group_candidates, strict=True):
            group_indices.append(torch.full(group.indices.shape, group.group_index))
            error_weights.append(self._compute_error_weights(group, candidates))
        frame_indices = np.concatenate([group.indices for group in groups])
        return _GateBatch(
            group_indices=torch.cat(group_indices),
            candidates=torch.cat(group_candidates),
            gate_inputs=gate_inputs[frame_indices],
            plans=self.frames.plans[frame_indices],
            error_weights=torch.cat(error_weights),
        )

    def _compute_error_weights(self, group: GroupEstimates, candidates: Candidates) -> Float[Tensor, "frame plan"]:
        """Give the first frames as much weight as all others, and scale errors by those of the best candidate."""
        is_first_frame = torch.from_numpy(self.frames.is_first_frame[group.indices])
        errors = (candidates - self.frames.plans[group.indices, None]).abs()
        weights = torch.zeros_like(errors[:, 0])
        for is_selected in (is_first_frame, ~is_first_frame):
            if is_selected.any():
                total_errors = errors[is_selected].sum(dim=0)
                best_total_errors = total_errors.amin(dim=0)
                weights[is_selected] = 1 / best_total_errors.clamp(min=MIN_TOTAL_ERROR)
        return weights

    def _compute_gate_penalties(
        self, estimator: PlanEstimator, groups: Sequence[GroupEstimates]
    ) -> Float[Tensor, "group 1 1 1"]:
        penalties = torch.zeros(len(estimator.gate_weights), 1, 1, 1)
        for group in groups:
            episodes = np.unique(self.frames.episodes[group.indices])
            penalties[group.group_index] = GATE_PENALTY / len(episodes)
        return penalties


@dataclass(frozen=True)
class _GateBatch:
    """The frames of all groups, concatenated. A frame appears once for each group that it belongs to."""

    group_indices: Int[Tensor, "frame"]
    candidates: Candidates
    gate_inputs: Float[Tensor, "frame input"]
    plans: Float[Tensor, "frame plan"]
    error_weights: Float[Tensor, "frame plan"]


@torch.enable_grad()
def _optimize_gates(initial_weights: Tensor, batch: _GateBatch, penalties: Tensor) -> Tensor:
    """Minimize the mixture's weighted absolute error, plus an L2 penalty."""
    weights = initial_weights.clone().requires_grad_()
    optimizer = torch.optim.Adam([weights], GATE_LEARNING_RATE)
    for _ in range(GATE_STEPS):
        frame_gate_weights = weights.index_select(0, batch.group_indices)
        estimates = mix_estimates(batch.candidates, batch.gate_inputs, frame_gate_weights)
        errors = (estimates - batch.plans).abs()
        error_loss = (errors * batch.error_weights).sum()
        penalty_loss = (penalties * weights.square()).sum()
        optimizer.zero_grad()
        (error_loss + penalty_loss).backward()
        optimizer.step()
    return weights.detach()


def _compute_distances(predictions: Tensor, positions: Float[Tensor, "frame 2"]) -> Float[Tensor, "frame"]:
    return (predictions - positions).norm(dim=1)
