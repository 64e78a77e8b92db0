"""The interface between GPL and a frozen policy, which is called the base.

A backbone runs in two stages. `encode` runs the vision-language model (VLM) once for a batch of observations, and
returns a `Prefix`. `denoiser` returns the action expert's velocity field for that prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import torch
from jaxtyping import Bool, Float, UInt8
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from gpl.config import Precision, Scope
from gpl.nn.flow import Velocity
from gpl.nn.normalization import NormalizationMethod, Normalizer
from gpl.nn.runner import PassRunner, move_tensor

THUMBNAIL_SIZE = 64  # pixels on each side


class CheckpointId(BaseModel, frozen=True):
    """Identifies a base. A run stores this, and loads only on a base with the same `sha256`.

    Attributes:
        kind: LeRobot's policy type, such as "pi0", or "encoder" for a base that has no action expert.
        source: The bundled name, directory or Hub id that the base is loaded from.
        revision: The Hub revision, or None for a base that is not on the Hub.
        sha256: The hexadecimal SHA-256 of its weights. For a PEFT adapter, it covers the adapted model too.
        adapted_model: For a PEFT adapter of a model on the Hub, that model as OWNER/NAME@COMMIT.
    """

    kind: str
    source: str
    revision: str | None
    sha256: str
    adapted_model: str | None = None

    def __str__(self) -> str:
        return f"{self.source} (sha256 {self.sha256[:12]})"


@dataclass(frozen=True)
class RelativeActionSpec:
    """Declares that actions are offsets from the state at the start of their chunk.

    Attributes:
        excluded: A dimension stays absolute if its name contains one of these strings, in any letter case.
        names: The names of the action dimensions that the base was fine-tuned on. An unnamed dimension is relative.
    """

    excluded: tuple[str, ...]
    names: tuple[str, ...] = ()

    def get_relative_dimensions(self, action_size: int) -> tuple[int, ...]:
        """Return the indices of the relative dimensions, in an action with `action_size` dimensions."""
        patterns = [pattern.lower() for pattern in self.excluded if pattern]
        absolute_indices = set()
        for index, name in enumerate(self.names):
            if any(pattern in name.lower() for pattern in patterns):
                absolute_indices.add(index)
        return tuple(index for index in range(action_size) if index not in absolute_indices)


@dataclass(frozen=True)
class BackboneSpec:
    """The inputs and outputs of a base. They are known before any weights are loaded.

    Attributes:
        slots: The names of the camera inputs, in the order in which the model reads them.
        renames: The slot of every camera key that the base was fine-tuned with, or "" for a camera that it ignored.
            It is empty if those keys are exactly `slots`.
        image_size: The side of the model's input images, in pixels.
        max_state: The maximum number of state dimensions. The backbone pads a shorter state itself.
        max_action: The number of action dimensions that the expert predicts. GPL pads shorter actions with zeros.
        chunk: The number of actions in a chunk.
        execute: The default number of actions to execute between backbone passes, up to `chunk`.
        denoising_steps: The default number of Euler steps for a chunk.
        state_method: How to compute the state's statistics from the demos, if the base has none for the robot.
        action_method: The same for actions.
        state_scale: The state statistics that the base was fine-tuned with, or None if it is tuned to no robot.
        action_scale: The same for actions.
        relative: Which action dimensions are offsets from the state, or None if all are absolute.
        constant_actions: The value of each action dimension that is constant in the base's statistics, by index.
        prompt_state_size: A state that is written into the prompt is padded with zeros to this many values.
            The base derives this and `image_padding` from `FitConfig.base_inputs`.
        image_padding: The value of an image's padding in the model's input, where 0 is black and 1 is white.
    """

    slots: tuple[str, ...]
    renames: dict[str, str]
    image_size: int
    max_state: int
    max_action: int
    chunk: int
    execute: int
    denoising_steps: int
    state_method: NormalizationMethod
    action_method: NormalizationMethod
    state_scale: Normalizer | None
    action_scale: Normalizer | None
    relative: RelativeActionSpec | None = None
    constant_actions: dict[int, float] = field(default_factory=dict)
    prompt_state_size: int = 0
    image_padding: float = 0.0


@dataclass(frozen=True)
class ObservationBatch:
    """The input of `Backbone.encode`. Its tensors may be on any device.

    Attributes:
        images: RGB values in [0, 1] at each camera's resolution, by slot. A slot that has no camera is omitted.
        state: The normalized state, without padding.
        tasks: Each row's instruction.
    """

    images: dict[str, Float[Tensor, "batch 3 height width"]]
    state: Float[Tensor, "batch state"]
    tasks: Sequence[str]


@dataclass(frozen=True)
class Context:
    """The VLM's features, which the planner reads.

    Attributes:
        tokens: `Backbone.patches` tokens for each camera that is present, in the order of `BackboneSpec.slots`, and
            then at least one token of the prompt. Each has `Backbone.context_width` features.
        mask: False for padding, which may occur only after the image tokens.
        pixels: The result of `make_thumbnails`, for the cameras in the order of their tokens. `Backbone.encode` must
            set it. A plan head and `Backbone.denoiser` may receive None.
    """

    tokens: Float[Tensor, "batch token width"]
    mask: Bool[Tensor, "batch token"]
    pixels: UInt8[Tensor, "batch camera 3 size size"] | None = None

    def __getitem__(self, rows: list[int]) -> "Context":
        indices = move_tensor(torch.tensor(rows), self.tokens.device)
        pixels = None if self.pixels is None else self.pixels[indices]
        return Context(self.tokens[indices], self.mask[indices], pixels)


class EncodedFrame(NamedTuple):
    """One row of a `Prefix`, without padding."""

    cache: Float[Tensor, "token *rest"]
    tokens: Float[Tensor, "token width"]
    pixels: UInt8[Tensor, "camera 3 size size"]

    @property
    def byte_count(self) -> int:
        """The total size of the tensors."""
        return sum(tensor.nbytes for tensor in self)

    def move_to(self, device: torch.device | str) -> "EncodedFrame":
        """Return this frame with its tensors on `device`."""
        return EncodedFrame(*(tensor.to(device) for tensor in self))


@dataclass(frozen=True)
class Prefix:
    """The result of one VLM pass. Every plan, noise sample and guidance branch shares it, so none may modify it.

    Attributes:
        cache: What `Backbone.denoiser` needs of each token of `context`, such as each layer's keys and values. Only
            the backbone interprets the trailing dimensions, which may be empty. GPL removes padding tokens, pads again
            and regroups rows, so a token's position must be derived from `context.mask`.
        context: The features for the planner. Its mask applies to `cache` too.
    """

    cache: Float[Tensor, "batch token *rest"]
    context: Context

    def split_frames(self) -> list[EncodedFrame]:
        """Return a copy of each row, without padding."""
        context = self.context
        assert context.pixels is not None
        rows = zip(self.cache, context.tokens, context.pixels, context.mask, strict=True)
        return [EncodedFrame(cache[mask], tokens[mask], pixels.clone()) for cache, tokens, pixels, mask in rows]

    @classmethod
    def from_frames(cls, frames: Sequence[EncodedFrame], min_length: int = 0) -> Self:
        """Batch `frames`, padded to the longest and to at least `min_length` tokens."""
        caches, tokens, pixels = zip(*frames, strict=True)
        context = replace(stack_contexts(tokens, min_length), pixels=torch.stack(pixels))
        return cls(_stack_padded(caches, min_length), context)


@dataclass(frozen=True)
class EncodedObservations:
    """A batch of observations after the VLM pass.

    Attributes:
        prefix: The result of the pass.
        state: The normalized state.
    """

    prefix: Prefix
    state: Float[Tensor, "batch state"]

    def __getitem__(self, rows: list[int]) -> "EncodedObservations":
        prefix = Prefix(self.prefix.cache[rows], self.prefix.context[rows])
        return EncodedObservations(prefix, self.state[rows])

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate batches. The result has their largest padded length, since another would need a new graph."""
        frames = [frame for part in parts for frame in part.prefix.split_frames()]
        token_count = max(part.prefix.cache.shape[1] for part in parts)
        prefix = Prefix.from_frames(frames, token_count)
        return cls(prefix, torch.cat([part.state for part in parts]))


