"""The console's access to the outcome file: each mode's record, the latest episodes, and corrections."""

from dataclasses import asdict
from typing import Any

from gpl.outcomes.history_cache import LATEST_REVISION_QUERY
from gpl.outcomes.store import OutcomeStore
from gpl.outcomes.summary import TaskSummary
from lerobot_policy_gpl.deployment_recorder import DeploymentRecorder
from lerobot_policy_gpl.episode_log import Outcome

MAX_DISPLAYED_EPISODES = 50


class OutcomeHistory:
    """Reads and corrects an outcome file, for all browsers.

    Args:
        store: A connection that no control loop uses, so that a read never holds a lock that one needs.
        recorder: The recording whose outcomes are corrected too, if there is one.
    """

    def __init__(self, store: OutcomeStore, recorder: DeploymentRecorder | None) -> None:
        self._store = store
        self._recorder = recorder
        self._summary_revision = -1
        self._summaries: dict[str, dict[str, Any]] = {}

    def read_history(self, task: str | None) -> dict[str, Any]:
        """Return the latest `episodes` of all tasks, and the `modes` and the `verdict` of one task.

        Args:
            task: The task to summarize. None selects that of the latest episode.
        """
        with self._store.transaction(writing=False) as db:
            episodes = self._store.query_plans("ORDER BY number DESC LIMIT ?", MAX_DISPLAYED_EPISODES)
            (revision,) = db.execute(LATEST_REVISION_QUERY).fetchone()
            if task is None and episodes:
                task = episodes[0]["task"]
            if task not in self._store.list_tasks():
                return {"episodes": episodes, "modes": [], "verdict": ""}
            assert task is not None
            return {"episodes": episodes, **self._get_summary(task, revision)}

    def correct_outcome(self, plan_id: str, outcome: Outcome) -> None:
        """Replace a plan's outcome. It is on disk on return, and an unknown plan raises `StorageError`."""
        if isinstance(outcome, str):
            self._store.void(plan_id)
        else:
            self._store.report(plan_id, outcome, correct=True)
        if self._recorder is not None:
            self._recorder.correct_outcome(plan_id, outcome)

    def _get_summary(self, task: str, revision: int) -> dict[str, Any]:
        """Return the task's summary, which is cached until an outcome changes."""
        if revision != self._summary_revision:
            self._summary_revision = revision
            self._summaries.clear()
        if task not in self._summaries:
            summary = TaskSummary.from_store(self._store, task)
            modes = [asdict(mode) for mode in summary.modes]
            self._summaries[task] = {"modes": modes, "verdict": summary.format_verdict()}
        return self._summaries[task]
