"""The image and text towers of a Transformers model, behind one interface for every architecture."""

import math
from inspect import signature
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from gpl.errors import CheckpointError, summarize_error

MIN_GRID_SIDE = 4  # patches
MAX_INSTRUCTION_TOKENS = 64
SUPPORTED_HINT = "Use a model that returns a grid of patch tokens, such as facebook/dinov2-small."


class ImageTower:
    """Maps images to a square grid of patch tokens. One image is encoded here, to measure the grid's size.

    Args:
        model: A vision model, or a model that has one.
        image_size: The side of the images, in pixels.
        pixel_mean: The mean of each color that the model's preprocessing subtracts.
        pixel_std: The standard deviation that it divides by.
        name: The base's name, for error messages.

    Raises:
        CheckpointError: If the model gives no such grid.
    """

    def __init__(self, model: Any, image_size: int, pixel_mean: list[float], pixel_std: list[float], name: str) -> None:
        self.model = model.get_encoder(modality="image")
        self.name = name
        self.image_size = image_size
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.pixel_mean = torch.tensor(pixel_mean, device=self.device).view(-1, 1, 1)
        self.pixel_std = torch.tensor(pixel_std, device=self.device).view(-1, 1, 1)
        can_interpolate = "interpolate_pos_encoding" in signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if can_interpolate else {}
        try:
            tokens = self.compute_patch_tokens(torch.zeros(1, 3, image_size, image_size, device=self.device))
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"The base {name} gives no patch tokens for an image of {image_size} pixels: {summarize_error(error)}\n"
                f"{SUPPORTED_HINT}"
            ) from error
        _, self.patch_count, self.width = tokens.shape

    @torch.no_grad()
    def compute_patch_tokens(self, images: Float[Tensor, "batch 3 size size"]) -> Float[Tensor, "batch patch width"]:
        """Return the last layer's patch tokens in row-major order, for images in [0, 1]."""
        pixel_values = ((images - self.pixel_mean) / self.pixel_std).to(self.dtype)
        hidden_states = self.model(pixel_values=pixel_values, **self.options).last_hidden_state
        is_convolutional = hidden_states.ndim == 4
        tokens = hidden_states.flatten(2).mT if is_convolutional else hidden_states
        config = self.model.config
        if is_convolutional or hasattr(config, "depths"):  # A hierarchical model merges its patches.
            grid_side = math.isqrt(tokens.shape[1])
        else:
            grid_side = self.image_size // config.patch_size
        if grid_side < MIN_GRID_SIDE or tokens.shape[1] < grid_side**2:
            shape = list(hidden_states.shape)
            raise ValueError(f"its output has shape {shape}, for a grid of {grid_side} × {grid_side}.")
        return tokens[:, -(grid_side**2) :]  # Class and register tokens come first.


class TextTower:
    """Maps an instruction to the mean of a text encoder's or language model's last hidden states.

    Args:
        model: The text part of a vision-language model.
        tokenizer: Its tokenizer.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer

    @torch.no_grad()
    def embed_text(self, text: str) -> Float[Tensor, "width"]:
        """Return the embedding of the first `MAX_INSTRUCTION_TOKENS` tokens of `text`."""
        token_ids = self.tokenizer(text or " ", truncation=True, return_tensors="pt").input_ids
        device = next(self.model.parameters()).device
        hidden_states = self.model(input_ids=token_ids.to(device)).last_hidden_state
        return hidden_states[0].mean(dim=0)
