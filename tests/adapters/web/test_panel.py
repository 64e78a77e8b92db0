"""`RobotPanel` and the view of its snapshots, without a socket."""

from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.web.commands import OutcomeCommand, SeekCommand, StartCommand, SteerCommand, StopCommand
from lerobot_policy_gpl.web.panel import MAX_PENDING_COMMANDS, Phase, RobotPanel
from lerobot_policy_gpl.web.view import MAX_DISPLAYED_SIDE, ViewEncoder
from support.constants import CAMERA


def start_panel(episode, observation):
    panel = RobotPanel("arm", {"start", "stop", "steer", "outcome"})
    panel.start_episode(episode)
    episode.act(observation)
    panel.publish_state(Phase.RUNNING, observation)
    return panel


@pytest.fixture
def panel(agent, make_observation):
    return start_panel(agent.episode(0), make_observation())


@pytest.mark.parametrize("text", ["qqq", "near 5,5 within 0.01"])
def test_refused_request_does_not_change_the_actions(agent, make_observation, text):
    observation = make_observation()
    episodes = [agent.episode(0), agent.episode(0)]
    for episode in episodes:
        episode.steer("right")
    panel, _ = (start_panel(episode, observation) for episode in episodes)
    panel.apply_request(SteerCommand(text=text))
    assert panel.snapshot.notice
    assert panel.snapshot.request == "right"
    actions, expected_actions = ([episode.act(observation) for _ in range(4)] for episode in episodes)
    np.testing.assert_array_equal(actions, expected_actions)


def test_accepted_request_discards_the_queued_actions(agent, make_observation):
    episode = agent.episode(0)
    panel = start_panel(episode, make_observation())
    (other_mode,) = set(agent.modes) - {episode.mode}
    assert episode.queued_action_count > 0
    panel.apply_request(SteerCommand(mode=other_mode))
    assert (episode.mode, episode.queued_action_count) == (other_mode, 0)


def test_command_never_applies_to_a_later_episode_except_stop(panel, agent):
    episode_id = panel.snapshot.episode_id
    panel.submit_command(OutcomeCommand(outcome=True), episode_id)
    panel.submit_command(StopCommand(), episode_id)
    panel.start_episode(agent.episode(1))
    panel.publish_state(Phase.RUNNING)
    assert panel.poll_command() == StopCommand()
    assert "its episode has ended" in panel.snapshot.notice
    with pytest.raises(gpl.UsageError, match="its episode has ended"):
        panel.submit_command(OutcomeCommand(outcome=True), episode_id)


@pytest.mark.parametrize("command", [StartCommand(), SeekCommand(recording=0, frame=0)])
def test_command_of_another_phase_or_control_loop_is_refused(panel, command):
    with pytest.raises(gpl.UsageError, match="does not accept"):
        panel.submit_command(command, panel.snapshot.episode_id)


def test_full_queue_refuses_every_command_except_stop(panel):
    episode_id = panel.snapshot.episode_id
    for _ in range(MAX_PENDING_COMMANDS):
        panel.submit_command(SteerCommand(), episode_id)
    with pytest.raises(gpl.UsageError, match="pending"):
        panel.submit_command(SteerCommand(), episode_id)
    panel.submit_command(StopCommand(), episode_id)
    assert list(iter(panel.poll_command, None))[-1] == StopCommand()


def test_view_has_only_the_parts_that_changed(panel, agent, make_observation):
    encoder = ViewEncoder(agent)
    assert encoder.encode_changes(panel.snapshot).keys() == {"status", "cameras", "markers"}
    assert encoder.encode_changes(panel.snapshot) == {}
    panel.publish_state(observation=make_observation(1))
    assert encoder.encode_changes(panel.snapshot).keys() == {"status", "cameras"}
    panel.apply_request(SteerCommand(mode="left"))
    assert encoder.encode_changes(panel.snapshot).keys() == {"status", "markers"}


@pytest.mark.parametrize("is_float_channels_first", [False, True])
def test_large_image_is_reduced_and_keeps_its_colors_and_coordinates(panel, agent, is_float_channels_first):
    color = (200, 100, 20)
    image = np.full((960, 960, 3), color, np.uint8)
    if is_float_channels_first:
        image = image.transpose(2, 0, 1) / 255
    panel.publish_state(observation=panel.snapshot.observation | {CAMERA: image})
    (camera,) = ViewEncoder(agent).encode_changes(panel.snapshot)["cameras"]
    decoded_image = Image.open(BytesIO(b64decode(camera["jpeg"])))
    assert (camera["width"], camera["height"]) == (960, 960)
    assert decoded_image.size == (MAX_DISPLAYED_SIDE, MAX_DISPLAYED_SIDE)
    np.testing.assert_allclose(decoded_image.getpixel((5, 5)), color, atol=3)
