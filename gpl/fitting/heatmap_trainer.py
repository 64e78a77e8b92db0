"""Training one keypoint's heatmap from the positions that the search proposed.

The heatmap and the map from the plan to the image are fitted alternately. One heatmap is trained for each fold of the
episodes and one for all of them, so that every frame also has a detection from weights trained without its episode.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import grid_sample, one_hot

from gpl.fitting.heatmap_features import HeatmapFeatures
from gpl.fitting.keypoint_search import SearchTarget
from gpl.models.keypoints import GRID_SIZE, WINDOW_RADIUS, locate_peaks, make_grid

FOLD_COUNT = 5
ROUND_COUNT = 3
STEPS_PER_ROUND = 20
LEARNING_RATE = 0.05
ADAM_BETAS = (0.7, 0.95)
WEIGHT_DECAY = 1.0  # divided by the number of episodes
EPSILON = 1e-9

SILHOUETTE_SIZE = 15  # samples on each side, over the window around a keypoint
BACKGROUND_CONTRAST = 0.4  # relative to the center's. A sample below this is background.
OBJECT_CONTRAST = 0.7  # A sample above this is part of the object.
SILHOUETTE_STD = 0.12
CENTER_STD = 0.04
CENTER_WEIGHT = 0.25  # of a label, for an object whose colors vary too much to give a silhouette

MIN_PRIOR_STD = 0.04
PRIOR_INFLATION = 2.0  # of the variance of the demos' positions
MAX_REGION_PENALTY = 3.0  # nats, far from where the demos start. A pushed object must still be detected there.
MAX_MODE_PENALTY = 12.0  # nats, where another mode's object lies

SHARED_MAP_PENALTY = 1e-4
MODE_OFFSET_PENALTY = 0.5  # shrinks each mode's map toward the shared one
REWEIGHTING_COUNT = 4
CAUCHY_SCALE = 2  # in median errors
MIN_CAUCHY_SCALE = 1e-6

MAX_STATIC_DISPLACEMENT = WINDOW_RADIUS / 3
MIN_STATIC_FRACTION = 0.7  # of the early frames, in which the object must be where it was in the first

type Positions = Float[Tensor, "episode 2"]
type FoldWeights = Float[Tensor, "channel fold+1"]
type Kernel = Float[Tensor, "row column"]


@dataclass(frozen=True)
class TrainingFrames:
    """Frames from early in the episodes. Frame i is the first of episode i, and the later frames follow those.

    Attributes:
        episodes: Each frame's episode.
        modes: Each episode's mode.
        mode_count: The number of modes of the run.
    """

    episodes: Int[Tensor, "frame"]
    modes: Int[Tensor, "episode"]
    mode_count: int


@dataclass(frozen=True)
class Heatmap:
    """A trained heatmap.

    Attributes:
        weights: One column for each fold, trained without it, and then one trained on all of the episodes.
        priors: Each mode's logits for the position.
        held_out: The keypoint in each episode's first frame, from the weights of its fold.
        target: The plan components that it was trained to follow.
        positions: The position that the fitted map gives in each of the target's episodes.
    """

    weights: FoldWeights
    priors: Float[Tensor, "mode grid grid"]
    held_out: Float[Tensor, "episode 3"]
    target: SearchTarget
    positions: Positions


def train_heatmap(
    heatmap_features: HeatmapFeatures,
    frames: TrainingFrames,
    target: SearchTarget,
    positions: Positions,
) -> Heatmap:
    """Train a heatmap to locate one object.

    Args:
        heatmap_features: One camera's features in each of `frames`.
        frames: The frames to train on. Later frames are used only if the object is static in the image.
        target: The plan components that follow the object.
        positions: The proposed position in each of the target's episodes.
    """
    features = heatmap_features.values
    episode_count = len(frames.modes)
    frame_modes = frames.modes[frames.episodes]
    target_modes = frames.modes[target.episodes]
    color_deviations = heatmap_features.color_deviations[target.episodes]
    is_in_target = torch.isin(frames.episodes, target.episodes)
    is_first_frame = torch.arange(len(features)) < episode_count
    is_first_in_target = is_in_target & is_first_frame
    is_later_in_target = is_in_target & ~is_first_frame

    is_used = is_first_in_target
    weights = torch.zeros(features.shape[-1], FOLD_COUNT + 1)
    labels = torch.zeros(episode_count, GRID_SIZE**2)
    for _ in range(ROUND_COUNT):
        labels[target.episodes] = _make_labels(color_deviations, positions)
        priors = _compute_priors(positions, target_modes, frames.mode_count)
        frame_priors = priors[frame_modes]
        used_episodes = frames.episodes[is_used]
        weights = _optimize_weights(
            initial_weights=weights,
            features=features[is_used],
            priors=frame_priors[is_used],
            labels=labels[used_episodes],
            episodes=used_episodes,
        )
        keypoints = _detect_held_out(weights, features, frame_priors, frames.episodes)
        positions = _fit_positions(target, target_modes, keypoints[target.episodes, :2])
        is_static = _is_static(keypoints, frames, is_later_in_target)
        is_used = is_in_target if is_static else is_first_in_target
    return Heatmap(weights, priors, keypoints[:episode_count], target, positions)


def _detect_held_out(
    weights: FoldWeights, features: Tensor, priors: Tensor, episodes: Tensor
) -> Float[Tensor, "frame 3"]:
    """Return each frame's keypoint, from the weights that were trained without its episode."""
    frame_weights = weights.T[episodes % FOLD_COUNT, :, None]
    logits = (features @ frame_weights).view_as(priors)
    return locate_peaks(logits + priors)