class Backbone(Protocol):
    """A frozen VLM with a flow-matching action expert. Any object with these members is a backbone.

    To fit a run, GPL calls `encode` on the demos, `trainable`, then `denoiser` at `training_times` for each step, and
    `finish`. To load one, it calls `trainable`, copies the stored weights into the result, and calls `finish`.

    Attributes:
        spec: The base's inputs and outputs.
        identity: The base's source and hash.
        device: The device of the weights, and of every tensor that `encode` returns.
        context_width: The number of features of a token in `Context.tokens`.
        token_width: The number of features of a plan token, which is the expert's input width. It must be at least
            the number of action dimensions.
        patches: The number of tokens of one camera. The keypoint detector reads them as a square, row-major grid.
        runner: Runs the passes of the backbone and of the planner. `PassRunner(device)` runs them all eagerly.
        prompt_lengths: The token counts that prompts may be padded to, in increasing order. Unless `runner` is eager,
            `encode` must pad to one of them, so that each CUDA graph is reused.
    """

    spec: BackboneSpec
    identity: CheckpointId
    device: torch.device
    context_width: int
    token_width: int
    patches: int
    runner: PassRunner
    prompt_lengths: tuple[int, ...]

    def encode(self, inputs: ObservationBatch, prompt_length: int | None = None) -> Prefix:
        """Run the VLM once, without gradients.

        A fit caches the result, so it must not depend on any weight that `trainable` returns.

        Args:
            inputs: The observations. Each image is to be passed through `resize`.
            prompt_length: One of `prompt_lengths`, to pad the prompts to. By default the backbone chooses.

        Returns:
            The cache and the context, with `make_thumbnails` of the resized images.
        """

    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        """Return one camera's images in the geometry that the model receives, to map keypoints to the original.

        Args:
            images: Values in [0, 1], on any device. The result has the same range, and any padding is zero.
        """

    def get_prompt_lengths(self, inputs: ObservationBatch) -> set[int]:
        """Return the members of `prompt_lengths` that `inputs.tasks` are padded to, for any value of the state."""

    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        """Return the action expert's velocity field, in the convention of `gpl.nn.flow`: noise is at t = 1.

        This method and its result run inside `runner`. To be captured as a CUDA graph, they must not read a tensor's
        value on the host or create a tensor from Python data. Otherwise the pass falls back to the eager path.

        Args:
            prefix: Rows of results of `encode`. The expert must ignore the tokens whose mask is false. In a new scene,
                GPL may replace a row with one unmasked token of zeros, and may cut the prefix to that token.
            state: The normalized state, without padding, on any device.
            plan: The plan's soft tokens, with `token_width` features. None gives the stock policy's velocity.
            sees_plan: False for the samples that must behave as if `plan` were None. The default is all true.
            step_count: If set, every time is a multiple of 1 / step_count, so time embeddings may be cached.

        Returns:
            A function of normalized noisy chunks [batch, sample, chunk, max_action] and times [batch, sample], which
            returns velocities of the chunks' shape. The samples of a row share its prefix, and are independent of each
            other. If `sees_plan` has several samples and the chunks have one, that one is broadcast. The result is
            differentiable with respect to the chunks, `plan` and the weights from `trainable`.
        """

    def training_times(self, uniform: Tensor) -> Tensor:
        """Map uniform samples to flow times that are distributed as in the base's training.

        Args:
            uniform: Values in [0, 1). The result is a new tensor of the same shape, with values in [0, 1].
        """

    def trainable(self, scope: Scope, rank: int, targets: Sequence[str]) -> dict[str, nn.Parameter]:
        """Prepare the action expert for training, and return the weights that a fit may change.

        New weights are initialized from PyTorch's global CPU generator, which GPL seeds. Call `runner.clear_passes`
        if any weight is replaced.

        Args:
            scope: "lora" for a new LoRA, "projections" for a LoRA and the state and action projections, or
                "expert" for all of the expert's weights.
            rank: The rank of the LoRA.
            targets: The names of the layers that get a LoRA.

        Returns:
            Parameters that require gradients, by the names that a run stores them under. Equal arguments must give
            equal names and shapes. They should be float32, since small updates vanish in bfloat16.
        """

    def finish(self) -> None:
        """Prepare for inference, such as by merging the LoRA into its layers.

        The weights from `trainable` must keep their values, since they may still be saved. They are not trained again.
        Call `runner.clear_passes` if any weight is replaced.
        """


