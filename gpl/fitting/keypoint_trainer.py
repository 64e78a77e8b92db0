"""Choosing a run's keypoints: propose many, train the distinct ones, and keep those that improve the plan estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.heatmap_features import HeatmapFeatures
from gpl.fitting.heatmap_trainer import FOLD_COUNT, Heatmap, TrainingFrames, train_heatmap
from gpl.fitting.keypoint_search import SearchTarget, iter_targets, search_positions
from gpl.fitting.random_streams import RandomStream
from gpl.fitting.training_data import TrainingData
from gpl.models.keypoints import GRID_SIZE, MAX_KEYPOINTS, WINDOW_RADIUS, KeypointDetector, make_grid
from gpl.models.ridge import fit_robust_ridge
from gpl.nn.rng import make_generator
from gpl.plans.contacts import find_contacts

MAX_EPISODES = 128
MAX_EARLY_FRAMES = 64
EARLY_FRACTION = 0.25  # of an episode, within which its objects have seldom been moved
MAX_TARGETS = 24
MAX_ROUNDS = 3
MAX_TRAINED_HEATMAPS = 2  # for each round, camera and task
# A mean over fewer episodes is further from zero by chance, so scores are scaled by this power of the episode count.
SCORE_COUNT_EXPONENT = 0.25
SAME_OBJECT_DISTANCE = 0.1  # the median between two proposals' positions
MIN_ERROR_REDUCTION = 0.25  # of a contact's held-out error, for a keypoint to be kept
MIN_CONTACT_ERROR = 1e-12
EXPLAINED_ERROR_RATIO = 0.2  # to the image-blind error, below which a contact needs no further keypoint
MAX_MERGED_ERROR_RATIO = 1.1  # to the held-out error with two keypoints, for one to replace them


@dataclass(frozen=True)
class Keypoint:
    """A trained heatmap, with the index of its camera and the features that it reads."""

    camera: int
    features: HeatmapFeatures
    heatmap: Heatmap


class _Proposal(NamedTuple):
    score: float
    target: SearchTarget
    positions: Float[Tensor, "episode 2"]  # in each of the target's episodes


class KeypointTrainer:
    """Finds keypoints in the first frames of a sample of up to `MAX_EPISODES` episodes.

    The episode indices of a `SearchTarget` and of a `Heatmap` refer to that sample.

    Args:
        training_data: The labeled demos.
        frames: Encoded frames, which include the episodes' first ones.

    Attributes:
        first_indices: For each sampled episode, the index of its first frame in `frames`.
    """

    def __init__(self, training_data: TrainingData, frames: EncodedFrames) -> None:
        self.training_data = training_data
        self.frames = frames
        self.generator = make_generator(training_data.config.seed, 0, RandomStream.KEYPOINTS)
        self.first_indices = self._sample_indices(frames.first_indices, MAX_EPISODES)
        self.episodes = frames.episodes[self.first_indices]
        self.tasks = torch.from_numpy(frames.tasks[self.first_indices])
        first_rows = frames.rows[self.first_indices]
        self.states = training_data.get_states(first_rows)
        self.modes = training_data.get_modes(first_rows)
        # The plans are not normalized, so that the dimensions of one contact have one unit.
        plans = torch.from_numpy(training_data.labelling.plans[first_rows])
        self.plans = plans[:, list(training_data.space.varying)]

    def find_keypoints(self) -> list[Keypoint]:
        """Return the keypoints that reduce the held-out error of some contact, the most useful first."""
        targets = self._list_targets()
        if not targets:
            return []
        frame_indices, training_frames = self._select_training_frames()
        camera_features = self._compute_camera_features(frame_indices)

        # The most salient object maximizes every search's score, so later rounds mask the selected keypoints.
        selected: list[Keypoint] = []
        for _ in range(MAX_ROUNDS):
            candidates = []
            for camera, features in enumerate(camera_features):
                camera_keypoints = [keypoint for keypoint in selected if keypoint.camera == camera]
                first_features = features.values[: len(self.episodes)]
                masked_features = _mask_keypoints(first_features, camera_keypoints)
                for proposal in self._propose_positions(masked_features, targets):
                    heatmap = train_heatmap(features, training_frames, proposal.target, proposal.positions)
                    candidates.append(Keypoint(camera, features, heatmap))
            previous_count = len(selected)
            selected = self._select_keypoints(selected, candidates)
            if len(selected) in (previous_count, MAX_KEYPOINTS):
                break
            targets = [target for target in targets if not self._is_explained(selected, target)]
        return self._merge_keypoints(selected, training_frames)

    def get_folds(self) -> Int[np.ndarray, "frame"]:
        """Return, for each of `frames`, the column of `Heatmap.weights` that was trained without its episode."""
        episode_count = len(self.training_data.table.starts)
        episode_folds = np.full(episode_count, FOLD_COUNT)
        episode_folds[self.episodes] = np.arange(len(self.episodes)) % FOLD_COUNT
        return episode_folds[self.frames.episodes]

    def _sample_indices(self, indices: np.ndarray, max_count: int) -> np.ndarray:
        permutation = torch.randperm(len(indices), generator=self.generator).numpy()
        return indices[permutation[:max_count]]

    def _list_targets(self) -> list[SearchTarget]:
        """Return up to `MAX_TARGETS` targets in order of contact, so that the limit drops the latest contacts."""
        plan_format = self.training_data.labelling.format
        contacts = find_contacts(plan_format, self.training_data.space.varying)
        targets = list(iter_targets(self.plans, self.states, self.tasks, self.modes, contacts))
        targets.sort(key=lambda target: contacts.index(target.dimensions))
        return targets[:MAX_TARGETS]

    def _select_training_frames(self) -> tuple[np.ndarray, TrainingFrames]:
        """Return the indices in `frames` of the first frames and then of some early ones, and their labels."""
        frames = self.frames
        progress = self.training_data.table.compute_progress(frames.rows)
        is_early = (progress > 0) & (progress <= EARLY_FRACTION)
        is_in_sample = np.isin(frames.episodes, self.episodes)
        candidate_indices = np.flatnonzero(is_early & is_in_sample)
        early_indices = self._sample_indices(candidate_indices, MAX_EARLY_FRAMES)
        frame_indices = np.concatenate([self.first_indices, early_indices])

        is_same_episode = frames.episodes[frame_indices, None] == self.episodes
        training_frames = TrainingFrames(
            episodes=torch.from_numpy(is_same_episode.argmax(axis=1)),
            modes=self.modes,
            mode_count=len(self.training_data.space.modes),
        )
        return frame_indices, training_frames

    def _compute_camera_features(self, frame_indices: np.ndarray) -> list[HeatmapFeatures]:
        context = self.frames.get_context(frame_indices)
        assert context.pixels is not None
        is_first_frame = torch.from_numpy(self.frames.is_first_frame[frame_indices])
        patch_count = self.training_data.backbone.patches
        camera_features = []
        for camera, pixels in enumerate(context.pixels.unbind(dim=1)):
            first_token = camera * patch_count
            tokens = context.tokens[:, first_token : first_token + patch_count]
            camera_features.append(HeatmapFeatures.from_frames(tokens, pixels, is_first_frame))
        return camera_features

    def _propose_positions(self, features: Tensor, targets: Sequence[SearchTarget]) -> list[_Proposal]:
        """Search for each target. Return the proposals with the highest scores that follow different objects."""
        proposals = []
        for target in targets:
            positions, score = search_positions(features, target, self.generator)
            scaled_score = score * len(target.episodes) ** SCORE_COUNT_EXPONENT
            proposals.append(_Proposal(scaled_score, target, positions))
        proposals.sort(key=lambda proposal: -proposal.score)

        distinct_proposals: list[_Proposal] = []
        for proposal in proposals:
            if not any(self._is_same_object(proposal, other) for other in distinct_proposals):
                distinct_proposals.append(proposal)
        task_count = len(self.tasks.unique())
        max_count = min(MAX_TRAINED_HEATMAPS * task_count, MAX_KEYPOINTS)
        return distinct_proposals[:max_count]

    def _is_same_object(self, proposal: _Proposal, other: _Proposal) -> bool:
        """Compare positions in the episodes of `proposal`. Where `other` has none, the distance is infinite."""
        other_positions = torch.full((len(self.episodes), 2), torch.inf)
        other_positions[other.target.episodes] = other.positions
        offsets = other_positions[proposal.target.episodes] - proposal.positions
        return bool(offsets.norm(dim=1).median() < SAME_OBJECT_DISTANCE)

    def _select_keypoints(self, selected: list[Keypoint], candidates: list[Keypoint]) -> list[Keypoint]:
        """Return `selected`, extended greedily by the candidates that reduce the error further."""
        selected = list(selected)
        while candidates and len(selected) < MAX_KEYPOINTS:
            useful_candidates = []
            scores = []
            for candidate in candidates:
                reduction = self._compute_error_reduction(selected, candidate)
                if reduction >= MIN_ERROR_REDUCTION:
                    episode_count = len(candidate.heatmap.target.episodes)
                    useful_candidates.append(candidate)
                    scores.append(reduction * episode_count**0.5)
            if not useful_candidates:
                break
            best_index = scores.index(max(scores))
            selected.append(useful_candidates.pop(best_index))
            candidates = useful_candidates
        return selected

    def _merge_keypoints(self, keypoints: list[Keypoint], training_frames: TrainingFrames) -> list[Keypoint]:
        """Replace two keypoints of different modes with one, repeatedly, where that is about as accurate.

        In joint space no affine map fits all modes, so identical objects get one keypoint each. Such a keypoint has no
        prior against the other objects, and detects one of them in some scenes.
        """
        for first, second in combinations(keypoints, 2):
            if not self._can_merge(first, second):
                continue
            targets = (first.heatmap.target, second.heatmap.target)
            target = SearchTarget(
                episodes=torch.cat([part.episodes for part in targets]),
                values=torch.cat([part.values for part in targets]),
                dimensions=targets[0].dimensions,
            )
            positions = torch.cat([first.heatmap.positions, second.heatmap.positions])
            heatmap = train_heatmap(first.features, training_frames, target, positions)
            merged = Keypoint(first.camera, first.features, heatmap)
            new_keypoints = [merged if other is first else other for other in keypoints if other is not second]
            max_error = MAX_MERGED_ERROR_RATIO * self._compute_contact_error(keypoints, target)
            if self._compute_contact_error(new_keypoints, target) <= max_error:
                return self._merge_keypoints(new_keypoints, training_frames)
        return keypoints

    def _can_merge(self, first: Keypoint, second: Keypoint) -> bool:
        """Return whether two keypoints follow one contact in one camera, and have no mode in common."""
        first_target = first.heatmap.target
        second_target = second.heatmap.target
        is_shared_mode = torch.isin(self.modes[first_target.episodes], self.modes[second_target.episodes])
        is_same_contact = first_target.dimensions == second_target.dimensions
        return first.camera == second.camera and is_same_contact and not is_shared_mode.any()

    def _is_explained(self, selected: list[Keypoint], target: SearchTarget) -> bool:
        blind_error = self._compute_contact_error([], target)
        error = self._compute_contact_error(selected, target)
        return error < EXPLAINED_ERROR_RATIO * blind_error

    def _compute_error_reduction(self, selected: list[Keypoint], candidate: Keypoint) -> float:
        """Return the fraction of its contact's held-out error that the candidate removes."""
        target = candidate.heatmap.target
        error_before = self._compute_contact_error(selected, target)
        error_after = self._compute_contact_error([*selected, candidate], target)
        return 1 - error_after / max(error_before, MIN_CONTACT_ERROR)

    def _compute_contact_error(self, keypoints: list[Keypoint], target: SearchTarget) -> float:
        """Return the mean held-out error of a regression, in each mode, from the state and keypoints to the contact."""
        positions = [keypoint.heatmap.held_out[:, :2] for keypoint in keypoints]
        blocks = [self.states, *positions]
        block_sizes = [block.shape[1] for block in blocks]
        features = torch.cat(blocks, dim=1)
        target_modes = self.modes[target.episodes]
        errors = []
        for mode in target_modes.unique():
            episodes = target.episodes[target_modes == mode]
            poses = self.plans[episodes][:, target.dimensions]
            fit = fit_robust_ridge(features[episodes], poses, episodes.numpy(), block_sizes)
            errors.append((fit.held_out - poses).norm(dim=1))
        return float(torch.cat(errors).mean())


def _mask_keypoints(features: Float[Tensor, "episode cell channel"], keypoints: Sequence[Keypoint]) -> Tensor:
    """Return the first frames' features with zeros, which are their mean, around each keypoint."""
    grid = make_grid(GRID_SIZE).flatten(0, 1)
    for keypoint in keypoints:
        positions = keypoint.heatmap.held_out[:, :2]
        is_outside_window = torch.cdist(positions, grid) > WINDOW_RADIUS
        features = features * is_outside_window[..., None]
    return features


def load_heatmaps(detector: KeypointDetector, keypoints: Sequence[Keypoint], fold: int = FOLD_COUNT) -> None:
    """Copy the keypoints' weights into a detector.

    Args:
        detector: A detector with one heatmap for each of `keypoints`.
        keypoints: The trained keypoints.
        fold: The fold that the weights were trained without. The default selects those trained on every episode.
    """
    for index, keypoint in enumerate(keypoints):
        weights = keypoint.heatmap.weights[:, fold]
        token_weights, color_tables, bias = keypoint.features.export_weights(weights)
        detector.token_weights[index] = token_weights
        detector.color_tables[index] = color_tables
        detector.biases[:, index] = keypoint.heatmap.priors + bias
