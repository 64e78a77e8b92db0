"""Each scorer must learn a small bandit problem."""

import numpy as np
import pytest
import torch

from gpl.models.mode_prior import sample_quantiles, select_modes
from gpl.nn.rng import make_generator
from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.scorers import SCORERS
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import OutcomeSummary

MODES = np.array(["a", "b"])
BETA = 10
MODE_SWAP_EPISODE = 100
SCENE_SWAP_EPISODE = 450


def simulate_deployment(sample_outcome, episode_count, scorer_name="auto", seed=0):
    """Select a mode by the scorer in each episode, and return the outcomes and the task's final summary.

    `sample_outcome(episode_index, mode_index, scene, rng)` returns an episode's outcome.
    """
    rng = np.random.default_rng(seed)
    scorer = SCORERS.get(scorer_name)()
    outcomes = []
    with OutcomeStore(":memory:", "run") as store:
        for episode_index in range(episode_count):
            scene = rng.normal(size=4)
            candidates = CandidatePlans(MODES, np.eye(2), scene)
            log_weights = scorer.compute_log_weights(store, "task", candidates, BETA, rng)
            mode_index = np.argmax(log_weights + rng.gumbel(size=2))
            outcome = float(sample_outcome(episode_index, mode_index, scene, rng))
            plan = candidates.plans[mode_index].tolist()
            plan_id = store.add_plan("task", MODES[mode_index], plan, scene)
            store.report(plan_id, outcome)
            outcomes.append(outcome)
        (summary,) = OutcomeSummary.from_store(store).tasks
    return np.array(outcomes), summary


def sample_mode_dependent_outcome(episode_index, mode_index, _scene, rng):
    best_mode_index = 0 if episode_index < MODE_SWAP_EPISODE else 1
    success_probability = 0.95 if mode_index == best_mode_index else 0.1
    return rng.random() < success_probability


def compute_scene_dependent_outcome(episode_index, mode_index, scene, _rng):
    is_second_mode_best = scene[0] > 0
    if episode_index >= SCENE_SWAP_EPISODE:
        is_second_mode_best = not is_second_mode_best
    return mode_index == int(is_second_mode_best)


@pytest.mark.parametrize("scorer_name", SCORERS.names)
def test_scorer_converges_to_the_better_mode(scorer_name):
    outcomes, summary = simulate_deployment(sample_mode_dependent_outcome, 60, scorer_name)
    assert outcomes[30:].mean() > 0.8
    assert summary.modes[0].name == "a"
    assert summary.changed_at is None


def test_auto_scorer_recovers_from_a_changepoint_and_the_summary_locates_it():
    success_rates = []
    for seed in range(3):
        outcomes, summary = simulate_deployment(sample_mode_dependent_outcome, 140, "auto", seed)
        success_rates.append(outcomes[110:].mean())
        assert summary.format_verdict().startswith("b is ")
        assert summary.changed_at_plan == pytest.approx(MODE_SWAP_EPISODE + 1, abs=4)
    assert np.mean(success_rates) > 0.85


def test_table_scorer_recovers_slowly_from_a_changepoint():
    success_rates = []
    for seed in range(3):
        outcomes, _ = simulate_deployment(sample_mode_dependent_outcome, 140, "table", seed)
        success_rates.append(outcomes[110:].mean())
    assert np.mean(success_rates) < 0.6


def test_auto_scorer_learns_retains_and_relearns_a_dependence_on_the_scene():
    outcomes, summary = simulate_deployment(compute_scene_dependent_outcome, 600)
    for start in (100, 250, 400, 550):
        assert outcomes[start : start + 50].mean() > 0.85
    assert summary.format_verdict().startswith("The best mode depends on the scene")


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-5000, 1e3), (0.9, 1e-3)])
def test_auto_scorer_is_invariant_to_the_offset_and_scale_of_scores(offset, scale):
    def sample_score(_episode_index, mode_index, _scene, rng):
        return offset + scale * (mode_index + 0.3 * rng.normal())

    scores, _ = simulate_deployment(sample_score, 50)
    normalized_scores = (scores - offset) / scale
    assert normalized_scores[15:].mean() > 0.85


def test_table_scorer_matches_the_formula_in_the_paper():
    with OutcomeStore(":memory:", "run") as store:
        for success in (True, False, False):
            store.report(store.add_plan("task", "a", [0.0]), success)
        store.report(store.add_plan("other task", "b", [0.0]), True)
        store.add_plan("task", "b", [0.0])
        candidates = CandidatePlans(MODES, plans=None, scene=None)
        scorer = SCORERS.get("table")()
        log_weights = scorer.compute_log_weights(store, "task", candidates, beta=8, rng=None)
    assert log_weights.tolist() == [8 * 1.5 / 4, 8 * 0.5]


def test_uniform_mode_sampling_covers_exactly_the_supported_modes():
    batch_size = 20
    probabilities = torch.tensor([0.96, 0.039, 0.001, 0]).expand(batch_size, -1)
    generators = [make_generator(seed) for seed in range(batch_size)]
    quantiles = torch.stack([sample_quantiles(16, generator) for generator in generators])
    is_uniform = torch.full((batch_size,), True)

    uniform_modes = select_modes(probabilities, is_uniform, quantiles)
    weighted_modes = select_modes(probabilities, ~is_uniform, quantiles)

    assert all(set(modes) == {0, 1} for modes in uniform_modes.tolist())
    assert any(set(modes) == {0} for modes in weighted_modes.tolist())