def _is_static(keypoints: Tensor, frames: TrainingFrames, is_later_frame: Bool[Tensor, "frame"]) -> bool:
    """Return whether the first frames' labels also hold in the later ones, which is false for a moving camera."""
    positions = keypoints[:, :2]
    first_positions = positions[frames.episodes]
    displacements = (positions - first_positions).norm(dim=1)
    is_unmoved = displacements[is_later_frame] < MAX_STATIC_DISPLACEMENT
    return bool(is_unmoved.float().mean() > MIN_STATIC_FRACTION)


def _make_labels(color_deviations: Tensor, positions: Positions) -> Float[Tensor, "episode cell"]:
    """Return a distribution over the cells for each episode: the object's mean silhouette, at its position.

    With a point as its label, a heatmap converges to one small face of the object, which the gripper may occlude.
    """
    centers = positions[:, None, None]
    offsets = WINDOW_RADIUS * make_grid(SILHOUETTE_SIZE)
    crops = grid_sample(color_deviations, centers + offsets, align_corners=False)
    mean_crop = crops.mean(dim=0).permute(1, 2, 0)
    silhouette = _compute_silhouette(mean_crop, offsets)
    centroid = (silhouette[..., None] * offsets).sum(dim=(0, 1))
    center_kernel = _make_gaussian(offsets - centroid, CENTER_STD)
    kernel = torch.lerp(silhouette, center_kernel, CENTER_WEIGHT)

    episode_kernels = kernel.expand(len(positions), 1, -1, -1)
    kernel_positions = (make_grid(GRID_SIZE) - centers) / WINDOW_RADIUS
    labels = grid_sample(episode_kernels, kernel_positions, align_corners=False)
    labels = labels.flatten(1) + EPSILON  # An object outside the image gets the uniform distribution.
    return labels / labels.sum(dim=1, keepdim=True)


def _compute_silhouette(mean_crop: Float[Tensor, "row column 3"], offsets: Float[Tensor, "row column 2"]) -> Kernel:
    """Return a distribution over the crop's samples, weighted toward those with the color of its center."""
    center_kernel = _make_gaussian(offsets, CENTER_STD)
    center_color = (center_kernel[..., None] * mean_crop).sum(dim=(0, 1))
    squared_norm = center_color.square().sum().clamp(min=EPSILON)
    contrast = mean_crop @ center_color / squared_norm
    membership = (contrast - BACKGROUND_CONTRAST) / (OBJECT_CONTRAST - BACKGROUND_CONTRAST)
    silhouette = membership.clamp(0, 1) * _make_gaussian(offsets, SILHOUETTE_STD)
    return silhouette / silhouette.sum().clamp(min=EPSILON)


