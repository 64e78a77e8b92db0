"""`gpl serve --record` writes only the steps that a client has shown it."""

import numpy as np
import pytest
from lerobot.datasets import LeRobotDataset

from gpl.rollout import roll_out
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.dataset.recorder import EpisodeRecorder
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.serving.openpi import OpenPiSession
from support.console import open_console_client, run_fleet
from support.constants import CAMERA
from support.served_episodes import build_request, open_client
from support.servers import run_server_thread


def run_recorded_episode(send_request, make_env, seed):
    """Execute half of each action, and return the plan's id and the state and action of each step."""
    queue = []
    steps = []

    def select_actions(observations, _):
        (observation,) = observations
        if not queue:
            reply = send_request(build_request(observation, episode=seed, request="left"))
            queue.extend(reply["actions"][:4])
        action = queue.pop(0) * np.float32([0.5, 0.5, 0.5, 0.5, 1])
        reply = send_request(build_request(observation, episode=seed, action=action))
        steps.append((reply["gpl"]["recorded"], observation[STATE], action))
        return [action]

    list(roll_out(make_env, [seed], lambda *_: None, select_actions))
    plan_ids, states, actions = zip(*steps, strict=True)
    return plan_ids[-1], states, actions


def test_dataset_has_the_executed_steps_with_late_and_corrected_outcomes(agent, make_env, make_observation, tmp_path):
    root = tmp_path / "rollouts"
    with (
        EpisodeRecorder(root, agent, fps=10) as recorder,
        run_fleet(agent, tmp_path / "outcomes.db", recorder=DeploymentRecorder(recorder)) as (address, url, _),
        open_client(address) as send_request,
        open_console_client(url) as console,
    ):
        corrected_plan_id, states, actions = run_recorded_episode(send_request, make_env, 0)
        send_request({"gpl": {"outcome": True}})
        late_plan_id, *_ = run_recorded_episode(send_request, make_env, 1)
        send_request(build_request(make_observation(), episode="without steps"))
        send_request({"gpl": {"outcome": True, "plan_id": late_plan_id}})
        console.send_request(type="correction", plan_id=corrected_plan_id, outcome=False)

    demos = LeRobotDemos(root)
    is_first_episode = demos.get_column("episode_index") == 0
    np.testing.assert_array_equal(demos.get_column(STATE)[is_first_episode], states)
    np.testing.assert_array_equal(demos.get_column(ACTION)[is_first_episode], actions)
    assert set(zip(is_first_episode, demos.get_column("outcome"), strict=True)) == {
        (True, "failure"),
        (False, "success"),
    }
    dataset = LeRobotDataset("local/rollouts", root)
    assert dataset.num_episodes == 2
    assert dataset[0]["mode"] == "left"
    expected_image = make_observation(0)[CAMERA] / 255
    assert np.abs(dataset[0][CAMERA].permute(1, 2, 0).numpy() - expected_image).mean() < 0.03


def test_invalid_step_gets_an_error(agent, make_observation, tmp_path):
    observation = make_observation()
    step_request = build_request(observation, episode=0, action=[0.0] * 5)
    with run_server_thread(agent, OpenPiSession) as address, open_client(address) as send_request:
        assert "--record" in send_request(step_request)
    with (
        EpisodeRecorder(tmp_path / "rollouts", agent, fps=10) as recorder,
        run_server_thread(agent, OpenPiSession, recorder=DeploymentRecorder(recorder)) as address,
        open_client(address) as send_request,
    ):
        assert "no chunk" in send_request(step_request)
        send_request(build_request(observation, episode=0))
        assert "no chunk" in send_request(build_request(observation, episode=1, action=[0.0] * 5))
        assert "5 finite values" in send_request(build_request(observation, episode=0, action=[0.0]))
        assert "gpl.action" in send_request(build_request(observation, episode=0, action=np.full(5, np.nan)))
    assert recorder.episode_count == 0


@pytest.mark.parametrize(("option", "expected_error"), [("--record", "did not write"), ("--fps", "Add --record")])
def test_invalid_option_is_refused(run, run_cli_expecting_error, option, expected_error):
    value = run if option == "--record" else 30
    assert expected_error in run_cli_expecting_error("serve", run, option, value)
