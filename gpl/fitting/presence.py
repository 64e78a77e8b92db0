"""The threshold on each heatmap's peak below which its object counts as absent. It needs no demo that lacks one."""

from collections.abc import Sequence
from itertools import batched

import torch

from gpl.fitting.encoded_frames import EncodedFrames
from gpl.fitting.keypoint_trainer import Keypoint, load_heatmaps
from gpl.fitting.training_data import TrainingData
from gpl.models.keypoints import KeypointDetector, compute_peak_logits, locate_peaks

BATCH_SIZE = 64
PEAK_QUANTILE = 0.1  # of the first frames
PEAK_MARGIN = 2.0  # nats below that quantile. On the nanos, an absent object lowers the peak by about 4.


def choose_presence_thresholds(
    training_data: TrainingData, frames: EncodedFrames, keypoints: Sequence[Keypoint]
) -> tuple[float, ...]:
    """Return `KeypointDetector.min_peak_logits`, from the peaks in the episodes' first frames."""
    if not keypoints:
        return ()
    backbone = training_data.backbone
    cameras = tuple(keypoint.camera for keypoint in keypoints)
    detector = KeypointDetector(cameras, len(training_data.space.modes), backbone.context_width, backbone.patches)
    load_heatmaps(detector, keypoints)

    peak_logits = []
    for batch in batched(frames.first_indices.tolist(), BATCH_SIZE):
        indices = list(batch)
        modes = torch.from_numpy(frames.modes[indices])
        logits = detector.compute_heatmaps(frames.get_context(indices), modes[:, None])[:, 0]
        peak_logits.append(compute_peak_logits(logits, locate_peaks(logits)))
    thresholds = torch.cat(peak_logits).quantile(PEAK_QUANTILE, dim=0) - PEAK_MARGIN
    return tuple(thresholds.tolist())
