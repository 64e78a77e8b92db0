"""The offline check of whether a run's action chunks keep their distribution with few denoising steps.

For samples x_1 .. x_n of one frame and its demonstrated chunk y, the energy score is

    ES = mean_i |x_i - y|  -  mean_{i != j} |x_i - x_j| / 2

Lower is better. Its expectation is smallest when the samples have the distribution of y. The mean squared error is
instead smallest for the mean of y, which for two modes is an action that belongs to neither.
"""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor

FRAME_COUNT = 64  # the held-out frames, and the samples of each, for which MAX_SCORE_RATIO is calibrated
SAMPLE_COUNT = 4
MAX_SCORE_RATIO = 1.25  # of the few-step score to the full score; docs/denoising.md has the calibration


def compute_energy_score(
    samples: Float[Tensor, "frame sample chunk action"],
    expected_actions: Float[Tensor, "frame chunk action"],
    valid_mask: Bool[Tensor, "frame chunk"],
) -> float:
    """Compute the mean energy score of sampled action chunks.

    Args:
        samples: Normalized chunks without the padded action dimensions. A frame's samples have independent noise.
        expected_actions: The demonstrated chunks, normalized in the same way.
        valid_mask: False at the chunk positions to ignore, such as those after the end of an episode.

    Returns:
        The mean over the frames that have a valid position. It is not finite if a valid value is not.

    Raises:
        ValueError: If the shapes do not match, a frame has fewer than 2 samples, or no position is valid.
    """
    _check_inputs(samples, expected_actions, valid_mask)
    sample_count = samples.shape[1]
    valid_mask = valid_mask.cpu()
    samples = samples.detach().cpu().double()
    expected_actions = expected_actions.detach().cpu().double()

    errors = samples - expected_actions[:, None]
    masked_errors = torch.where(valid_mask[:, None, :, None], errors, 0.0)
    is_valid_frame = valid_mask.any(dim=1)
    error_vectors = masked_errors[is_valid_frame].flatten(start_dim=2)

    mean_target_distances = error_vectors.norm(dim=-1).mean(dim=1)
    pair_differences = error_vectors[:, :, None] - error_vectors[:, None]
    pair_distances = pair_differences.norm(dim=-1)
    # The diagonal is zero. Excluding it from the count makes the estimate unbiased for any sample_count.
    pair_count = sample_count * (sample_count - 1)
    mean_pair_distances = pair_distances.sum(dim=(1, 2)) / pair_count
    frame_scores = mean_target_distances - mean_pair_distances / 2
    return frame_scores.mean().item()


def is_few_step_lossless(few_step_score: float, full_score: float) -> bool:
    """Return whether the few-step energy score is at most `MAX_SCORE_RATIO` times the full one.

    Args:
        few_step_score: The energy score with few denoising steps.
        full_score: The energy score with the base's step count, on the same frames, plans and noise.

    Returns:
        The result of the comparison, or False if either score is NaN or infinite.
    """
    if not (math.isfinite(few_step_score) and math.isfinite(full_score)):
        return False
    return few_step_score <= MAX_SCORE_RATIO * full_score


def _check_inputs(samples: Tensor, expected_actions: Tensor, valid_mask: Tensor) -> None:
    if samples.ndim != 4:
        raise ValueError(f"samples must have shape [frame, sample, chunk, action], not {list(samples.shape)}.")
    frame_count, sample_count, chunk_length, action_size = samples.shape
    if sample_count < 2:
        raise ValueError(f"samples must hold at least 2 samples for each frame, not {sample_count}.")
    actions_shape = [frame_count, chunk_length, action_size]
    if list(expected_actions.shape) != actions_shape:
        raise ValueError(f"expected_actions must have shape {actions_shape}, not {list(expected_actions.shape)}.")
    mask_shape = [frame_count, chunk_length]
    if list(valid_mask.shape) != mask_shape:
        raise ValueError(f"valid_mask must have shape {mask_shape}, not {list(valid_mask.shape)}.")
    if not valid_mask.any():
        raise ValueError("valid_mask must have at least one True position.")
