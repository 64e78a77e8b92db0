"""What an adapting agent stores, in sequences of calls and across threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Barrier

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import lerobot_policy_gpl as gpl
from gpl.errors import Refusal, StorageError, UsageError
from gpl.evaluation import meta_comparison
from gpl.outcomes.store import OutcomeStore
from gpl.task import STATE

EPISODE_INDICES = st.integers(0, 1)
SCENE_INDICES = st.integers(0, 1)
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def loaded_agent(run):
    return gpl.load(run)


@pytest.fixture
def agent(loaded_agent):
    return loaded_agent.variant(denoising_steps=1, draws=4)


def test_reported_episode_refuses_to_act(agent, make_observation):
    observation = make_observation()
    episode = agent.episode(0)
    with agent.adapting(":memory:"):
        episode.act(observation)
        episode.report(True)
        for method in (episode.act, episode.preview, episode.pop_action):
            with pytest.raises(UsageError, match=r"agent\.episode\(\) for each scene"):
                method(observation)
        episode.report(False, correct=True)


def test_refreshed_preview_is_stored_with_the_executed_plan_and_scene(agent, make_observation):
    with agent.adapting(":memory:") as store:
        episode = agent.episode(0)
        episode.preview(make_observation(0))
        episode.refresh()
        reference_episode = agent.episode(1)
        for acting_episode in (episode, reference_episode):
            acting_episode.act(make_observation(1))
            acting_episode.report(True)
        history = store.get_history(episode.task)
        assert len(store.query_plans()) == 2
    np.testing.assert_array_equal(history.plans[0], episode.plan)
    np.testing.assert_array_equal(history.scenes[0], history.scenes[1])


@pytest.mark.parametrize("filenames", [("a.db", "a.db"), ("a.db", "b.db")])
def test_each_thread_stores_its_outcome_in_its_own_file(agent, make_observation, tmp_path, filenames):
    observation = make_observation()
    barrier = Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_episode(index):
        with agent.adapting(tmp_path / filenames[index]):
            barrier.wait()
            episode = agent.episode(index)
            episode.act(observation)
            if index == 1:
                barrier.wait()  # The other thread has left its context.
            episode.report(index)
        if index == 0:
            barrier.wait()
        return episode.plan_id

    with ThreadPoolExecutor(2) as pool:
        plan_ids = list(pool.map(run_episode, range(2)))
    for index, plan_id in enumerate(plan_ids):
        with OutcomeStore(tmp_path / filenames[index]) as store:
            assert store.get_plan(plan_id)["score"] == index
    assert agent.outcomes is None


def test_variant_drops_the_store_when_it_closes(agent, make_observation):
    with agent.adapting(":memory:") as store:
        variant = agent.variant()
        assert variant.outcomes is store
    assert variant.outcomes is None
    episode = variant.episode(0)
    episode.act(make_observation())
    assert episode.plan_id is None


def test_meta_policy_functions_keep_the_request(agent, monkeypatch, tmp_path):
    requests = []
    monkeypatch.setattr(meta_comparison, "evaluate_agent", lambda agent, *_, **__: requests.append(str(agent.request)))
    gpl.evaluate_meta(agent, "two-cubes", 1, steer="left")
    assert set(requests) == {"left"}

    def raise_request(agent, *_):
        raise LookupError(str(agent.request))

    monkeypatch.setattr("lerobot_policy_gpl.api.meta.AgentSystem", raise_request)
    with pytest.raises(LookupError, match="right"):
        gpl.train_meta(agent, "two-cubes", tmp_path / "meta.safetensors", steer="right")


@dataclass
class ExpectedRow:
    """The model of one stored plan."""

    mode: str
    plan: list[float]
    score: float | None = None
    void: bool = False
    note: str | None = None
    is_executed: bool = False


class AgentMachine(RuleBasedStateMachine):
    """Two concurrent episodes of one agent, and the rows that its store must hold."""

    def __init__(self, agent, observations, path):
        super().__init__()
        self.agent = agent
        self.observations = observations
        self.path = path
        self.contexts = ExitStack()
        self.expected_rows = []
        self.episodes = {}
        self.current_rows = {}
        self.episode_count = 0
        self.restart_process()

    def teardown(self):
        self.contexts.close()

    def replace_episode(self, index):
        self.episode_count += 1
        self.episodes[index] = self.agent.episode(self.episode_count)
        self.current_rows[index] = None

    def model_pass(self, index, is_executed):
        """A void row is final. A preview is overwritten, and an executed plan gets a new row only in a new mode."""
        episode = self.episodes[index]
        row = self.current_rows[index]
        if row is not None and row.void:
            return
        if row is None or (row.is_executed and row.mode != episode.mode):
            row = ExpectedRow(episode.mode, episode.plan.tolist())
            self.expected_rows.append(row)
            self.current_rows[index] = row
        if not row.is_executed:
            row.mode = episode.mode
            row.plan = episode.plan.tolist()
            row.is_executed = is_executed

    @rule()
    def restart_process(self):
        self.contexts.close()
        self.agent = self.agent.variant()
        self.store = self.contexts.enter_context(self.agent.adapting(self.path))
        for index in range(2):
            self.replace_episode(index)

    @rule(index=EPISODE_INDICES, scene=SCENE_INDICES, method_name=st.sampled_from(["act", "preview"]))
    def run_pass(self, index, scene, method_name):
        getattr(self.episodes[index], method_name)(self.observations[scene])
        self.model_pass(index, is_executed=method_name == "act")

    @rule(scene=SCENE_INDICES)
    def act_in_batch(self, scene):
        self.agent.act([self.observations[scene]] * 2, list(self.episodes.values()))
        for index in range(2):
            self.model_pass(index, is_executed=True)

    @rule(index=EPISODE_INDICES, mode=st.sampled_from(["left", "right", None]))
    def steer_and_refresh(self, index, mode):
        self.episodes[index].steer(mode)
        self.episodes[index].refresh()

    @rule(index=EPISODE_INDICES, outcome=st.sampled_from([True, False, -2.5]))
    def report_outcome(self, index, outcome):
        episode = self.episodes[index]
        row = self.current_rows[index]
        if row is None:
            with pytest.raises(UsageError):
                episode.report(outcome)
            return
        episode.report(outcome)
        row.score = float(outcome)
        with pytest.raises(StorageError):
            episode.report(7)
        with pytest.raises(UsageError):
            episode.act(self.observations[0])
        self.replace_episode(index)

    @rule(index=EPISODE_INDICES)
    def void_episode(self, index):
        row = self.current_rows[index]
        if row is None:
            with pytest.raises(UsageError):
                self.episodes[index].void()
            return
        self.episodes[index].void()
        row.void = True

    @rule(index=EPISODE_INDICES)
    def raise_in_episode(self, index):
        with pytest.raises(RuntimeError), self.episodes[index]:
            raise RuntimeError
        if self.current_rows[index] is not None:
            self.current_rows[index].note = "Interrupted by RuntimeError"
        self.replace_episode(index)

    @rule(fault=st.sampled_from(["state", "request", "duplicate"]))
    def act_with_invalid_batch_member(self, fault):
        episodes = list(self.episodes.values())
        observation = self.observations[0]
        invalid_episode = episodes[0] if fault == "duplicate" else self.agent.episode(0)
        if fault == "request":
            invalid_episode.steer("near 5,5 within 0.01")
        invalid_observation = observation | {STATE: np.full(5, np.nan)} if fault == "state" else observation
        expected = [(episode.steps, episode.backbone_calls, episode.plan_id) for episode in episodes]
        with pytest.raises(Refusal):
            self.agent.act([observation, observation, invalid_observation], [*episodes, invalid_episode])
        assert [(episode.steps, episode.backbone_calls, episode.plan_id) for episode in episodes] == expected

    @invariant()
    def check_store_matches_model(self):
        rows = self.store.query_plans()
        actual = [(row["mode"], row["score"], row["void"], row["note"]) for row in rows]
        assert actual == [(row.mode, row.score, row.void, row.note) for row in self.expected_rows]
        counted_rows = [row for row in self.expected_rows if row.score is not None and not row.void]
        history = self.store.get_history("pick up a cube")
        assert history.scores.tolist() == [row.score for row in counted_rows]
        assert [plan.tolist() for plan in history.plans] == [row.plan for row in counted_rows]


def test_random_call_sequences_store_what_the_model_expects(agent, make_observation, tmp_path_factory):
    observations = [make_observation(seed) for seed in range(2)]

    def make_machine():
        return AgentMachine(agent, observations, tmp_path_factory.mktemp("machine") / "outcomes.db")

    options = settings(derandomize=True, deadline=None, max_examples=10, stateful_step_count=25, phases=["generate"])
    run_state_machine_as_test(make_machine, settings=options)
