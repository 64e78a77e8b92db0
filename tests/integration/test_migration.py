"""`gpl outcomes migrate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import OutcomeSummary
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import QUICK_FIT_CONFIG, STORED_DIRECTORY
from support.previews import is_near_shifted_cube, preview_episodes

TASK = "pick up a cube"
OTHER_RUN = STORED_DIRECTORY / "run-4"  # It has the modes of `run`, and another plan format.
DEPLOYMENTS = {
    "one mode fails": (None, lambda task, episode: episode.mode == "right"),
    "the scene decides": ("too-large", lambda task, episode: episode.mode != task.large),
    "the plan needs an offset": (None, is_near_shifted_cube),
}


@pytest.fixture(scope="module")
def refitted_run(dataset, build_once):
    """A fit on other episodes than `run`'s, so its weights and its scene features differ. It executes no action."""
    config = QUICK_FIT_CONFIG | {
        "seed": 1,
        "episodes": list(range(6, 50)),
        "head": {"steps": 400, "estimator": "ridge"},
    }
    return build_once("refitted_run", lambda path: gpl.fit("pi0-nano", dataset, path, config=config))


@pytest.fixture
def old_path(tmp_path):
    return tmp_path / "old.db"


@pytest.fixture
def new_path(tmp_path):
    return tmp_path / "new.db"


@pytest.mark.long
@pytest.mark.parametrize(("shift", "judge"), DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_first_ten_episodes_choose_as_the_old_run_would(agent, refitted_run, old_path, new_path, shift, judge):
    refitted_agent = gpl.load(refitted_run)
    with make_env_factory("two-cubes", shift)() as env:
        with agent.adapting(old_path):
            preview_episodes(agent, env, range(100, 170), judge)
        assert gpl.migrate_outcomes(old_path, new_path, refitted_run).has_scenes
        with agent.adapting(old_path):
            expected_episodes, expected_outcomes = preview_episodes(agent, env, range(10), judge)
        with refitted_agent.adapting(new_path):
            episodes, _ = preview_episodes(refitted_agent, env, range(10), judge)

    assert sum(expected_outcomes) >= 9
    pairs = list(zip(episodes, expected_episodes, strict=True))
    mismatch_count = sum(episode.mode != expected_episode.mode for episode, expected_episode in pairs)
    are_modes_equally_good = judge is is_near_shifted_cube  # The two runs' plans can then break a tie differently.
    assert mismatch_count <= (1 if are_modes_equally_good else 0)
    for episode, expected_episode in pairs:
        np.testing.assert_allclose(
            episode.state.plan.offset.vector, expected_episode.state.plan.offset.vector, atol=0.012
        )


def test_format_2_is_copied_whole_and_is_unchanged(old_path, new_path, run_cli):
    shutil.copy(STORED_DIRECTORY / "outcomes-2.db", old_path)
    exit_code, stdout, _ = run_cli("outcomes", "migrate", old_path, new_path, "--run", OTHER_RUN, "--json")
    assert exit_code == 0
    assert old_path.read_bytes() == (STORED_DIRECTORY / "outcomes-2.db").read_bytes()
    assert set(old_path.parent.iterdir()) == {old_path, new_path}

    with OutcomeStore(old_path) as old_store, gpl.load(OTHER_RUN).adapting(new_path) as new_store:
        rows = old_store.query_plans()
        assert json.loads(stdout) == {"plan_count": len(rows), "omitted": [], "has_scenes": False}
        assert new_store.query_plans() == rows
        assert OutcomeSummary.from_store(new_store) == OutcomeSummary.from_store(old_store)


def test_unknown_tasks_and_modes_are_omitted_and_pending_plans_can_be_reported(old_path, new_path):
    with OutcomeStore(old_path, "old") as store:
        for task, mode in [(TASK, "left"), (TASK, "push"), ("another task", "left"), (TASK, "left")]:
            store.report(store.add_plan(task, mode, [0, 0]), True)
        store.update_plan(4, executed="push")
        pending_id = store.add_plan(TASK, "right", [0, 0])
    migration = gpl.migrate_outcomes(old_path, new_path, OTHER_RUN)

    omitted = [(plans.task, plans.mode, plans.count) for plans in migration.omitted]
    assert omitted == [(TASK, "push", 2), ("another task", "left", 1)]
    with OutcomeStore(new_path) as store:
        store.report(pending_id, False)
        assert store.get_mode_totals(TASK) == {"left": (1, 1), "right": (0, 1)}


def test_scenes_and_offsets_of_another_plan_format_are_dropped(agent, old_path, new_path):
    with agent.adapting(old_path) as store:
        store.report(store.add_plan(TASK, "left", [0, 0], np.ones(3), {"x": 0.01}), True)
    assert not gpl.migrate_outcomes(old_path, new_path, OTHER_RUN).has_scenes
    with OutcomeStore(new_path) as store:
        history = store.get_history(TASK)
    assert len(history.scenes[0]) == 0
    assert history.offsets[0] is None


@pytest.mark.parametrize(
    ("old", "new", "run_path", "message"),
    [
        ("old.db", "old.db", OTHER_RUN, "exists"),
        ("missing.db", "new.db", OTHER_RUN, "no outcome file"),
        ("old.db", "new.db", "missing", "no run at missing"),
        ("old.db", "new.db", "pi0-nano", "Cannot read the run"),
        ("old.db", "new.db", OTHER_RUN, "The run's modes are left, right"),
    ],
)
def test_refused_migration_writes_nothing(old_path, monkeypatch, run_cli_expecting_error, old, new, run_path, message):
    with OutcomeStore(old_path, "old") as store:
        store.add_plan(TASK, "mode-1", [0, 0])
    original_content = old_path.read_bytes()
    monkeypatch.chdir(old_path.parent)
    assert message in run_cli_expecting_error("outcomes", "migrate", old, new, "--run", run_path)
    assert list(Path.cwd().iterdir()) == [old_path]
    assert old_path.read_bytes() == original_content
