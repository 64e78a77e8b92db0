"""Writes the new plans of one backbone pass to the outcome store."""

from collections.abc import Sequence

from gpl.inference.state import PlanRecord, StateUpdate
from gpl.outcomes.store import OutcomeStore


def save_plans(store: OutcomeStore | None, updates: Sequence[StateUpdate], mode_names: Sequence[str]) -> None:
    """Write all unsaved plans or, after an error, none, and stage each one's `record`.

    Args:
        store: The outcome store, or None if the agent is not adapting.
        updates: The episodes of the pass.
        mode_names: The names of the run's modes.
    """
    unsaved_updates = [update for update in updates if update.unsaved_scene is not None]
    if store is None or not unsaved_updates:
        return
    with store.transaction():
        for update in unsaved_updates:
            _save_failure(store, update.unsaved_failure)
            update.record = PlanRecord(store, _save_plan(store, update, mode_names))


def _save_failure(store: OutcomeStore, record: PlanRecord | None) -> None:
    """Report a failure for an abandoned plan, unless it is in another store or already has an outcome."""
    if record is not None and record.store is store and store.get_plan(record.id)["score"] is None:
        store.report(record.id, False)


def _save_plan(store: OutcomeStore, update: StateUpdate, mode_names: Sequence[str]) -> str:
    """Overwrite the episode's row if its plan was only previewed, or else add a row. Return the row's id."""
    assert update.unsaved_scene is not None
    plan = update.required_plan
    values = (update.task, mode_names[plan.mode], plan.vector.tolist(), update.unsaved_scene)
    record = update.record
    if record is not None and not record.is_executed and store.replace_plan(record.id, *values):
        return record.id
    return store.add_plan(*values)
