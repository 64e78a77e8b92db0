"""The division of a batch among processes."""

from gpl.nn import distributed


def test_rank_slices_partition_a_batch_that_does_not_divide_evenly(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    slices = []
    for rank in range(3):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        slices.append(distributed.get_rank_slice(8))
    assert slices == [slice(0, 2), slice(2, 5), slice(5, 8)]