def make_thumbnails(images: Float[Tensor, "batch camera 3 size size"]) -> UInt8[Tensor, "batch camera 3 small small"]:
    """Downsample images to `THUMBNAIL_SIZE`, for the keypoint detector.

    Args:
        images: The results of `Backbone.resize`, with values in [0, 1].
    """
    flat_images = images.flatten(0, 1).float()
    thumbnails = interpolate(flat_images, THUMBNAIL_SIZE, mode="bilinear", antialias=True)
    pixels = (thumbnails * 255).round().clamp(0, 255).byte()
    return pixels.unflatten(0, images.shape[:2])


def stack_contexts(rows: Sequence[Float[Tensor, "token width"]], min_length: int = 0) -> Context:
    """Batch the unpadded tokens of several frames, padded to the longest and to at least `min_length` tokens."""
    tokens = _stack_padded(rows, min_length)
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    return Context(tokens, move_tensor(mask, tokens.device))


def should_use_bf16(precision: Precision, device: torch.device) -> bool:
    """Return whether to load a base in bfloat16. The precision "auto" does so on a GPU with native support."""
    has_native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "bf16" or (precision == "auto" and has_native_bf16)


def _stack_padded(rows: Sequence[Tensor], min_length: int) -> Tensor:
    placeholder = rows[0].new_empty(min_length, *rows[0].shape[1:])
    return pad_sequence([*rows, placeholder], batch_first=True)[:-1]
