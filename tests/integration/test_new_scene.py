"""A fit on a scene that the base was not pretrained on, and its offline check."""

import io
import json
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.projection import locate_plans
from gpl.replanning.options import KEEP, REPLAN_OPTIONS, ReplanOption
from gpl.rollout import add_task_text
from gpl.runs.manifest import CHECK_REPORT_FILE, CHECK_RESULT_FILE
from lerobot_policy_gpl.envs import make_env_factory
from support.agents import predict_first_chunk
from support.constants import CAMERA, QUICK_FIT_CONFIG, VARIANT_TASK
from support.datasets import copy_without_labels, edit_frames
from support.files import copy_directory

IMAGE_SIZE = 64
SHORT_FIT_CONFIG = {
    "head": {"steps": 300},
    "executor": {"steps": 250},
    "names": {"mode-1": "left", "mode-2": "right"},
}


@pytest.fixture(scope="module")
def unlabeled_variant(variant_dataset, tmp_path_factory):
    return copy_without_labels(variant_dataset, tmp_path_factory.mktemp("demos") / "unlabeled")


@pytest.fixture(scope="module")
def fit_result(unlabeled_variant, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit") / "run"
    with redirect_stderr(io.StringIO()) as stderr:
        agent = gpl.fit("pi0-nano", unlabeled_variant, directory, config=SHORT_FIT_CONFIG)
    return SimpleNamespace(agent=agent, directory=directory, stderr=stderr.getvalue())


@pytest.fixture
def variant_env():
    with make_env_factory(VARIANT_TASK)() as env:
        yield env


def reset_env(env, seed):
    observation, _ = env.reset(seed=seed)
    return add_task_text(env, observation)


def read_check_result(run_directory):
    return json.loads((run_directory / CHECK_RESULT_FILE).read_text())


def locate_in_camera(agent, normalized_plans, modes, image_height=IMAGE_SIZE):
    images = {CAMERA: torch.empty(3, image_height, IMAGE_SIZE)}
    return locate_plans(agent, normalized_plans, torch.tensor(modes), images)


@pytest.mark.long
def test_fit_logs_the_new_scene_recipe_and_writes_the_check(fit_result):
    assert "Scene: new to the base" in fit_result.stderr
    assert "Image-blind plan error" in fit_result.stderr
    assert read_check_result(fit_result.directory)["problems"] == []
    assert "data:image/jpeg" in (fit_result.directory / CHECK_REPORT_FILE).read_text()


def test_bundled_scene_uses_the_known_scene_recipe(agent):
    assert agent.fitted.manifest.estimator.keypoint_cameras
    assert agent.fitted.executor.new_scene is None


@pytest.mark.parametrize("mode", ["left", "right"])
@pytest.mark.long
def test_request_is_followed_in_closed_loop(fit_result, mode):
    result = gpl.evaluate(fit_result.directory, VARIANT_TASK, 12, steer=mode)
    assert result.followed_and_succeeded.value >= 0.75


@pytest.mark.long
def test_clicked_cube_is_lifted_beside_an_identical_one_of_the_same_mode(fit_result):
    def click_cube(env, episode):
        if episode.steps == 0:
            task = env.unwrapped
            (pixel,) = task.project_plans(task.plan("front-left")[None])
            episode.steer(gpl.Pixel(*pixel))

    make_env = make_env_factory(VARIANT_TASK.replace("two-cubes", "gpl_tasks:gpl-variant/four-cubes"))
    results = evaluate_agent(fit_result.agent, make_env, 12, label=None, operator=click_cube).episodes
    assert sum(result.success and result.executed_mode == "front-left" for result in results) >= 9


@pytest.mark.long
def test_sampled_plans_and_their_pixels_match_the_cube_positions(fit_result, variant_env):
    agent = fit_result.agent
    task = variant_env.unwrapped
    plan_errors = []
    pixel_errors = []
    for seed in range(10):
        draws = agent.draw(reset_env(variant_env, seed), seed=seed)
        cube_positions = np.array([task.plan(mode) for mode in draws.modes])
        plan_errors.extend(np.linalg.norm(draws.plans[:, :2] - cube_positions, axis=1))

        normalized_plans = agent.fitted.planner.space.normalize_plans(torch.from_numpy(draws.plans))
        mode_indices = [agent.modes.index(mode) for mode in draws.modes]
        pixels = locate_in_camera(agent, normalized_plans, mode_indices)
        pixel_positions = np.array([(pixel.x, pixel.y) for pixel in pixels])
        expected_plans = np.array([task.plan(pixel.mode) for pixel in pixels])
        expected_positions = task.project_plans(expected_plans)
        pixel_errors.extend(np.linalg.norm(pixel_positions - expected_positions, axis=1))
    assert np.quantile(plan_errors, 0.9) < 0.02
    assert np.median(pixel_errors) < 2.5


@pytest.mark.long
def test_pixels_account_for_the_padding_of_a_wide_image(fit_result):
    agent = fit_result.agent
    plans = torch.zeros(1, agent.fitted.planner.space.size)
    top_padding = 16
    (square_pixel,) = locate_in_camera(agent, plans, [0])
    (wide_pixel,) = locate_in_camera(agent, plans, [0], image_height=IMAGE_SIZE - 2 * top_padding)
    assert wide_pixel.x == pytest.approx(square_pixel.x)
    assert wide_pixel.y == pytest.approx(square_pixel.y - top_padding)


@pytest.mark.long
def test_loaded_run_predicts_the_same_actions_as_the_fitted_agent(fit_result, variant_env):
    observation = reset_env(variant_env, 0)
    expected_chunk = predict_first_chunk(fit_result.agent, observation)
    chunk = predict_first_chunk(gpl.load(fit_result.directory), observation)
    np.testing.assert_allclose(chunk, expected_chunk, atol=1e-5)


@pytest.mark.long
def test_check_on_the_training_dataset_reproduces_the_stored_check(fit_result, unlabeled_variant, run_cli):
    status, output, _ = run_cli("eval", fit_result.directory, "--dataset", unlabeled_variant, "--json")
    assert status == 0
    result = json.loads(output)
    assert result["problems"] == []
    assert result["action_error"]["episode_count"] == 3
    plan_error = result["plan_error"]
    stored_plan_error = read_check_result(fit_result.directory)["plan_error"]
    assert plan_error["median"] == pytest.approx(stored_plan_error["median"], rel=0.01)
    assert plan_error["median"] < 0.01
    assert plan_error["blind_median"] > 0.03


@pytest.mark.long
def test_check_scores_all_new_demos_of_the_same_scene(fit_result, tmp_path):
    dataset = gpl.record(VARIANT_TASK, 6, tmp_path / "demos", seed=50)
    check = gpl.evaluate_offline(fit_result.agent, dataset)
    assert check.problems == []
    assert check.action_error.episode_count == 6


@pytest.mark.long
def test_check_reports_plan_errors_on_another_scene(fit_result, tmp_path):
    dataset = gpl.record("two-cubes@variant1", 6, tmp_path / "demos", seed=50)
    check = gpl.evaluate_offline(fit_result.agent, dataset)
    assert "The plans miss" in check.problems[0]


def test_check_reports_plan_errors_of_the_ridge_estimator_on_its_training_demos(variant_dataset, tmp_path):
    config = QUICK_FIT_CONFIG | {"head": {"steps": 100, "estimator": "ridge"}}
    gpl.fit("pi0-nano", variant_dataset, tmp_path, config=config)
    problems = read_check_result(tmp_path)["problems"]
    assert any("The plans miss" in problem for problem in problems)


def test_too_few_demos_are_reported_in_the_json_and_the_log(tiny_dataset, tmp_path, run_cli):
    config_path = tmp_path / "quick.json"
    config_path.write_text(json.dumps(QUICK_FIT_CONFIG))
    options = ["--dataset", tiny_dataset, "--out", tmp_path / "run", "--config", config_path]
    _, output, stderr = run_cli("fit", "--base", "pi0-nano", *options, "--json")
    assert "4 demos, too few to locate anything" in json.loads(output)["problems"][0]
    assert "Problem: The run has 4 demos" in stderr


def test_check_rejects_demos_with_another_camera(run, tmp_path, run_cli_expecting_error):
    dataset = gpl.record("gpl_tasks:gpl-variant/other-robot", 2, tmp_path / "demos")
    assert "observation.images.overhead" in run_cli_expecting_error("eval", run, "--dataset", dataset)


def test_check_rejects_demos_in_other_units(run, tiny_dataset, tmp_path, run_cli_expecting_error):
    dataset = copy_directory(tiny_dataset, tmp_path / "millimeters")
    edit_frames(dataset, "observation.state", lambda states: 1000 * states)
    assert "units" in run_cli_expecting_error("eval", run, "--dataset", dataset)


def test_check_rejects_a_stock_base(tiny_dataset, run_cli_expecting_error):
    assert "gpl fit" in run_cli_expecting_error("eval", "pi0-nano", "--dataset", tiny_dataset)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--shift", "hidden"], "--shift applies to --task"),
        (["--task", "two-cubes"], "not allowed with"),
    ],
)
def test_check_rejects_closed_loop_options(run, tiny_dataset, run_cli_expecting_error, options, expected_message):
    assert expected_message in run_cli_expecting_error("eval", run, "--dataset", tiny_dataset, *options)


