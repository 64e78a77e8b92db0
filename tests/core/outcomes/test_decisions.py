"""The default scorer on modes that are sequences of decisions."""

from itertools import product

import numpy as np
import pytest

from gpl.outcomes.changepoints import ChangepointPosterior
from gpl.outcomes.critic import CandidatePlans, compute_critic_posterior
from gpl.outcomes.decisions import MAX_ENUMERATED_OPTIONS, compute_decision_bounds, has_shared_options
from gpl.outcomes.scorers import MIN_LOG_BAYES_FACTOR, AutoScorer, get_significant_posterior
from gpl.outcomes.store import OutcomeStore
from gpl.utils.mode_names import join_decisions, split_decisions

TASK = "task"
ROUTES = [join_decisions(options) for options in product("ab", "abc", "abcd")]


def compute_bounds(outcomes, mode_names=ROUTES):
    """Return each mode's bound after `outcomes`, which are pairs of a mode's name and a score."""
    mode_indices = np.array([mode_names.index(name) for name, _ in outcomes], int)
    scores = np.array([score for _, score in outcomes], float)
    posterior = ChangepointPosterior.from_outcomes(mode_indices, scores, len(mode_names))
    return dict(zip(mode_names, compute_decision_bounds(posterior, mode_names), strict=True))


def is_open(route, open_options):
    return all(option in options for option, options in zip(split_decisions(route), open_options, strict=True))


def simulate_deployment(get_success_probability, episode_count, seed=0, mode_names=ROUTES, scene_size=0):
    """Return the success probability of each episode's route. The scorer knows the routes as `mode_names`."""
    rng = np.random.default_rng(seed)
    probabilities = []
    with OutcomeStore(":memory:", "run") as store:
        for episode_index in range(episode_count):
            scene = rng.normal(size=scene_size)
            candidates = CandidatePlans(np.array(mode_names), np.zeros((len(ROUTES), 1)), scene)
            log_weights = AutoScorer().compute_log_weights(store, TASK, candidates, 0, rng)
            index = rng.choice(np.flatnonzero(log_weights == 0))
            probabilities.append(get_success_probability(episode_index, ROUTES[index], scene))
            plan_id = store.add_plan(TASK, mode_names[index], [0], scene)
            store.report(plan_id, rng.random() < probabilities[-1])
    return np.array(probabilities)


@pytest.mark.parametrize(
    ("mode_names", "expected"),
    [
        (ROUTES, True),
        (["a/x", "a/y", "b"], True),
        (["left"], False),
        (["left", "right", "left"], False),
        (["a/b", "b/a"], False),
        (["grasp/left", "grasp/right"], False),
    ],
)
def test_options_are_shared_only_among_a_proper_subset_of_the_modes(mode_names, expected):
    assert has_shared_options(mode_names) == expected


def test_failure_lowers_an_untried_route_by_its_number_of_shared_options():
    bounds = compute_bounds([("a/a/a", 0)])
    assert bounds["a/a/a"] < bounds["a/a/b"] < bounds["a/b/b"] < bounds["b/b/b"]


def test_later_success_attributes_a_failure_to_the_option_that_differs():
    bounds = compute_bounds([("a/a/a", 0), ("a/a/a", 0), ("a/a/b", 1)])
    assert bounds["b/b/a"] < bounds["b/b/c"] < bounds["a/a/c"]


def test_own_outcomes_override_the_options_of_a_route():
    outcomes = [("a/a/a", 0), ("a/a/b", 1), ("b/b/a", 1)] * 10
    bounds = compute_bounds(outcomes)
    assert bounds["a/a/a"] < 0.25
    assert bounds["a/b/a"] > 0.9


def test_sampled_hypotheses_share_outcomes_among_many_options():
    mode_names = [join_decisions(options) for options in product("abcdefg", repeat=2)]
    assert MAX_ENUMERATED_OPTIONS < 14
    bounds = compute_bounds([("a/a", 0), ("a/b", 0), ("b/a", 1), ("b/b", 1)], mode_names)
    assert bounds["a/g"] < bounds["c/g"] < bounds["b/g"]


def test_shared_options_beat_independent_modes_on_noisy_outcomes():
    def get_success_probability(_episode_index, route, _scene):
        return 0.8 * is_open(route, ["b", "ac", "bd"])

    def compute_mean_success(mode_names):
        return np.mean([simulate_deployment(get_success_probability, 30, seed, mode_names) for seed in range(10)])

    independent_names = [route.replace("/", "-") for route in ROUTES]
    assert compute_mean_success(ROUTES) > compute_mean_success(independent_names) + 0.05


def test_scorer_recovers_when_other_options_become_blocked():
    def get_success_probability(episode_index, route, _scene):
        open_options = ["b", "ac", "bd"] if episode_index < 60 else ["a", "b", "abcd"]
        return is_open(route, open_options)

    probabilities = simulate_deployment(get_success_probability, 110)
    assert probabilities[20:60].mean() > 0.9
    assert probabilities[85:].mean() > 0.9


def test_critic_still_learns_a_decision_that_depends_on_the_scene():
    def get_success_probability(_episode_index, route, scene):
        return is_open(route, ["a" if scene[0] > 0 else "b", "a", "a"])

    probabilities = simulate_deployment(get_success_probability, 200, scene_size=1)
    assert probabilities[150:].mean() > 0.7


def test_similar_plans_of_blocked_routes_do_not_select_the_critic():
    plans = np.array([[ord(option) for option in split_decisions(route)] for route in ROUTES], float)
    candidates = CandidatePlans(np.array(ROUTES), plans, np.ones(2))
    with OutcomeStore(":memory:", "run") as store:
        for index in np.random.default_rng(0).permutation(len(ROUTES)):
            plan_id = store.add_plan(TASK, ROUTES[index], plans[index].tolist(), candidates.scene)
            store.report(plan_id, ROUTES[index].startswith("a"))
        history = store.get_history(TASK)
    assert compute_critic_posterior(history, candidates).log_bayes_factor > MIN_LOG_BAYES_FACTOR
    assert get_significant_posterior(history, candidates) is None
