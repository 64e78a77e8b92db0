"""`gpl compare`."""

import json

import pytest

import lerobot_policy_gpl as gpl
from gpl.evaluation.comparison import ComparedMetric, Comparison
from support.files import copy_directory

UNTRAINED_CONFIG = {
    "episodes": list(range(24)),
    "held_out": 0,
    "head": {"steps": 2, "frames": 32, "estimator": "ridge"},
    "executor": {"steps": 1, "batch": 2, "priming_steps": 0},
}


@pytest.fixture(scope="module")
def untrained_run(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("untrained") / "run"
    gpl.fit("pi0-nano", dataset, path, config=UNTRAINED_CONFIG)
    return path


def test_closed_loop_comparison_pairs_the_scenes(run, run_cli, tmp_path):
    copy = copy_directory(run, tmp_path / "<b>copy")
    options = ["--task", "two-cubes", "--shift", "left-unreliable", "--episodes", 6, "--seed", 3]
    _, output, _ = run_cli("compare", run, copy, "pi0-nano", *options, "--json", "--report", tmp_path / "report.html")
    baseline, same, stock = (entry["success"] for entry in json.loads(output)["runs"])
    expected = gpl.evaluate(run, "two-cubes", 6, seed=3, shift="left-unreliable").success
    assert baseline == {"value": expected.value, "interval": list(expected.interval), "difference": None}
    assert (same["difference"]["value"], same["difference"]["verdict"]) == (0, "inconclusive")
    assert stock["difference"]["value"] == pytest.approx(stock["value"] - baseline["value"])
    report = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;copy" in report and "<b>copy" not in report


def test_offline_comparison_uses_only_episodes_that_trained_neither_run(run, untrained_run, agent, dataset, tmp_path):
    comparison = gpl.compare_offline([run, untrained_run], dataset, report=tmp_path / "report.html")
    held_out_episodes = agent.fitted.planner.estimator.record.is_held_out.nonzero().flatten().tolist()
    assert set(comparison.scenes) <= set(held_out_episodes) - set(UNTRAINED_CONFIG["episodes"]) < set(held_out_episodes)
    action_error, plan_error = comparison.metrics
    assert action_error.differences[0].value > 0
    assert plan_error.differences[0].value > 0
    assert "Plan error" in (tmp_path / "report.html").read_text()


def test_invalid_comparisons_are_refused(run, untrained_run, tiny_dataset, run_cli_expecting_error):
    assert "two or more" in run_cli_expecting_error("compare", run, "--task", "two-cubes")
    assert "named once" in run_cli_expecting_error("compare", run, run, "--task", "two-cubes")
    assert "at missing" in run_cli_expecting_error("compare", run, "missing", "--task", "two-cubes")
    offline_command = ["compare", run, untrained_run, "--dataset", tiny_dataset]
    assert "applies to --task" in run_cli_expecting_error(*offline_command, "--episodes", 3)
    assert "other demos" in run_cli_expecting_error(*offline_command)


@pytest.mark.parametrize(("scene_count", "expected"), [(30, ["better", "worse"]), (3, ["inconclusive"] * 2)])
def test_verdict_depends_on_the_metrics_direction_and_the_scene_count(scene_count, expected):
    scenes = list(range(scene_count))
    values = [[False] * scene_count, [True] * scene_count]
    metrics = [
        ComparedMetric.from_trials("a", "A", values, scenes),
        ComparedMetric.from_costs("b", "B", [[0] * scene_count, [1] * scene_count], scenes),
    ]
    comparison = Comparison(["first", "second"], scenes, metrics)
    assert [comparison.judge_difference(metric, 1) for metric in metrics] == expected
