"""The agent under a meta-policy."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.meta_system import SUCCESS_REWARD, AgentSystem
from gpl.meta.mdp import MetaEnv
from gpl.replanning.options import KEEP, REDRAW, REPLAN_OPTIONS, SWITCH, ReplanOption, load_latencies
from gpl.rollout import roll_out
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import CAMERA

TASK_ARGUMENTS = ("--task", "two-cubes")
CLI_WITHOUT_STABLE_BASELINES = """
import sys

sys.modules["stable_baselines3"] = None
from gpl_cli.main import main

sys.exit(main())
"""


def set_constant_option(agent, kind, horizon):
    option_index = REPLAN_OPTIONS.index(ReplanOption(kind, horizon))
    agent.engine.meta_policy = lambda *_: option_index


def run_meta_env_episode(agent, make_env, seed):
    """Return the rewards of one episode of the training env, and its success."""
    rewards = []
    with AgentSystem(agent, [make_env]) as system:
        env = MetaEnv(system)
        env.reset(seed=seed)
        is_terminated = False
        while not is_terminated:
            option_index = agent.engine.meta_policy(env.history)
            _, reward, is_terminated, _, info = env.step(option_index)
            rewards.append(reward)
    return rewards, info["is_success"]


@pytest.mark.parametrize("task", ["two-cubes", "grasp-angle", "pick-or-push", "sweep"])
def test_disturbed_shift_is_balanced_and_solvable_by_the_expert(task):
    def select_expert_actions(observations, envs):
        return [env.expert(env.modes[0]) for env in envs]

    make_env = make_env_factory(task, "disturbed")
    disturbance_counts = Counter()
    success_count = 0
    for rollout in roll_out(make_env, range(16), lambda env, _: env.unwrapped, select_expert_actions):
        disturbance_counts[rollout.state.disturbance] += 1
        success_count += rollout.success
    assert disturbance_counts == {"calm": 4, "hidden": 4, "moved": 4, "removed": 4}
    assert success_count >= 14

    with make_env() as disturbed_env, make_env_factory(task)() as plain_env:
        assert disturbed_env.spec.max_episode_steps >= 40
        disturbed_observation, _ = disturbed_env.reset(seed=3)
        plain_observation, _ = plain_env.reset(seed=3)
    np.testing.assert_array_equal(disturbed_observation[CAMERA], plain_observation[CAMERA])


def test_fit_signal_drops_when_the_target_moves_and_progress_increases(agent):
    def collect_signal(results, decision_index, name):
        return np.array([result.decisions[decision_index].signals[name] for result in results])

    agent.steer("left")
    set_constant_option(agent, KEEP, "a quarter")
    static_results = evaluate_agent(agent, make_env_factory("two-cubes"), 12).episodes
    moved_results = evaluate_agent(agent, make_env_factory("two-cubes", "moved"), 12).episodes
    assert np.median(collect_signal(static_results, 1, "fit")) > 0
    assert np.median(collect_signal(moved_results, 1, "fit")) < 0
    initial_progress = collect_signal(static_results, 0, "progress")
    final_progress = collect_signal(static_results, -1, "progress")
    assert np.mean(final_progress - initial_progress) > 0.5


def test_bundled_meta_policy_succeeds_as_often_with_fewer_passes(agent):
    meta = gpl.evaluate(agent.variant(replan="meta"), "two-cubes", 48, shift="disturbed")
    fixed = gpl.evaluate(agent.variant(replan="once"), "two-cubes", 48, shift="disturbed")
    assert meta.success.hits >= fixed.success.hits - 2
    assert meta.backbone_calls < 0.8 * fixed.backbone_calls


def test_switch_changes_the_mode_except_against_a_request(agent, make_observation):
    def run_switching_episode(variant):
        """Return each decision's kind, and whether its mode is the initial one."""
        set_constant_option(variant, SWITCH, "half")
        episode = variant.episode(0)
        for _ in range(9):
            episode.act(make_observation())
        initial_mode = episode.decisions[0].mode
        return [(decision.kind, decision.mode == initial_mode) for decision in episode.decisions]

    assert run_switching_episode(agent.variant()) == [(KEEP, True), (SWITCH, False), (SWITCH, True)]
    expected_without_switch = [(KEEP, True), (REDRAW, True), (REDRAW, True)]
    assert run_switching_episode(agent.variant("left")) == expected_without_switch


