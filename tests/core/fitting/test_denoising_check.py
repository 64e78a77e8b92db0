"""The offline denoising check, on synthetic action chunks."""

import math

import pytest
import torch

from gpl.fitting.denoising_check import (
    FRAME_COUNT,
    MAX_SCORE_RATIO,
    SAMPLE_COUNT,
    compute_energy_score,
    is_few_step_lossless,
)
from gpl.nn import flow

CHUNK_LENGTH = 2
ACTION_SIZE = 5
SAMPLES_SHAPE = (FRAME_COUNT, SAMPLE_COUNT, CHUNK_LENGTH, ACTION_SIZE)
ACTIONS_SHAPE = (FRAME_COUNT, CHUNK_LENGTH, ACTION_SIZE)
MODE_STD = 0.05
SEEDS = range(5)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def make_full_mask(frame_count=FRAME_COUNT):
    return torch.ones(frame_count, CHUNK_LENGTH, dtype=torch.bool)


def sample_two_modes(sample_count, generator):
    """Sample chunks whose values are all near -1 or all near +1, with equal probability."""
    modes = torch.randint(2, (FRAME_COUNT, sample_count, 1, 1), generator=generator)
    signs = 2.0 * modes - 1
    noise = torch.randn(FRAME_COUNT, sample_count, CHUNK_LENGTH, ACTION_SIZE, generator=generator)
    return signs + MODE_STD * noise


def compute_two_mode_velocity(actions, time):
    """Return the exact flow velocity of the distribution of `sample_two_modes`."""
    time = time[..., None, None]
    signal_scale = 1 - time
    variance = (signal_scale * MODE_STD) ** 2 + time**2
    action_sums = actions.sum(dim=(2, 3), keepdim=True)
    expected_sign = torch.tanh(signal_scale * action_sums / variance)
    residual = actions - signal_scale * expected_sign
    expected_noise = time / variance * residual
    expected_clean = expected_sign + signal_scale * MODE_STD**2 / variance * residual
    return expected_noise - expected_clean


def test_score_matches_manual_computation():
    samples = torch.tensor([[3.0, 4.0], [0.0, 4.0]]).reshape(1, 2, 1, 2)
    valid_mask = torch.ones(1, 1, dtype=torch.bool)
    score = compute_energy_score(samples, torch.zeros(1, 1, 2), valid_mask)
    mean_target_distance = (5 + 4) / 2
    pair_distance = 3
    assert score == pytest.approx(mean_target_distance - pair_distance / 2)


@pytest.mark.parametrize("sample_count", [2, 4, 16])
def test_score_is_unbiased_for_any_sample_count(sample_count, generator):
    frame_count = 10_000
    samples = torch.randn(frame_count, sample_count, 1, 1, generator=generator)
    expected_actions = torch.randn(frame_count, 1, 1, generator=generator)
    valid_mask = torch.ones(frame_count, 1, dtype=torch.bool)
    score = compute_energy_score(samples, expected_actions, valid_mask)
    standard_normal_score = 1 / math.sqrt(math.pi)
    assert score == pytest.approx(standard_normal_score, abs=0.02)


@pytest.mark.parametrize("seed", SEEDS)
def test_mode_averaging_fails_despite_lower_squared_error(seed):
    generator = torch.Generator().manual_seed(seed)
    expected_actions = sample_two_modes(1, generator)[:, 0]
    noise = torch.randn(SAMPLES_SHAPE, generator=generator)
    full_samples = flow.integrate_velocity(compute_two_mode_velocity, noise, 10)
    one_step_samples = flow.integrate_velocity(compute_two_mode_velocity, noise, 1)

    full_squared_error = (full_samples - expected_actions[:, None]).square().mean()
    one_step_squared_error = (one_step_samples - expected_actions[:, None]).square().mean()
    assert one_step_squared_error < full_squared_error

    full_score = compute_energy_score(full_samples, expected_actions, make_full_mask())
    one_step_score = compute_energy_score(one_step_samples, expected_actions, make_full_mask())
    assert not is_few_step_lossless(one_step_score, full_score)


