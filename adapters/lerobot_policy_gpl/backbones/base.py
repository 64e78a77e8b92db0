"""`LeRobotBackbone`, the class that connects one type of LeRobot policy to GPL."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from scipy.special import betaincinv
from torch import Tensor, nn
from torch.nn.functional import pad

from gpl.backbone import BackboneSpec, CheckpointId, Context, ObservationBatch, Prefix, make_thumbnails
from gpl.config import Scope
from gpl.nn.compilation import ExecutionPath
from gpl.nn.flow import Velocity
from gpl.nn.normalization import Normalizer
from gpl.nn.runner import PassRunner, move_tensor
from lerobot_policy_gpl.backbones.family import BackboneFamily
from lerobot_policy_gpl.backbones.lora import merge_trained_weights, prepare_trainable_weights
from lerobot_policy_gpl.backbones.prompts import PromptEncoder

type Pixels = Float[Tensor, "batch camera 3 size size"]


class LeRobotBackbone(BackboneFamily):
    """A `Backbone` on the weights of a language-conditioned LeRobot policy that is trained by flow matching.

    To support a policy type, subclass this and register the subclass under the `type` in the checkpoint's config.json:
    with `register_backbone`, or as an entry point in the group `gpl.backbones`. A subclass must define:

    - `default_recipe`, `weight_groups` and `build_spec`, which `BackboneFamily` documents with its optional members;
    - `patches`, `context_width` and `token_width`, on the class or in `__init__`;
    - `resize`, `prefix_cache` and `denoiser`.

    `multi_task_dit.py` is a complete example. Every `cached_property` of a subclass may hold the model's weights, and
    is discarded when a fit replaces them.

    Args:
        model: The result of `build_model`, with its weights on their device.
        tokenizer: The base's tokenizer.
        spec: The result of `build_spec`.
        identity: The base's source and hash.
        fastest_path: The first execution path that its passes try.
        image_normalizers: The normalizer of the color channels of each slot that has one.

    Attributes:
        patches: The number of context tokens of one camera. Keypoints need them to be a square grid in row-major order.
        context_width: The width of a context token, which the plan head reads.
        token_width: The width of a plan token, which `denoiser` reads. It must be at least `spec.max_action`.
        prompt_step: The LeRobot processor step that formats the prompt's text, or None to tokenize the task as it is.
    """

    patches: int
    context_width: int
    token_width: int
    prompt_step: Any = None

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        spec: BackboneSpec,
        identity: CheckpointId,
        fastest_path: ExecutionPath = ExecutionPath.EAGER,
        image_normalizers: Mapping[str, Normalizer] | None = None,
    ) -> None:
        self.model = model
        self.config = model.config
        self.spec = spec
        self.identity = identity
        self.device: torch.device = next(model.parameters()).device
        self.runner = PassRunner(self.device, fastest_path)
        self.prompt_encoder = PromptEncoder(tokenizer, self.prompt_step)
        self.prompt_lengths = self.prompt_encoder.bucket_lengths
        self._original_dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        self._image_statistics = {
            slot: torch.tensor([normalizer.center, normalizer.spread], device=self.device)
            for slot, normalizer in (image_normalizers or {}).items()
        }

    @abstractmethod
    def resize(self, images: Float[Tensor, "batch 3 height width"]) -> Float[Tensor, "batch 3 size size"]:
        """Resize one camera's images in [0, 1] to `spec.image_size`, as the stock policy does. Any padding is zero."""

    @abstractmethod
    def prefix_cache(
        self,
        images: Float[Tensor, "batch camera ..."],
        token_ids: Int[Tensor, "batch prompt"],
        mask: Bool[Tensor, "batch token"],
    ) -> Float[Tensor, "batch token *rest"]:
        """Run the VLM, and return all that `denoiser` and the plan head need of it.

        To be captured as a CUDA graph, it must neither read a tensor's values nor make a tensor from Python data.

        Args:
            images: The result of `embed_images`: by default, the resized and normalized pixels.
            token_ids: The prompts, padded on the right.
            mask: The tokens that are not padding: `patches` for each camera, and then the prompt's.

        Returns:
            A row for each token of `mask`. By default, these rows are also the context: see `get_context_tokens`.
        """

    @abstractmethod
    def denoiser(
        self,
        prefix: Prefix,
        state: Float[Tensor, "batch state"],
        plan: Float[Tensor, "batch token width"] | None = None,
        sees_plan: Bool[Tensor, "batch #sample"] | None = None,
        step_count: int | None = None,
    ) -> Velocity:
        """Return the action expert's velocity, as a function of noisy chunks and flow times.

        The function takes chunks [batch, #sample, chunk, max_action] and times [batch, #sample], and returns
        [batch, sample, chunk, max_action]. The time is 1 at pure noise, and the velocity is noise minus actions.
        With no plan, and for the samples whose plan is masked, it must be the stock policy's velocity.

        Args:
            prefix: Its `cache` has the rows from `prefix_cache`, and `context.mask` marks those that are not padding.
                In a new scene, a fit replaces some frames' caches with zeros, and may keep only their first row.
            state: The normalized state, on any device. A new robot's may have fewer than `spec.max_state` dimensions.
            plan: The plan as tokens of `token_width`, or None for the stock policy.
            sees_plan: The samples whose plan is not masked, or None for all. It is broadcast with the chunks.
            step_count: If not None, every time is a multiple of 1 / `step_count`, so its embedding can be cached.
        """

    def normalize_pixels(self, pixels: Pixels, slots: tuple[str, ...]) -> Pixels:
        """Apply the checkpoint's image statistics to the resized images in [0, 1] of the cameras in `slots`."""
        normalized_images = []
        for slot, images in zip(slots, pixels.unbind(1), strict=True):
            if slot in self._image_statistics:
                center, spread = self._image_statistics[slot][:, :, None, None]
                images = (images - center) / spread
            normalized_images.append(images)
        return torch.stack(normalized_images, dim=1)

    def embed_images(self, pixels: Pixels) -> Float[Tensor, "batch camera ..."]:
        """Return the `images` argument of `prefix_cache`, from the result of `normalize_pixels`.

        A GPU runs this while the host tokenizes the prompt, so it is the fastest location for a vision encoder.
        """
        return pixels

    def get_context_tokens(self, cache: Float[Tensor, "batch token *rest"]) -> Float[Tensor, "batch token width"]:
        """Return the part of the result of `prefix_cache` that the plan head reads. By default it is all of it."""
        return cache

    def training_times(self, uniform: Tensor) -> Tensor:
        """Map samples in [0, 1) to flow times with the distribution of the base's training. The default is uniform."""
        return uniform.clone()

    @torch.no_grad()
    def encode(self, inputs: ObservationBatch, prompt_length: int | None = None) -> Prefix:
        return self.run_vlm(inputs, prompt_length)

    def run_vlm(self, inputs: ObservationBatch, prompt_length: int | None = None) -> Prefix:
        """Return the prefix, with gradients if they are enabled. A camera that has no image has no tokens.

        Args:
            inputs: The observations.
            prompt_length: The length to pad the prompts to. By default it is the longest prompt's on the eager path,
                and its bucket's on the others.
        """
        self.check_cameras(self.spec, inputs.images)
        slots = tuple(slot for slot in self.spec.slots if slot in inputs.images)
        resized_images = [self.resize(inputs.images[slot].to(self.device)) for slot in slots]
        # The images have a separate pass, so that a GPU encodes them while the host tokenizes the prompt.
        images, thumbnails = self.runner(self._encode_images, torch.stack(resized_images, dim=1), slots)

        if prompt_length is None:
            prompt_length = 0 if self.runner.is_eager else max(self.get_prompt_lengths(inputs))
        token_ids, prompt_mask = self.prompt_encoder.encode_prompts(inputs.tasks, inputs.state, prompt_length)
        image_token_count = len(slots) * self.patches
        mask = pad(prompt_mask, (image_token_count, 0), value=True)
        mask = move_tensor(mask, self.device)
        cache = self.runner(self.prefix_cache, images, token_ids, mask)
        return Prefix(cache, Context(self.get_context_tokens(cache), mask, thumbnails))

    def _encode_images(self, pixels: Pixels, slots: tuple[str, ...]) -> tuple[Tensor, Tensor]:
        images = self.embed_images(self.normalize_pixels(pixels, slots))
        return images, make_thumbnails(pixels)

    def get_prompt_lengths(self, inputs: ObservationBatch) -> set[int]:
        state_size = inputs.state.shape[1]
        return {self.prompt_encoder.get_bucket_length(task, state_size) for task in set(inputs.tasks)}

    def trainable(self, scope: Scope, rank: int, targets: Sequence[str]) -> dict[str, nn.Parameter]:
        self._discard_cached_weights()
        return prepare_trainable_weights(self.model, scope, rank, targets, self.weight_groups)

    def finish(self) -> None:
        self._discard_cached_weights()
        merge_trained_weights(self.model, self._original_dtypes)

    def _discard_cached_weights(self) -> None:
        self.runner.clear_passes()
        for name in list(vars(self)):
            class_attribute = getattr(type(self), name, None)
            if isinstance(class_attribute, cached_property):
                delattr(self, name)


def compute_beta_quantiles(probabilities: Tensor, alpha: float, beta: float) -> Tensor:
    """Return the inverse CDF of Beta(`alpha`, `beta`) at `probabilities`, with their dtype and device."""
    quantiles = betaincinv(alpha, beta, probabilities.double().cpu().numpy())
    return torch.from_numpy(quantiles).to(probabilities)
