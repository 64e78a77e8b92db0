"""The SigLIP encoder of PaliGemma and SmolVLM, with one layer as a function of its weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from gpl.nn.compilation import compile_layer
from lerobot_policy_gpl.backbones.linear import (
    LinearGroup,
    LinearWeights,
    apply_linear,
    apply_linear_group,
    build_linear_group,
    get_linear_weights,
)

type Patches = Float[Tensor, "image patch width"]


class LayerNormWeights(NamedTuple):
    """The parameters of an `nn.LayerNorm`."""

    weight: Tensor
    bias: Tensor
    epsilon: float


class VisionWeights(NamedTuple):
    """One layer's weights. `output_norm` begins the next layer, and is here so that it fuses with the addition."""

    qkv: LinearGroup
    attention_output: LinearWeights
    mlp_norm: LayerNormWeights
    up: LinearWeights
    down: LinearWeights
    output_norm: LayerNormWeights


@compile_layer
def run_vision_layer(
    residual: Patches,
    normalized: Patches,
    weights: VisionWeights,
    head_count: int,
    activation: Callable[[Tensor], Tensor],
) -> tuple[Patches, Patches]:
    """Run attention and the MLP.

    Args:
        residual: The residual stream.
        normalized: The residual stream after the layer's first norm.
        weights: The layer's weights.
        head_count: The number of attention heads.
        activation: The MLP's activation function.

    Returns:
        The new residual stream, before and after `weights.output_norm`.
    """
    projections = apply_linear_group(normalized, weights.qkv)
    queries, keys, values = (features.unflatten(-1, (head_count, -1)).transpose(1, 2) for features in projections)
    attended = scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    residual = residual + apply_linear(attended, weights.attention_output)
    hidden = activation(apply_linear(_apply_layer_norm(residual, weights.mlp_norm), weights.up))
    residual = residual + apply_linear(hidden, weights.down)
    return residual, _apply_layer_norm(residual, weights.output_norm).to(normalized.dtype)


def _apply_layer_norm(residual: Patches, norm: LayerNormWeights) -> Patches:
    return layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


class VisionTower:
    """The layers of a SigLIP encoder. Build it again after any of the model's parameters is replaced.

    Args:
        model: A Transformers module with `embeddings`, `encoder` and `post_layernorm`.
        pack: Whether to concatenate the frozen query, key and value weights.
    """

    def __init__(self, model: Any, pack: bool) -> None:
        modules = model.encoder.layers
        self.patch_embedding = model.embeddings.patch_embedding
        self.head_count = model.config.num_attention_heads
        self.activation = modules[0].mlp.activation_fn
        self.input_norm = _get_norm_weights(modules[0].layer_norm1)
        output_norms = [*(module.layer_norm1 for module in modules[1:]), model.post_layernorm]
        self.layers = [
            _collect_layer_weights(module, output_norm, pack)
            for module, output_norm in zip(modules, output_norms, strict=True)
        ]

    def compute_features(
        self, images: Float[Tensor, "image 3 height width"], position_embeddings: Float[Tensor, "patch width"]
    ) -> Patches:
        """Return each patch's features after the final norm, for images in [-1, 1]."""
        patches = self.patch_embedding(images.to(self.patch_embedding.weight.dtype)).flatten(2).mT
        residual = (patches + position_embeddings).contiguous()
        normalized = _apply_layer_norm(residual, self.input_norm).to(self.layers[0].up.weight.dtype)
        for weights in self.layers:
            residual, normalized = run_vision_layer(residual, normalized, weights, self.head_count, self.activation)
        return normalized


def _get_norm_weights(module: Any) -> LayerNormWeights:
    return LayerNormWeights(module.weight, module.bias, module.eps)


def _collect_layer_weights(module: Any, output_norm: Any, pack: bool) -> VisionWeights:
    attention = module.self_attn
    return VisionWeights(
        qkv=build_linear_group([attention.q_proj, attention.k_proj, attention.v_proj], pack),
        attention_output=get_linear_weights(attention.out_proj),
        mlp_norm=_get_norm_weights(module.layer_norm2),
        up=get_linear_weights(module.mlp.fc1),
        down=get_linear_weights(module.mlp.fc2),
        output_norm=_get_norm_weights(output_norm),
    )
