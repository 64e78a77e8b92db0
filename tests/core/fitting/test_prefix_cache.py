"""The cache of encoded views."""

import torch

from gpl.fitting.prefix_cache import PrefixCache
from support.training_data import load_nano_training_data

VIEWS = [(row, view_index) for row in (0, 5) for view_index in range(3)]
# For two processes, the capacity in gigabytes for each number of cached views.
CAPACITIES = {0: 0, 3: 1.75e-4, 6: 1}


def test_capacity_limits_the_entries_and_changes_no_view(tiny_dataset, monkeypatch):
    training_data = load_nano_training_data(tiny_dataset)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    prefixes = []
    for expected_count, gigabytes in CAPACITIES.items():
        cache = PrefixCache(training_data.backbone, training_data.table, training_data.interface, gigabytes)
        cache.encode_contexts(VIEWS, batch_size=4)
        assert len(cache.entries) == expected_count
        prefixes.append(cache[VIEWS])

    uncached_prefix, *cached_prefixes = prefixes
    for prefix in cached_prefixes:
        assert torch.allclose(uncached_prefix.cache, prefix.cache, atol=1e-4)
    view_distances = torch.pdist(uncached_prefix.cache.flatten(1))
    assert view_distances.min() > 0.1
