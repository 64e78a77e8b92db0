"""Matching an instruction to a task."""

import numpy as np
import pytest

from gpl.errors import ObservationError
from gpl.inference import task_matching
from gpl.inference.task_matching import TaskMatcher
from gpl.task import TASK

TASK_TEXT = "pick up a cube"
TASKS = (TASK_TEXT, "Open the door.", "press A", "press a")


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("Pick up a cube", TASK_TEXT),
        ("pick  up\N{NO-BREAK SPACE}a CUBE.", TASK_TEXT),
        ("open_the_door", "Open the door."),
        ("press A", "press A"),
        ("Pick up two cubes", "Pick up two cubes"),
    ],
)
def test_instruction_is_resolved(instruction, expected):
    assert TaskMatcher(TASKS).resolve_instruction(instruction) == expected


@pytest.mark.parametrize(
    ("tasks", "instruction", "message"),
    [(TASKS, "", "has 4 tasks"), ((), " ", "stock base"), (TASKS, "Press a", "'press A' or 'press a'")],
)
def test_ambiguous_instruction_is_refused(tasks, instruction, message):
    with pytest.raises(ObservationError, match=message):
        TaskMatcher(tasks).resolve_instruction(instruction)


def test_spellings_of_a_task_give_the_same_action_and_stored_task(agent, make_observation):
    observation = make_observation()
    with agent.adapting(":memory:") as store:
        expected = agent.episode(0, is_recorded=False).act(observation)
        for instruction in ("Pick up a cube.", ""):
            episode = agent.episode(0, is_recorded=False)
            np.testing.assert_array_equal(episode.act(observation | {TASK: instruction}), expected)
        agent.episode(0).act(observation | {TASK: "PICK UP A CUBE"})
        assert [row["task"] for row in store.query_plans()] == [TASK_TEXT]


def test_new_instruction_is_logged_once_and_stored_under_its_match(agent, make_observation, monkeypatch):
    messages = []
    monkeypatch.setattr(task_matching.logger, "warning", messages.append)
    observation = make_observation() | {TASK: "lift a block"}
    with agent.adapting(":memory:") as store:
        for seed in range(2):
            agent.episode(seed).act(observation)
        assert [row["task"] for row in store.query_plans()] == [TASK_TEXT] * 2
    (message,) = messages
    assert "'lift a block'" in message
    assert repr(TASK_TEXT) in message
