"""`gpl fit` with `--init`, with several datasets, and with `--resume` and more steps."""

import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.config import FitConfig
from gpl.fitting.initial_run import InitialRun
from gpl.nn import loop
from gpl.plans.sketch import PATH_DESCRIPTION
from gpl.runs.manifest import CHECK_RESULT_FILE
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.fit_job import FitJob
from lerobot_policy_gpl.run_source import fetch_run
from support.constants import CAMERA, STORED_DIRECTORY
from support.datasets import copy_without_labels, edit_frames
from support.files import copy_directory, edit_json

FIT_CONFIG = {
    "head": {"steps": 2, "frames": 64, "estimator": "ridge"},
    "executor": {"priming_steps": 2, "steps": 2, "batch": 2},
    "held_out": 0.25,
    "held_out_frames": 2,
}
INITIAL_EPISODES = list(range(12))
RENAMES = {"left": "port", "right": "left"}


@pytest.fixture(scope="module")
def initial_run(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("initial") / "run"
    gpl.fit("pi0-nano", dataset, path, config=FIT_CONFIG | {"episodes": INITIAL_EPISODES}, names=RENAMES)
    return path


@pytest.fixture(scope="module")
def rollouts(run, tmp_path_factory):
    """Rollouts of the shared run, of which some have failed."""
    path = tmp_path_factory.mktemp("rollouts") / "rollouts"
    gpl.evaluate(run, "two-cubes", 8, shift="left-unreliable", record=path)
    return path


def prepare_job(initial_run, datasets, **config):
    initial = InitialRun(str(initial_run), *fetch_run(initial_run))
    return FitJob(open_base("pi0-nano"), datasets, config, initial_run=initial)


def get_episode_modes(job):
    labelling = job.labelling
    return [labelling.modes.names[mode] for mode in labelling.mode[labelling.table.starts]]


def read_episode_values(root, column):
    demos = LeRobotDemos(root)
    return demos.get_column(column)[demos.get_column("frame_index") == 0]


def get_hashes(agent, is_held_out):
    record = agent.fitted.planner.estimator.record
    return set(record.hashes[record.is_held_out == is_held_out].tolist())


def test_init_adds_successful_rollouts_and_scores_only_untrained_demos(initial_run, rollouts, run_cli, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("seed: 5\nexecutor: {learning_rate: 1e-9}")
    options = ["--dataset", rollouts, "--config", config_path, "--steps", 1, "--out", tmp_path / "run", "--json"]
    exit_code, output, _ = run_cli("fit", "--init", initial_run, *options)
    assert exit_code == 0
    initial_agent = gpl.load(initial_run)
    agent = gpl.load(tmp_path / "run")
    manifest = agent.fitted.manifest
    success_count = np.sum(read_episode_values(rollouts, "outcome") == "success")
    assert 0 < manifest.dataset.rollout_count <= success_count < 8
    assert manifest.dataset.demo_count == len(INITIAL_EPISODES)
    assert (agent.modes, manifest.initial_run) == (initial_agent.modes, initial_agent.fitted.id)

    assert get_hashes(agent, is_held_out=True) == get_hashes(initial_agent, is_held_out=True)
    result = json.loads(output)
    assert result["plan_error"]["episode_count"] == len(INITIAL_EPISODES)
    assert result["action_error"]["episode_count"] == 3

    _, initial_weights = fetch_run(initial_run)
    _, weights = fetch_run(tmp_path / "run")
    expert_names = [name for name in weights if name.startswith("executor.") and "projector" not in name]
    assert expert_names
    for name in expert_names:
        torch.testing.assert_close(weights[name], initial_weights[name], atol=1e-6, rtol=0)


def test_several_datasets_have_only_the_successful_rollouts_and_their_own_images(tiny_dataset, rollouts, tmp_path):
    copy = copy_directory(tiny_dataset, tmp_path / "copy")
    table = FitJob(open_base("pi0-nano"), [tiny_dataset, rollouts, copy]).labelling.table
    successful_ids = np.flatnonzero(read_episode_values(rollouts, "outcome") == "success")
    assert table.episode_ids.tolist() == [0, 1, 2, 3, *(4 + successful_ids)]

    recording = LeRobotDemos(rollouts)
    last_row = np.flatnonzero(recording.get_column("episode_index") == successful_ids[-1])[-1]
    images = table.demos.read_images([len(table) - 1, 0], [CAMERA])[CAMERA]
    assert torch.equal(images[0], recording.read_images([last_row], [CAMERA])[CAMERA][0])
    assert torch.equal(images[1], LeRobotDemos(tiny_dataset).read_images([0], [CAMERA])[CAMERA][0])


def test_rollouts_with_no_success_are_refused(agent, make_observation, tmp_path):
    with gpl.EpisodeRecorder(tmp_path, agent, fps=10) as recorder:
        episode = agent.episode(0)
        recorder.start_episode(episode).add_frame(make_observation(), episode.act(make_observation()))
    with pytest.raises(gpl.DatasetError, match="no reported success"):
        FitJob(open_base("pi0-nano"), tmp_path)


@pytest.mark.parametrize("has_labels", [True, False])
def test_new_demos_take_the_runs_mode_names(initial_run, dataset, unlabelled_dataset, has_labels):
    new_demos = dataset if has_labels else unlabelled_dataset
    job = prepare_job(initial_run, new_demos, episodes=list(range(24)), plan="sketch")
    assert get_episode_modes(job) == [RENAMES[name] for name in read_episode_values(dataset, "mode")[:24]]


@pytest.mark.parametrize("has_labels", [True, False])
def test_new_behavior_becomes_a_new_mode(dataset, unlabelled_dataset, tmp_path, has_labels):
    demos = dataset if has_labels else unlabelled_dataset
    true_modes = read_episode_values(dataset, "mode")
    left_episodes = np.flatnonzero(true_modes == "left")[:12].tolist()
    config = FIT_CONFIG | {"episodes": left_episodes, "held_out": 0}
    (initial_name,) = gpl.fit("pi0-nano", demos, tmp_path, config=config).modes
    job = prepare_job(tmp_path, demos, episodes=list(range(50)))
    new_name = "right" if has_labels else "mode-2"
    assert get_episode_modes(job) == [initial_name if mode == "left" else new_name for mode in true_modes]


def test_automatically_selected_path_format_is_inherited(initial_run, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(initial_run, run)
    description = f"a 24-D {PATH_DESCRIPTION}, in state space"
    edit_json(run / "run.json", lambda manifest: manifest["plans"].update(about=description))
    initial = InitialRun(str(run), *fetch_run(run))
    assert initial.get_config_layer(FitConfig())["plan"] == "path"


def test_mode_without_episodes_is_refused(initial_run, dataset):
    with pytest.raises(gpl.DatasetError, match="No episode has the mode 'left'"):
        prepare_job(initial_run, dataset, episodes=[0, 2, 4])


def test_moved_dataset_is_recognized(initial_run, dataset, rollouts, tmp_path, caplog):
    run = copy_directory(initial_run, tmp_path / "run")
    edit_json(run / "run.json", lambda manifest: manifest["dataset"]["sources"][0].update(location=str(tmp_path / "x")))
    with pytest.raises(gpl.ConfigError, match="needs a dataset"):
        prepare_job(run, [])
    with pytest.raises(gpl.DatasetError, match="rollouts alone"):
        prepare_job(run, rollouts)
    job = prepare_job(run, copy_without_labels(dataset, tmp_path / "moved"), plan="sketch")
    assert "is missing" in caplog.text
    assert "12 of its 12 episodes, and 38 new ones" in "".join(job.format_summary())


def test_episode_that_the_record_omits_counts_as_trained(initial_run):
    job = prepare_job(initial_run, [])
    table = job.labelling.table
    assert job.initial_run.find_trained_episodes(table).sum() == 9
    job.initial_run.weights["planner.estimator.record.hashes"][:] = 0
    assert job.initial_run.find_trained_episodes(table).all()


def test_run_without_a_record_has_no_untrained_episode(tiny_dataset):
    job = prepare_job(STORED_DIRECTORY / "run-3", tiny_dataset)
    assert job.initial_run.find_trained_episodes(job.labelling.table).all()


def remove_camera(root):
    edit_json(root / "meta/info.json", lambda info: info["features"][CAMERA].update(info={"is_depth_map": True}))


def change_fps(root):
    edit_json(root / "meta/info.json", lambda info: info.update(fps=30))


def reorder_state(root):
    edit_json(root / "meta/info.json", lambda info: info["features"][STATE]["names"].reverse())


def scale_state(root):
    edit_frames(root, STATE, lambda states: states * 1000)


def scale_gripper_action(root):
    edit_frames(root, ACTION, lambda actions: actions * [1, 1, 1, 1, 100])


@pytest.mark.parametrize(
    ("edit_dataset", "expected_text"),
    [
        (remove_camera, "their cameras: ['observation.images.front'] and []"),
        (change_fps, "frame rate: 10 fps and 30 fps"),
        (reorder_state, "dimension names of observation.state"),
        (scale_state, "units, judging by the largest absolute value of observation.state["),
        (scale_gripper_action, "action[4]: 1 and 100"),
    ],
)
def test_dataset_of_another_robot_is_refused(
    edit_dataset, expected_text, initial_run, tiny_dataset, tmp_path, run_cli_expecting_error
):
    other = copy_directory(tiny_dataset, tmp_path / "other")
    edit_dataset(other)
    for options in (["--init", initial_run], ["--base", "pi0-nano", "--dataset", tiny_dataset]):
        assert expected_text in run_cli_expecting_error("fit", *options, "--dataset", other, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"base": "pi05-nano"}, "fitted on pi0-nano .*, not on pi05-nano"),
        ({"config": {"executor": {"lora_rank": 4}}}, "executor.lora_rank: 32"),
        ({"init": "pi0-nano"}, "not a finished run"),
        ({"init": None}, "--base and --dataset"),
    ],
)
def test_incompatible_initial_run_is_refused(options, expected_text, initial_run, tmp_path):
    with pytest.raises(gpl.Refusal, match=expected_text):
        gpl.fit(out=tmp_path / "run", **{"init": initial_run} | options)


