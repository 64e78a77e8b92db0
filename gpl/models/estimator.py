"""The point estimate of the plan, around which the mode-first head samples.

Five linear estimates are averaged, with weights for each plan dimension that are fitted on held-out episodes:

    ridge                   from every image token, with separate weights for each image position
    state                   from the robot's state alone
    keypoint                from the keypoints, the crops around them and the state
    first-frame state       as above, but fitted on the episodes' first frames alone
    first-frame keypoint

The weights depend on the keypoints' confidences, and on the state's similarity to the demos' initial states.
Where the base's features locate the objects, later frames use only the ridge estimate, since the state of an arm that
follows a stale plan would appear to confirm that plan.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from gpl.backbone import Backbone, Context
from gpl.models.anchoring import locate_anchored_peaks
from gpl.models.episode_record import EpisodeRecord
from gpl.models.features import FeatureExtractor
from gpl.models.keypoints import CROP_FEATURE_COUNT, MAX_KEYPOINTS, KeypointDetector
from gpl.plans.space import PlanSpace

MAX_FULL_GROUP_BYTES = 50_000_000
TRACKING_FEATURE_COUNT = 5  # for each keypoint: its position, its offset from the plan, and its confidence
# A keypoint counts as missing below the first confidence, and as certain above the second.
CONFIDENCE_RANGE = (0.2, 0.6)
START_DISTANCE_MARGIN = 2.0  # in mean squared standard deviations of the first frames' states
START_DISTANCE_SCALE = 4.0  # in the same unit: the decay length of the similarity beyond the margin
STATE_GATE_INPUT_COUNT = 2  # a constant, and the similarity to the initial states


class Readout(NamedTuple):
    """The inputs and the training frames of one linear estimate. Every readout reads the state."""

    reads_keypoints: bool
    is_for_first_frames: bool


READOUTS = (
    Readout(reads_keypoints=False, is_for_first_frames=False),
    Readout(reads_keypoints=True, is_for_first_frames=False),
    Readout(reads_keypoints=False, is_for_first_frames=True),
    Readout(reads_keypoints=True, is_for_first_frames=True),
)


class EstimatorLayout(BaseModel, frozen=True):
    """The sizes of a run's estimator that only its fit can determine.

    Attributes:
        keypoint_cameras: For each keypoint, the index of its camera in a context.
        episode_count: The number of training episodes.
        is_new_scene: Whether the base's features fail to locate the keypoints.
        min_peak_logits: The detector's threshold for each keypoint. A run may have none.
        guides_given_modes: Whether a head that is given the requested mode also gets classifier guidance, which
            biases its plans away from the other modes. It is true only in runs that were stored without this field.
    """

    keypoint_cameras: tuple[NonNegativeInt, ...]
    episode_count: PositiveInt
    is_new_scene: bool
    min_peak_logits: tuple[FiniteFloat, ...] = ()
    guides_given_modes: bool = True

    @property
    def tracking_size(self) -> int:
        """The number of features that `PlanEstimator.compute_tracking` returns."""
        return TRACKING_FEATURE_COUNT * len(self.keypoint_cameras)


class PlanEstimator(nn.Module):
    """Estimates each mode's normalized plan, and maps plans to image positions.

    Args:
        layout: The keypoints and the number of training episodes.
        space: The run's plans.
        backbone: The base, for the sizes of its tokens.
        state_size: The number of dimensions of the state.

    Attributes:
        feature_blocks: The sizes of the blocks that `compute_features` returns.
        weights: The weights of each full group's `READOUTS`.
        compact_weights: Those of each compact group, without the crop features. None if there is no such group.
        biases: The biases of each group's readouts.
        gate_weights: Each group's weights for `mix_estimates`.
        start_mean: The mean of the first frames' normalized states.
        start_std: Their standard deviation.
        pixel_weights: The affine map from a plan to each keypoint's position, for each mode.
        pixel_biases: The biases of that map.
        has_pixel_map: The modes and keypoints for which that map is accurate.
        keypoint_mean: The mean of each keypoint's position.
        keypoint_std: Its standard deviation.
    """

    def __init__(self, layout: EstimatorLayout, space: PlanSpace, backbone: Backbone, state_size: int) -> None:
        super().__init__()
        self.layout = layout
        keypoint_count = len(layout.keypoint_cameras)
        mode_count = len(space.modes)
        group_count = len(space.groups)
        self.detector = KeypointDetector(layout.keypoint_cameras, mode_count, backbone.context_width, backbone.patches)
        if layout.min_peak_logits:
            self.detector.min_peak_logits = torch.tensor(layout.min_peak_logits)

        self.feature_blocks = _list_feature_blocks(state_size, keypoint_count)
        feature_count = sum(self.feature_blocks)
        readout_count = len(READOUTS)
        candidate_count = 1 + readout_count  # The ridge estimate comes first.
        gate_input_count = STATE_GATE_INPUT_COUNT + keypoint_count
        self.weights = nn.Buffer(torch.zeros(space.full_group_count, readout_count, feature_count, space.size))
        self.compact_feature_blocks = self.feature_blocks[:-1] if keypoint_count else self.feature_blocks
        compact_shape = (len(space.compact_estimates), readout_count, sum(self.compact_feature_blocks), space.size)
        self.compact_weights = nn.Buffer(torch.zeros(compact_shape)) if space.compact_estimates else None
        self.biases = nn.Buffer(torch.zeros(group_count, readout_count, space.size))
        self.gate_weights = nn.Buffer(torch.zeros(group_count, candidate_count, gate_input_count, space.size))
        self.start_mean = nn.Buffer(torch.zeros(state_size))
        self.start_std = nn.Buffer(torch.ones(state_size))

        self.pixel_weights = nn.Buffer(torch.zeros(mode_count, keypoint_count, space.size, 2))
        self.pixel_biases = nn.Buffer(torch.zeros(mode_count, keypoint_count, 2))
        self.has_pixel_map = nn.Buffer(torch.zeros(mode_count, keypoint_count, dtype=torch.bool))
        self.keypoint_mean = nn.Buffer(torch.zeros(keypoint_count, 2))
        self.keypoint_std = nn.Buffer(torch.ones(keypoint_count, 1))

        self.record = EpisodeRecord(layout.episode_count, space.size)

    def forward(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        modes: Int[Tensor, "batch mode"],
        groups: Int[Tensor, "batch mode"],
        ridge_estimates: Float[Tensor, "batch mode plan"],
    ) -> Float[Tensor, "batch mode plan"]:
        """Return the normalized estimate for each of `modes`.

        Args:
            context: The base's features, not standardized and with pixels.
            state: The normalized state.
            modes: The modes to estimate for each row.
            groups: The index in `PlanSpace.groups` for each of `modes`.
            ridge_estimates: The ridge estimate for each of `modes`.
        """
        assert context.pixels is not None
        keypoints = self.detector(context, modes)
        features = self.compute_features(context.pixels, state, keypoints)
        readouts = torch.einsum("bmf,bmrfp->bmrp", features, self._gather_weights(groups)) + self.biases[groups]
        candidates = torch.cat([ridge_estimates[:, :, None], readouts], dim=2)
        gate_inputs = self.compute_gate_inputs(state, keypoints)
        return self.combine_estimates(candidates, gate_inputs, groups)

    def get_group_weights(self, group: int) -> tuple[Float[Tensor, "readout feature plan"], list[int]]:
        """Return a view of one group's weights, and the sizes of the feature blocks that they apply to."""
        if self.compact_weights is None or group < len(self.weights):
            return self.weights[group], self.feature_blocks
        return self.compact_weights[group - len(self.weights)], self.compact_feature_blocks

    def _gather_weights(self, groups: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch readout feature plan"]:
        if self.compact_weights is None:
            return self.weights[groups]
        full_count = len(self.weights)
        full_weights = self.weights[groups.clamp(max=full_count - 1)]
        compact_weights = self.compact_weights[(groups - full_count).clamp(min=0)]
        crop_size = full_weights.shape[-2] - compact_weights.shape[-2]
        padded_weights = nn.functional.pad(compact_weights, (0, 0, 0, crop_size))
        return torch.where(groups[..., None, None, None] < full_count, full_weights, padded_weights)

    def combine_estimates(
        self,
        candidates: Float[Tensor, "*batch candidate plan"],
        gate_inputs: Tensor,
        groups: Int[Tensor, "*batch"],
    ) -> Float[Tensor, "*batch plan"]:
        """Return the final estimate.

        Args:
            candidates: The ridge estimate, followed by those of `READOUTS`.
            gate_inputs: The result of `compute_gate_inputs`.
            groups: Each row's index in `PlanSpace.groups`.
        """
        mixed_estimates = mix_estimates(candidates, gate_inputs, self.gate_weights[groups])
        if self.layout.is_new_scene:
            return mixed_estimates
        start_similarity = gate_inputs[..., 1:2]
        ridge_estimates = candidates[..., 0, :]
        return torch.lerp(ridge_estimates, mixed_estimates, start_similarity)

    def estimate_from_state(
        self,
        state: Float[Tensor, "batch state"],
        groups: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch plan"]:
        """Return the estimate for first frames that uses only the normalized state, and no image."""
        readout_index = READOUTS.index(Readout(reads_keypoints=False, is_for_first_frames=True))
        state_size = state.shape[1]
        weights = self._gather_weights(groups)[:, readout_index, :state_size]
        biases = self.biases[groups, readout_index]
        return (state[:, None] @ weights)[:, 0] + biases

    def estimate_from_keypoints(
        self,
        context: Context,
        state: Float[Tensor, "batch state"],
        keypoints: Float[Tensor, "batch keypoint 3"],
        groups: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch plan"]:
        """Return the keypoint estimate for first frames, for the given `keypoints`.

        A state that is unlike the initial states is replaced with their mean, so the result is valid in mid-episode.
        """
        assert context.pixels is not None
        start_state = torch.lerp(self.start_mean, state, self._compute_start_similarity(state)[:, None])
        features = self.compute_features(context.pixels, start_state, keypoints[:, None])
        readout_index = READOUTS.index(Readout(reads_keypoints=True, is_for_first_frames=True))
        weights = self._gather_weights(groups)[:, readout_index]
        return (features @ weights)[:, 0] + self.biases[groups, readout_index]

    def detect_near(
        self, context: Context, anchors: Float[Tensor, "batch keypoint 2"]
    ) -> Float[Tensor, "batch keypoint 3"]:
        """Return each keypoint on the object nearest to its anchor, whichever mode that object belongs to."""
        return locate_anchored_peaks(self.detector.compute_shared_heatmaps(context), anchors)

    def anchor_keypoints(
        self,
        context: Context,
        keypoints: Float[Tensor, "batch keypoint 3"],
        anchors: Float[Tensor, "batch keypoint 2"],
        modes: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch keypoint 3"]:
        """Replace each of `keypoints` that has a plan-to-pixel map with its detection near its anchor.

        A keypoint that is not found there has the anchor's position, and a confidence of 0.
        """
        detections = self.detect_near(context, anchors)
        is_found = detections[..., 2:] > 0
        anchored_keypoints = torch.where(is_found, detections, nn.functional.pad(anchors, (0, 1)))
        return torch.where(self.has_pixel_map[modes][..., None], anchored_keypoints, keypoints)

    def detect_for_plans(
        self,
        context: Context,
        plans: Float[Tensor, "batch plan"],
        modes: Int[Tensor, "batch"],
        is_anchored: Bool[Tensor, "batch"] | None = None,
    ) -> Float[Tensor, "batch keypoint 3"]:
        """Return the keypoints that the executor tracks.

        Args:
            context: The base's features, not standardized and with pixels.
            plans: The normalized plans that are being executed.
            modes: Their modes.
            is_anchored: The rows that track the objects at their plan's positions, as after a request by pixel. The
                other rows track their mode's most probable objects.
        """
        keypoints = self.detector(context, modes[:, None])[:, 0]
        if is_anchored is None or not self.layout.keypoint_cameras:
            return keypoints
        anchored_keypoints = self.anchor_keypoints(context, keypoints, self.project_plans(plans, modes), modes)
        return torch.where(is_anchored[:, None, None], anchored_keypoints, keypoints)

    def compute_features(
        self, pixels: Tensor, state: Tensor, keypoints: Float[Tensor, "batch mode keypoint 3"]
    ) -> Float[Tensor, "batch mode feature"]:
        """Return the readouts' input, in the order of `feature_blocks`."""
        positions = (keypoints[..., :2] - self.keypoint_mean) / self.keypoint_std
        cross_terms = positions.prod(dim=-1, keepdim=True)
        second_order_terms = torch.cat([positions.square(), cross_terms], dim=-1)
        crops = self.detector.sample_crops(pixels, keypoints)
        states = state[:, None].expand(-1, keypoints.shape[1], -1)
        return torch.cat([states, positions.flatten(2), second_order_terms.flatten(2), crops], dim=-1)

    def compute_gate_inputs(
        self, state: Tensor, keypoints: Float[Tensor, "batch mode keypoint 3"]
    ) -> Float[Tensor, "batch mode input"]:
        """Return a constant, the similarity to the initial states, and each keypoint's uncertainty, all in [0, 1]."""
        start_similarity = self._compute_start_similarity(state)
        state_inputs = torch.stack([torch.ones_like(start_similarity), start_similarity], dim=-1)
        state_inputs = state_inputs[:, None].expand(-1, keypoints.shape[1], -1)
        return torch.cat([state_inputs, 1 - _compute_visibility(keypoints)], dim=-1)

    def _compute_start_similarity(self, state: Float[Tensor, "batch state"]) -> Float[Tensor, "batch"]:
        standardized_state = (state - self.start_mean) / self.start_std
        start_distance = standardized_state.square().mean(dim=-1)
        excess_distance = (start_distance - START_DISTANCE_MARGIN).relu()
        return (-excess_distance / START_DISTANCE_SCALE).exp()

    def project_plans(
        self,
        plans: Float[Tensor, "batch plan"],
        modes: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch keypoint 2"]:
        """Return the image position of each keypoint that each normalized plan predicts."""
        return torch.einsum("bp,bkpc->bkc", plans, self.pixel_weights[modes]) + self.pixel_biases[modes]

    def compute_tracking(
        self,
        keypoints: Float[Tensor, "batch keypoint 3"],
        plans: Float[Tensor, "batch plan"],
        modes: Int[Tensor, "batch"],
    ) -> Float[Tensor, "batch tracking"]:
        """Return the executor's features of the current keypoints.

        Args:
            keypoints: The detector's result for the current frames.
            plans: The normalized plans that are being executed.
            modes: Their modes.

        Returns:
            For each keypoint, its standardized position, its offset from the plan's prediction, and its visibility. A
            keypoint that is not visible has the predicted position.
        """
        expected_positions = self.project_plans(plans, modes)
        visibility = _compute_visibility(keypoints)[..., None]
        offsets = visibility * (keypoints[..., :2] - expected_positions) / self.keypoint_std
        positions = (expected_positions - self.keypoint_mean) / self.keypoint_std + offsets
        return torch.cat([positions, offsets, visibility], dim=-1).flatten(1)


def mix_estimates(
    candidates: Float[Tensor, "*batch candidate plan"],
    gate_inputs: Float[Tensor, "*batch input"],
    gate_weights: Float[Tensor, "*batch candidate input plan"],
) -> Float[Tensor, "*batch plan"]:
    """Average the candidates in each plan dimension, with softmax weights that are linear in `gate_inputs`."""
    logits = (gate_inputs[..., None, :, None] * gate_weights).sum(dim=-2)
    return (logits.softmax(dim=-2) * candidates).sum(dim=-2)


def limit_group_memory(space: PlanSpace, backbone: Backbone, camera_count: int) -> PlanSpace:
    """Return `space` with as many full groups as fit in `MAX_FULL_GROUP_BYTES`. The other groups are compact."""
    with torch.device("meta"):
        summary_size = FeatureExtractor(backbone.context_width, backbone.patches * camera_count).feature_count
    crop_size = len(READOUTS) * CROP_FEATURE_COUNT * MAX_KEYPOINTS
    group_bytes = (summary_size + crop_size) * space.size * torch.float32.itemsize
    return space.limit_full_groups(MAX_FULL_GROUP_BYTES // group_bytes)


def _list_feature_blocks(state_size: int, keypoint_count: int) -> list[int]:
    position_sizes = [2] * keypoint_count  # x and y, as one block for each keypoint
    second_order_size = 3 * keypoint_count  # x², y² and xy
    crop_size = CROP_FEATURE_COUNT * keypoint_count
    block_sizes = [state_size, *position_sizes, second_order_size, crop_size]
    return [size for size in block_sizes if size > 0]


def _compute_visibility(keypoints: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch"]:
    low, high = CONFIDENCE_RANGE
    confidences = keypoints[..., 2]
    return ((confidences - low) / (high - low)).clamp(0, 1)