@pytest.mark.parametrize("seed", SEEDS)
def test_step_count_that_preserves_both_modes_passes(seed):
    generator = torch.Generator().manual_seed(seed)
    expected_actions = sample_two_modes(1, generator)[:, 0]
    noise = torch.randn(SAMPLES_SHAPE, generator=generator)
    full_samples = flow.integrate_velocity(compute_two_mode_velocity, noise, 10)
    five_step_samples = flow.integrate_velocity(compute_two_mode_velocity, noise, 5)

    full_score = compute_energy_score(full_samples, expected_actions, make_full_mask())
    five_step_score = compute_energy_score(five_step_samples, expected_actions, make_full_mask())
    assert is_few_step_lossless(five_step_score, full_score)


def test_collapse_to_one_mode_fails(generator):
    expected_actions = sample_two_modes(1, generator)[:, 0]
    samples = sample_two_modes(SAMPLE_COUNT, generator)
    full_score = compute_energy_score(samples, expected_actions, make_full_mask())
    collapsed_score = compute_energy_score(samples.abs(), expected_actions, make_full_mask())
    assert not is_few_step_lossless(collapsed_score, full_score)


def test_biased_samples_fail(generator):
    samples = torch.randn(SAMPLES_SHAPE, generator=generator)
    expected_actions = torch.randn(ACTIONS_SHAPE, generator=generator)
    full_score = compute_energy_score(samples, expected_actions, make_full_mask())
    biased_score = compute_energy_score(samples + 1.5, expected_actions, make_full_mask())
    assert not is_few_step_lossless(biased_score, full_score)


def test_masked_positions_and_frames_are_ignored(generator):
    samples = torch.randn(SAMPLES_SHAPE, generator=generator)
    expected_actions = torch.randn(ACTIONS_SHAPE, generator=generator)
    valid_mask = make_full_mask()
    valid_mask[0] = False
    valid_mask[:, 1:] = False
    expected_score = compute_energy_score(samples[1:, :, :1], expected_actions[1:, :1], valid_mask[1:, :1])

    expected_actions[~valid_mask] = math.nan
    assert compute_energy_score(samples, expected_actions, valid_mask) == pytest.approx(expected_score)


def test_nan_sample_fails(generator):
    samples = torch.randn(SAMPLES_SHAPE, generator=generator)
    samples[0, 0, 0, 0] = math.nan
    expected_actions = torch.zeros(ACTIONS_SHAPE)
    score = compute_energy_score(samples, expected_actions, make_full_mask())
    assert not is_few_step_lossless(score, 1.0)


@pytest.mark.parametrize(
    ("few_step_score", "full_score", "expected"),
    [
        (0.5, 1.0, True),
        (0.0, 0.0, True),
        (MAX_SCORE_RATIO, 1.0, True),
        (MAX_SCORE_RATIO + 0.001, 1.0, False),
        (1.0, math.inf, False),
        (1.0, math.nan, False),
    ],
)
def test_lossless_requires_finite_scores_within_the_ratio(few_step_score, full_score, expected):
    assert is_few_step_lossless(few_step_score, full_score) is expected


@pytest.mark.parametrize(
    ("samples_shape", "actions_shape", "valid_mask", "message"),
    [
        ((3, 2, 5), (3, 2, 5), make_full_mask(3), "samples must have shape"),
        ((3, 1, 2, 5), (3, 2, 5), make_full_mask(3), "at least 2 samples"),
        ((3, 4, 2, 16), (3, 2, 5), make_full_mask(3), "expected_actions must have shape"),
        ((3, 4, 2, 5), (3, 2, 5), make_full_mask(1), "valid_mask must have shape"),
        ((3, 4, 2, 5), (3, 2, 5), ~make_full_mask(3), "at least one True"),
    ],
)
def test_invalid_input_raises(samples_shape, actions_shape, valid_mask, message):
    with pytest.raises(ValueError, match=message):
        compute_energy_score(torch.zeros(samples_shape), torch.zeros(actions_shape), valid_mask)