def test_initial_run_is_never_replaced_and_its_code_is_never_imported(initial_run, tmp_path):
    run = copy_directory(initial_run, tmp_path / "run")
    with pytest.raises(gpl.ConfigError, match="the same run"):
        gpl.fit(out=run, init=run, overwrite=True)
    edit_json(run / "run.json", lambda manifest: manifest["config"].update(plan="missing_module:function"))
    with pytest.raises(gpl.ConfigError, match="Pass it again with --plan"):
        gpl.fit(out=tmp_path / "new", init=run)


def test_resume_with_more_steps_trains_only_those_and_survives_an_interruption(
    initial_run, dataset, tmp_path, monkeypatch
):
    def resume_fit(run, steps):
        config = FIT_CONFIG | {"episodes": INITIAL_EPISODES}
        return gpl.fit("pi0-nano", dataset, run, config=config, names=RENAMES, steps=steps, resume=True)

    def save_and_interrupt(path, completed_steps, *arguments):
        save_training_state(path, completed_steps, *arguments)
        saved_steps.append(completed_steps)
        if saved_steps == [3, 4]:
            raise KeyboardInterrupt

    saved_steps = []
    save_training_state = loop.save_training_state
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "save_training_state", save_and_interrupt)
    interrupted, uninterrupted = (shutil.copytree(initial_run, tmp_path / name) for name in ("first", "second"))
    initial_manifest, initial_weights = fetch_run(initial_run)
    with pytest.raises(gpl.ConfigError, match="Only --steps may increase"):
        resume_fit(interrupted, steps=1)
    with pytest.raises(KeyboardInterrupt):
        resume_fit(interrupted, steps=5)
    assert gpl.load(interrupted).fitted.id == initial_manifest.id
    run_id = resume_fit(interrupted, steps=5).fitted.id
    assert saved_steps == [3, 4, 5]
    assert run_id == resume_fit(uninterrupted, steps=5).fitted.id != initial_manifest.id

    _, weights = fetch_run(interrupted)
    changed_names = [name for name in weights if not torch.equal(weights[name], initial_weights[name])]
    assert all(name.startswith("executor.") for name in changed_names)
    assert (interrupted / CHECK_RESULT_FILE).exists()