def _make_gaussian(offsets: Float[Tensor, "row column 2"], std: float) -> Kernel:
    squared_distances = (offsets / std).square().sum(dim=-1)
    densities = torch.exp(-squared_distances / 2)
    return densities / densities.sum()


def _optimize_weights(
    initial_weights: FoldWeights,
    features: Float[Tensor, "frame cell channel"],
    priors: Float[Tensor, "frame grid grid"],
    labels: Float[Tensor, "frame cell"],
    episodes: Int[Tensor, "frame"],
) -> FoldWeights:
    """Minimize each fold's cross-entropy with the labels, using its closed-form gradient."""
    is_excluded = one_hot(episodes % FOLD_COUNT, FOLD_COUNT + 1).T
    frame_weights = 1.0 - is_excluded
    frame_counts = frame_weights.sum(dim=1, keepdim=True).clamp(min=1)
    frame_weights = frame_weights / frame_counts
    cell_features = features.flatten(0, 1)
    weight_decay = WEIGHT_DECAY / len(episodes.unique())

    weights = initial_weights.clone()
    optimizer = torch.optim.Adam([weights], LEARNING_RATE, betas=ADAM_BETAS, weight_decay=weight_decay)
    for _ in range(STEPS_PER_ROUND):
        cell_logits = weights.T @ cell_features.T
        logits = cell_logits.unflatten(1, features.shape[:2]) + priors.flatten(1)
        probabilities = logits.softmax(dim=-1)
        logit_gradients = (probabilities - labels) * frame_weights[..., None]
        gradients = logit_gradients.flatten(1) @ cell_features
        weights.grad = gradients.T.contiguous()
        optimizer.step()
    return weights


def _fit_positions(target: SearchTarget, modes: Tensor, detections: Positions) -> Positions:
    """Fit an affine map for each mode from the target's values to the detections, and return the mapped values.

    Iterative reweighting with Cauchy weights reduces the influence of incorrect detections.
    """
    shared_terms = target.homogeneous_values
    _, mode_indices = modes.unique(return_inverse=True)
    mode_indicators = one_hot(mode_indices)[:, :, None]
    mode_terms = (mode_indicators * shared_terms[:, None]).flatten(1)
    terms = torch.cat([shared_terms, mode_terms], dim=1)
    shared_penalties = torch.full(shared_terms.shape[1:], SHARED_MAP_PENALTY)
    mode_penalties = torch.full(mode_terms.shape[1:], MODE_OFFSET_PENALTY)
    penalties = torch.cat([shared_penalties, mode_penalties]).diag()

    weights = torch.ones(len(terms), 1)
    for _ in range(REWEIGHTING_COUNT):
        normal_matrix = terms.T @ (weights * terms) + penalties
        moments = terms.T @ (weights * detections)
        positions = terms @ torch.linalg.solve(normal_matrix, moments)
        errors = (positions - detections).norm(dim=1, keepdim=True)
        error_scale = CAUCHY_SCALE * errors.median() + MIN_CAUCHY_SCALE
        weights = 1 / (1 + (errors / error_scale).square())
    return positions


def _compute_priors(positions: Positions, modes: Tensor, mode_count: int) -> Float[Tensor, "mode grid grid"]:
    """Return log p(mode | position) under Gaussians with one covariance, plus a bounded term for their union."""
    present_modes, mode_indices = modes.unique(return_inverse=True)
    mode_means = [positions[modes == mode].mean(dim=0) for mode in present_modes]
    means = torch.stack(mode_means)
    deviations = positions - means[mode_indices]
    sample_covariance = deviations.T @ deviations / len(deviations)
    covariance = sample_covariance + MIN_PRIOR_STD**2 * torch.eye(2)
    offsets = make_grid(GRID_SIZE) - means[:, None, None]
    squared_distances = ((offsets @ covariance.inverse()) * offsets).sum(dim=-1)
    log_densities = -squared_distances / 2

    union_logits = log_densities.amax(dim=0) / PRIOR_INFLATION
    region_logits = torch.logaddexp(union_logits, torch.tensor(-MAX_REGION_PENALTY))
    mode_logits = log_densities.log_softmax(dim=0).clamp(min=-MAX_MODE_PENALTY)
    priors = region_logits.repeat(mode_count, 1, 1)
    priors[present_modes] += mode_logits
    return priors
