"""An instruction that names a mode, alone and against a request."""

from copy import copy
from dataclasses import replace

import pytest

import lerobot_policy_gpl as gpl
from gpl.evaluation.closed_loop import evaluate_agent
from gpl.inference.agent import Agent
from gpl.task import TASK
from lerobot_policy_gpl.envs import make_env_factory

LEFT_INSTRUCTION = "pick up the left cube"
TASK_TEXT = "pick up a cube"


@pytest.fixture
def unnamed_agent(agent):
    """The same weights, with mode names that no instruction contains. `left` becomes `mode-1`."""
    planner = copy(agent.fitted.planner)
    planner.space = planner.space.model_copy(update={"modes": ("mode-1", "mode-2")})
    return Agent(agent.backbone, agent.interface, replace(agent.fitted, planner=planner))


@pytest.fixture
def prompts(agent, monkeypatch):
    """The text of the first row of each VLM pass."""
    texts = []
    encode = agent.backbone.encode

    def record_prompt(inputs):
        texts.append(inputs.tasks[0])
        return encode(inputs)

    monkeypatch.setattr(agent.backbone, "encode", record_prompt)
    return texts


def count_lifts(agent, named_mode, expected_mode):
    make_env = make_env_factory("two-cubes")
    evaluation = evaluate_agent(agent, lambda: make_env(naming=named_mode), 10, label=None)
    return sum(episode.success and episode.executed_mode == expected_mode for episode in evaluation.episodes)


@pytest.mark.parametrize("agent_name", ["agent", "unnamed_agent"])
def test_instruction_selects_the_mode_and_a_request_overrules_it(request, agent_name):
    agent = request.getfixturevalue(agent_name)
    assert count_lifts(agent, "left", "left") >= 9
    assert count_lifts(agent.variant(agent.modes[0]), "right", "left") >= 9


def test_paraphrase_leaves_the_mode_open(agent, make_observation):
    modes = set()
    for seed in range(8):
        episode = agent.episode(seed)
        modes.add(episode.preview(make_observation(seed) | {TASK: "pick up the cube"}))
        assert episode.request is None
    assert modes == {"left", "right"}


def test_vlm_reads_the_instruction_unless_the_plan_may_contradict_it(agent, make_observation, prompts):
    observation = make_observation() | {TASK: LEFT_INSTRUCTION}
    episode = agent.episode(0)
    episode.act(observation)
    assert (episode.mode, prompts[-1]) == ("left", LEFT_INSTRUCTION)
    episode.steer("right")
    episode.act(observation)
    assert (episode.mode, prompts[-1]) == ("right", TASK_TEXT)
    episode.steer(None)
    episode.act(observation)
    assert (episode.mode, prompts[-1]) == ("left", LEFT_INSTRUCTION)
    episode.set_plan([0.08, 0], "right")
    episode.act(observation)
    assert (episode.mode, prompts[-1]) == ("right", TASK_TEXT)
    assert len(prompts) == 4


def test_new_instruction_in_mid_episode_changes_the_mode_at_its_first_pass(agent, make_observation):
    episode = agent.episode(0)
    assert episode.preview(make_observation() | {TASK: LEFT_INSTRUCTION}) == "left"
    assert episode.preview(make_observation() | {TASK: "pick up the right cube"}) == "right"


def test_description_lets_an_instruction_name_a_mode(run, make_observation):
    agent = gpl.load(run, descriptions={"right": "the one by the window"})
    observation = make_observation() | {TASK: "pick up the cube by the window"}
    assert set(agent.draw(observation).modes) == {"right"}
