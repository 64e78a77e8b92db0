"""The data classes that a backbone exchanges with GPL."""

import torch

from gpl.backbone import EncodedFrame, EncodedObservations, Prefix, RelativeActionSpec


def sample_frame(token_count):
    return EncodedFrame(
        cache=torch.randn(token_count, 2, 3),
        tokens=torch.randn(token_count, 4),
        pixels=torch.randint(256, (1, 3, 2, 2), dtype=torch.uint8),
    )


def test_frames_are_unchanged_by_padding_and_splitting():
    frames = [sample_frame(2), sample_frame(3)]
    prefix = Prefix.from_frames(frames, min_length=4)
    assert prefix.context.mask.tolist() == [[True, True, False, False], [True, True, True, False]]
    torch.testing.assert_close(prefix.split_frames(), frames, atol=0, rtol=0)


def test_concatenated_observations_keep_the_largest_padded_length():
    frames = [sample_frame(2), sample_frame(3)]
    first_part = EncodedObservations(Prefix.from_frames(frames[:1], min_length=8), torch.zeros(1, 1))
    second_part = EncodedObservations(Prefix.from_frames(frames[1:]), torch.ones(1, 1))
    observations = EncodedObservations.from_parts([first_part, second_part])
    assert observations.prefix.cache.shape[:2] == (2, 8)

    second_row = observations[[1]]
    assert second_row.state.item() == 1
    torch.testing.assert_close(second_row.prefix.split_frames(), frames[1:])


def test_only_dimensions_with_an_excluded_name_are_absolute():
    spec = RelativeActionSpec(excluded=("GRIPPER", ""), names=("shoulder", "left_Gripper"))
    assert spec.get_relative_dimensions(3) == (0, 2)