@pytest.mark.long
def test_closed_loop_report_shows_the_sampled_plans(fit_result, tmp_path):
    report_path = tmp_path / "report.html"
    gpl.evaluate(fit_result.agent, VARIANT_TASK, 1, report=report_path)
    assert "Each dot is where one drawn plan expects an object" in report_path.read_text()


@pytest.mark.long
def test_plan_carries_the_episode_past_a_hidden_target_that_no_demo_has(fit_result):
    evaluation = gpl.evaluate(fit_result.agent, VARIANT_TASK, 20, shift="hidden")
    assert evaluation.success.hits >= 16


@pytest.mark.long
def test_keypoint_signals_distinguish_a_hidden_target_from_a_moved_one(fit_result):
    agent = fit_result.agent.variant()
    agent.engine.meta_policy = lambda history, rng: REPLAN_OPTIONS.index(ReplanOption(KEEP, "a quarter"))
    medians = {}
    for shift in (None, "hidden", "moved"):
        episodes = gpl.evaluate(agent, VARIANT_TASK, 8, shift=shift).episodes
        signals = [episode.decisions[1].signals for episode in episodes]
        medians[shift] = {name: np.median([values[name] for values in signals]) for name in ("confidence", "drift")}
    assert (
        medians["hidden"]["confidence"] < 0.3 < 0.7 < min(medians[None]["confidence"], medians["moved"]["confidence"])
    )
    assert medians["moved"]["drift"] > 3 * max(medians[None]["drift"], medians["hidden"]["drift"])
