"""The summary of a context, and the hashed features that outcome files store."""

import torch

from gpl.backbone import Context, stack_contexts
from gpl.models.features import FeatureExtractor


def test_summaries_are_standardized_and_independent_of_padding():
    contexts = [5 + 3 * torch.randn(token_count, 4) for token_count in (3, 4, 6, 5)]
    extractor = FeatureExtractor(context_width=4, image_token_count=2)
    summaries = extractor.fit_statistics(contexts)
    padded_context = extractor.standardize_context(stack_contexts(contexts))
    tokens = padded_context.tokens[padded_context.mask]
    torch.testing.assert_close(tokens.mean(dim=0), torch.zeros(4))
    torch.testing.assert_close(tokens.std(dim=0), torch.ones(4))
    torch.testing.assert_close(extractor(padded_context), summaries)


def test_compressed_features_are_signed_sums_in_37_buckets():
    """Stored outcomes are comparable with new scenes only while the signs and buckets stay the same."""
    extractor = FeatureExtractor(context_width=1, image_token_count=100)
    tokens = torch.arange(1.0, 102.0).view(1, 101, 1)
    context = Context(tokens, torch.ones(1, 101, dtype=torch.bool))
    expected = [0] * 37
    for index in range(100):
        sign = 1 if (index * 2654435761) & (1 << 16) else -1
        expected[index % 37] += sign * (index + 1)
    expected_prompt_feature = -101
    assert extractor.compress_features(context).tolist() == [[*expected, expected_prompt_feature]]