def test_switch_while_adapting_gives_each_abandoned_mode_one_failure(agent, make_observation):
    set_constant_option(agent, SWITCH, "half")
    with agent.adapting(":memory:") as store:
        episode = agent.episode(0)
        for _ in range(13):
            episode.act(make_observation())
        episode.report(True)
        rows = store.query_plans()
    assert [row["mode"] for row in rows] == [decision.mode for decision in episode.decisions]
    assert [row["score"] for row in rows] == [0, 0, None, 1]


def test_voiding_an_episode_voids_the_failure_of_its_abandoned_mode(agent, make_observation):
    set_constant_option(agent, SWITCH, "half")
    with agent.adapting(":memory:") as store:
        episode = agent.episode(0)
        for _ in range(5):
            episode.act(make_observation())
        episode.void()
        assert [bool(row["void"]) for row in store.query_plans()] == [True, True]
        assert store.list_tasks() == []


def test_training_env_reproduces_evaluation_and_charges_the_measured_latency(agent):
    agent = agent.variant(replan="meta")
    make_env = make_env_factory("two-cubes", "disturbed")
    latencies = load_latencies()
    max_relative_cost = sum(latencies.values()) / (latencies["prefix"] + latencies["denoising"])
    for expected in evaluate_agent(agent, make_env, 4, 2, batch_size=4).episodes:
        rewards, is_success = run_meta_env_episode(agent, make_env, expected.seed)
        pass_count = len(rewards)
        assert pass_count == expected.backbone_calls
        assert is_success == expected.success
        total_cost = (expected.success - sum(rewards)) * SUCCESS_REWARD
        assert pass_count < total_cost <= pass_count * max_relative_cost + 1e-6


@pytest.mark.parametrize(("chunk_length", "expected"), [(1, [1, 1, 1]), (8, [2, 4, 8]), (50, [12, 25, 50])])
def test_horizons_scale_with_the_chunk_length(chunk_length, expected):
    keep_options = [option for option in REPLAN_OPTIONS if option.kind == KEEP]
    assert [option.get_action_count(chunk_length) for option in keep_options] == expected


@pytest.mark.long
def test_meta_policy_runs_without_stable_baselines(run):
    arguments = ["eval", run, *TASK_ARGUMENTS, "--episodes=1", "--replan=Meta", "--json"]
    output = subprocess.check_output([sys.executable, "-c", CLI_WITHOUT_STABLE_BASELINES, *arguments])
    (episode,) = json.loads(output)["episodes"]
    assert len(episode["decisions"]) == episode["backbone_calls"]


@pytest.mark.long
def test_trained_meta_policy_is_evaluated_with_a_report(run, run_cli, run_cli_expecting_error, tmp_path):
    policy_path = tmp_path / "policy.safetensors"
    report_path = tmp_path / "meta.html"
    train_arguments = ("meta", "train", run, *TASK_ARGUMENTS, "--shift", "disturbed", "--out", policy_path)
    exit_code, _, _ = run_cli(*train_arguments, "--decisions", 1)
    assert exit_code == 0
    assert "--overwrite" in run_cli_expecting_error(*train_arguments)

    eval_options = ("--meta", policy_path, "--episodes", 2, "--report", report_path, "--json")
    _, stdout, _ = run_cli("meta", "eval", run, *TASK_ARGUMENTS, *eval_options)
    fixed_schedules = json.loads(stdout)["fixed"]
    assert len(fixed_schedules) == 14
    for schedule in fixed_schedules:
        assert [episode["seed"] for episode in schedule["episodes"]] == [0, 1]
    report = report_path.read_text()
    assert report.count("<img") == 3
    assert "Timelines" in report


def test_invalid_meta_policy_arguments_are_rejected(run, run_cli_expecting_error, tmp_path):
    def get_eval_error(source, *options):
        return run_cli_expecting_error("eval", source, *TASK_ARGUMENTS, *options)

    assert "gpl fit" in get_eval_error("pi0-nano", "--replan", "meta")
    assert "execute" in get_eval_error(run, "--replan", "meta", "--execute", 2)
    assert "absent" in get_eval_error(run, "--replan", "meta:absent")
    train_options = ("--out", tmp_path / "policy.safetensors", "--without", "x")
    assert "disagreement" in run_cli_expecting_error("meta", "train", run, *TASK_ARGUMENTS, *train_options)
