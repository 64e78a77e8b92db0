"""openpi's clients get actions from `gpl serve`, steer it and report outcomes."""

import logging
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.outcomes.store import OutcomeStore
from gpl.rollout import roll_out
from gpl.task import STATE, TASK
from lerobot_policy_gpl.serving.openpi import OpenPiSession, pack_message, unpack_message
from support.agents import predict_first_chunk
from support.constants import CAMERA, QUICK_FIT_CONFIG, REPOSITORY_ROOT
from support.envs import MAX_EPISODE_STEPS, read_robot_log
from support.openpi_requests import REQUEST_BUILDERS
from support.processes import UV, build_command, build_environment
from support.served_episodes import build_request, iter_episodes, open_client
from support.servers import TOKEN, run_server, run_server_thread
from support.small_models import save_encoder


@contextmanager
def open_real_client(address, venv_directory):
    """Like `open_client`, through the published openpi-client, which this installs into `venv_directory`."""
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv_directory], check=True)
    packages = ["openpi-client==0.1.2", "typing-extensions"]
    subprocess.run([UV, "pip", "install", "--quiet", "--python", venv_directory, *packages], check=True)
    command = [venv_directory / "bin/python", REPOSITORY_ROOT / "tests/support/openpi_relay.py", address, TOKEN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as relay:

        def send_request(message):
            print(pack_message(message).hex(), file=relay.stdin, flush=True)
            return unpack_message(bytes.fromhex(relay.stdout.readline()))

        yield send_request


def check_steering_and_adaptation(send_request, outcomes_path):
    for episode in iter_episodes(send_request, [0, 1], sends_episode_key=False):
        assert {plan["plan_id"] for plan in episode.plans} == {None}
    with OutcomeStore(outcomes_path) as store:
        assert store.query_plans() == []

    for mode in ("left", "right"):
        episodes = list(iter_episodes(send_request, range(2, 6), request=mode))
        assert {plan["mode"] for episode in episodes for plan in episode.plans} == {mode}
        executed_modes = [episode.executed_mode for episode in episodes if episode.success]
        assert executed_modes.count(mode) >= 3

    modes = []
    for episode in iter_episodes(send_request, range(20), "left-unreliable"):
        reply = send_request({"gpl": {"outcome": episode.success}})
        assert reply["gpl"]["recorded"] == episode.plans[-1]["plan_id"]
        modes.append(episode.plans[0]["mode"])
    assert "left" in modes[:4]
    assert modes[10:].count("right") >= 8


def check_openpi_requests(send_request, observation):
    """Check that the LIBERO, ALOHA and DROID requests for one scene get the same actions."""
    image = observation[CAMERA]
    chunks = []
    for index, build_client_request in enumerate(REQUEST_BUILDERS):
        request = build_client_request(image, 255 - image, observation[STATE], observation[TASK])
        assert send_request(request)["actions"].shape == (8, 5)
        chunks.append(send_request(request | {"gpl": {"episode": f"client-{index}", "seed": 0}})["actions"])
    np.testing.assert_array_equal(chunks[1:], chunks[:-1])


def test_openpi_example_requests_get_actions(agent, make_observation):
    observation = make_observation()
    make_session = partial(OpenPiSession, default_prompt=observation[TASK])
    with run_server_thread(agent, make_session) as address, open_client(address) as send_request:
        check_openpi_requests(send_request, observation)


def test_client_steers_and_adapts_and_only_keyed_episodes_are_recorded(agent, tmp_path):
    outcomes_path = tmp_path / "outcomes.db"
    with (
        agent.adapting(outcomes_path),
        run_server_thread(agent, OpenPiSession) as address,
        open_client(address) as send_request,
    ):
        check_steering_and_adaptation(send_request, outcomes_path)


@pytest.mark.long
def test_real_openpi_client_steers_and_adapts(run, tmp_path, make_observation):
    observation = make_observation()
    outcomes_path = tmp_path / "outcomes.db"
    with (
        run_server(run, "--outcomes", outcomes_path, "--default-prompt", observation[TASK]) as server,
        open_real_client(server.address, tmp_path / "venv") as send_request,
    ):
        check_steering_and_adaptation(send_request, outcomes_path)
        check_openpi_requests(send_request, observation)


def test_server_matches_the_python_actions_of_an_encoder_run(tiny_dataset, tmp_path, make_observation):
    base = save_encoder("dinov2", tmp_path / "base")
    agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    observation = make_observation()
    with run_server_thread(gpl.load(tmp_path / "run"), OpenPiSession) as address, open_client(address) as send_request:
        reply = send_request(build_request(observation, episode=0, seed=0, request="left"))
    expected = predict_first_chunk(agent.variant("left"), observation)
    np.testing.assert_allclose(reply["actions"], expected, atol=1e-4)


def test_mode_is_held_within_each_episode_without_a_gpl_key(agent):
    with run_server_thread(agent, OpenPiSession) as address, open_client(address) as send_request:
        episodes = list(iter_episodes(send_request, range(16), sends_episode_key=False))
    modes_by_episode = [{plan["mode"] for plan in episode.plans} for episode in episodes]
    # The policy is not seeded, and an episode that fails can return to its initial state.
    assert sum(len(modes) == 1 for modes in modes_by_episode) >= 14
    assert {episode.plans[0]["mode"] for episode in episodes} == {"left", "right"}


def test_client_without_episode_ids_is_logged_once_while_adapting(agent, make_observation, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger(OpenPiSession.__module__), "warning", warnings.append)
    with (
        agent.adapting(tmp_path / "outcomes.db"),
        run_server_thread(agent, OpenPiSession) as address,
        open_client(address) as send_request,
    ):
        modes = {send_request(build_request(make_observation()))["gpl"]["mode"] for _ in range(8)}
    assert len(modes) == 1
    (warning,) = warnings
    assert "no gpl.episode" in warning


def collect_python_actions(agent, make_env, seeds):
    """Return the actions of `Episode.act`, by seed."""
    actions_by_seed = {seed: [] for seed in seeds}

    def start_episode(env, seed):
        return agent.episode(seed), actions_by_seed[seed]

    def select_actions(observations, states):
        episode, actions = states[0]
        actions.append(episode.act(observations[0]))
        return actions[-1:]

    list(roll_out(make_env, seeds, start_episode, select_actions))
    return actions_by_seed


@pytest.mark.long
def test_python_lerobot_eval_and_the_server_give_the_same_actions(run, agent, make_env, tmp_path):
    seeds = [7, 8]
    expected_actions = collect_python_actions(agent, make_env, seeds)
    with run_server(run) as server, open_client(server.address) as send_request:
        for episode in iter_episodes(send_request, seeds):
            np.testing.assert_array_equal(episode.actions, expected_actions[episode.seed])

    command = build_command(
        "lerobot-eval",
        f"--policy.path={run}",
        "--policy.seed=7",
        "--seed=7",
        "--env.type=gpl",
        "--env.task=support.envs:FastClockEnv",
        "--eval.n_episodes=2",
        "--eval.batch_size=1",
        "--eval.use_async_envs=false",
        f"--output_dir={tmp_path}",
    )
    log_path = tmp_path / "log"
    subprocess.run(command, check=True, env=build_environment(ROBOT_LOG=str(log_path)))
    logged_steps = read_robot_log(log_path)
    for seed in seeds:
        logged_actions = [step.action for step in logged_steps if step.seed == seed]
        np.testing.assert_allclose(logged_actions, expected_actions[seed][:MAX_EPISODE_STEPS], atol=1e-5)
