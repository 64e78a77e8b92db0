"""The summary of a context: one vector, for the linear estimates of the plan and the mode.

Each image token has separate dimensions in it, because pooling a real VLM's tokens loses the objects' positions.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gpl.backbone import Context, stack_contexts

MAX_CHANNEL_COUNT = 24  # principal components of each image token
MAX_STATISTICS_CONTEXTS = 256
MIN_TOKEN_STD = 1e-6

# Stored outcomes depend on these values.
HASH_BUCKET_COUNT = 37  # for each block of a summary
HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash
HASH_SIGN_BIT = 16


class FeatureExtractor(nn.Module):
    """Standardizes contexts and computes their summaries.

    Args:
        context_width: The number of features of a token.
        image_token_count: The number of tokens of all cameras.

    Attributes:
        blocks: The sizes of a summary's two blocks: the image features, and the prompt features.
        feature_count: The size of a summary.
        center: The mean of each feature of a token.
        spread: The standard deviation of each feature of a token.
        channels: The principal components of the standardized image tokens, as columns.
    """

    def __init__(self, context_width: int, image_token_count: int) -> None:
        super().__init__()
        channel_count = min(context_width, MAX_CHANNEL_COUNT)
        self.image_token_count = image_token_count
        self.blocks = (image_token_count * channel_count, context_width)
        self.feature_count = sum(self.blocks)
        self.center = nn.Buffer(torch.zeros(context_width))
        self.spread = nn.Buffer(torch.ones(context_width))
        self.channels = nn.Buffer(torch.eye(context_width, channel_count))

    def standardize_context(self, context: Context) -> Context:
        """Return the standardized context, with this module's device and dtype and without pixels."""
        tokens = (context.tokens.to(self.center) - self.center) / self.spread
        return Context(tokens, context.mask.to(tokens.device))

    def forward(self, context: Context) -> Float[Tensor, "batch feature"]:
        """Summarize a standardized context: each image token's principal components, then the mean prompt token."""
        image_tokens = context.tokens[:, : self.image_token_count]
        prompt_tokens = context.tokens[:, self.image_token_count :]
        prompt_mask = context.mask[:, self.image_token_count :, None]
        image_features = (image_tokens @ self.channels).flatten(1)
        prompt_features = (prompt_tokens * prompt_mask).sum(dim=1) / prompt_mask.sum(dim=1)
        return torch.cat([image_features, prompt_features], dim=1)

    def get_prompt_features(self, summary: Float[Tensor, "batch feature"]) -> Float[Tensor, "batch width"]:
        """Return the second block of `summary`, which is the mean prompt token."""
        image_feature_count = self.blocks[0]
        return summary[:, image_feature_count:]

    def compress_features(self, context: Context) -> Float[Tensor, "batch feature"]:
        """Return the scene features that are stored with an outcome, for a context that is not standardized.

        Each block of the summary is reduced by feature hashing. Principal components of the demos would discard exactly
        the variation that a distribution shift adds.
        """
        summary = self(self.standardize_context(context))
        blocks = summary.split(list(self.blocks), dim=1)
        return torch.cat([_hash_features(block) for block in blocks], dim=1)

    def fit_statistics(self, contexts: Sequence[Float[Tensor, "token width"]]) -> Float[Tensor, "context feature"]:
        """Fit `center`, `spread` and `channels` on an evenly spaced subset of the contexts.

        Args:
            contexts: The unpadded tokens of each frame, not standardized.

        Returns:
            The summary of every context.
        """
        stride = len(contexts) // MAX_STATISTICS_CONTEXTS + 1
        subset = contexts[::stride]
        subset_tokens = torch.cat(list(subset)).float()
        self.center[:] = subset_tokens.mean(dim=0)
        self.spread[:] = subset_tokens.std(dim=0).clamp(min=MIN_TOKEN_STD)

        subset_context = self.standardize_context(stack_contexts(subset))
        image_tokens = subset_context.tokens[:, : self.image_token_count].flatten(0, 1)
        _, eigenvectors = torch.linalg.eigh(image_tokens.T @ image_tokens)  # by increasing eigenvalue
        channel_count = self.channels.shape[1]
        self.channels[:] = eigenvectors[:, -channel_count:]

        summaries = []
        for tokens in contexts:
            context = self.standardize_context(stack_contexts([tokens]))
            summaries.append(self(context))
        return torch.cat(summaries)


def _hash_features(features: Float[Tensor, "batch feature"]) -> Float[Tensor, "batch bucket"]:
    """Add feature i, with a pseudorandom sign, to the bucket i modulo `HASH_BUCKET_COUNT`."""
    batch_size, feature_count = features.shape
    indices = torch.arange(feature_count, device=features.device)
    sign_bits = ((indices * HASH_MULTIPLIER) >> HASH_SIGN_BIT) % 2
    signs = 2 * sign_bits - 1
    buckets = features.new_zeros(batch_size, min(HASH_BUCKET_COUNT, feature_count))
    return buckets.index_add(1, indices % HASH_BUCKET_COUNT, features * signs)
