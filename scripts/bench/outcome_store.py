"""The outcome store under SIGKILL and at size: `python scripts/bench/outcome_store.py DIRECTORY` tests that disk."""

import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gpl.outcomes.critic import CandidatePlans
from gpl.outcomes.csv_io import import_outcomes
from gpl.outcomes.scorers import AutoScorer
from gpl.outcomes.store import OutcomeStore

TASK = "task"
MODE_NAMES = np.array(list("abcd"))
SCENE_SIZE = 74
PLAN_SIZE = 54
KILL_COUNT = 200
WRITER_COUNT = 8
OPEN_COUNT = 5
EPISODES_PER_OPEN = 60
IMPORTED_ROW_COUNT = 50_000
WRITE_INTERVAL_SECONDS = 0.05


def write_outcomes(path: Path, receipt_path: Path) -> None:
    """Report each outcome twice, and acknowledge it in between, until the process is killed."""
    with OutcomeStore(path, "run") as store, receipt_path.open("ab", buffering=0) as receipts:
        for index in count():
            score = index % 2
            plan_id = store.add_plan(TASK, "a", [0.0])
            store.report(plan_id, score)
            receipts.write(f"{plan_id} {score}\n".encode())
            store.report(plan_id, score)
            time.sleep(0.01)


def measure_durability(directory: Path) -> dict[str, int]:
    """Kill and restart random writers, and compare the store with what they acknowledged."""
    path = directory / "killed.db"
    receipt_path = directory / "receipts"
    rng = np.random.default_rng(0)

    def start_writer() -> multiprocessing.Process:
        process = multiprocessing.Process(target=write_outcomes, args=(path, receipt_path), daemon=True)
        process.start()
        return process

    def kill_writer(process: multiprocessing.Process) -> bool:
        """Return whether it had already exited."""
        time.sleep(rng.uniform(0, 0.1))
        has_exited = not process.is_alive()
        process.kill()
        process.join()
        return has_exited

    writers = [start_writer() for _ in range(WRITER_COUNT)]
    failure_count = 0
    for index in rng.integers(WRITER_COUNT, size=KILL_COUNT):
        failure_count += kill_writer(writers[index])
        writers[index] = start_writer()
    failure_count += sum(map(kill_writer, writers))

    acknowledged = dict(line.split() for line in receipt_path.read_text().splitlines())
    with OutcomeStore(path) as store:
        scores = {row["id"]: row["score"] for row in store.query_plans() if row["score"] is not None}
        _, total_count = store.get_mode_totals(TASK)["a"]
        return {
            "acknowledged": len(acknowledged),
            "lost": sum(scores.get(plan_id) != float(score) for plan_id, score in acknowledged.items()),
            "counted twice": total_count - len(scores),
            "writers that failed": failure_count,
            "corrupted": store.db.execute("PRAGMA integrity_check").fetchone() != ("ok",),
        }


@contextmanager
def record_milliseconds(durations: list[float]) -> Iterator[None]:
    started_at = time.perf_counter()
    yield
    durations.append(1000 * (time.perf_counter() - started_at))


def measure_latencies(path: Path, outcome_count: int) -> dict[str, str]:
    """The scene decides each outcome, so the default scorer uses its critic."""
    rng = np.random.default_rng(0)
    durations: dict[str, list[float]] = defaultdict(list)

    def sample_candidates() -> CandidatePlans:
        return CandidatePlans(MODE_NAMES, rng.normal(size=(len(MODE_NAMES), PLAN_SIZE)), rng.normal(size=SCENE_SIZE))

    def store_episode(store: OutcomeStore, candidates: CandidatePlans, mode: int) -> None:
        with record_milliseconds(durations["add a plan"]):
            plan_id = store.add_plan(TASK, MODE_NAMES[mode], candidates.plans[mode].tolist(), candidates.scene)
        with record_milliseconds(durations["report"]):
            store.report(plan_id, candidates.scene[mode] > 0)

    with OutcomeStore(path, "run") as store, store.transaction():
        for _ in range(outcome_count):
            store_episode(store, sample_candidates(), int(rng.integers(len(MODE_NAMES))))
    durations.clear()

    for _ in range(OPEN_COUNT):
        with record_milliseconds(durations["open"]):
            store = OutcomeStore(path, "run")
            store.get_history(TASK)
        with store:
            for _ in range(EPISODES_PER_OPEN):
                candidates = sample_candidates()
                with record_milliseconds(durations["score"]):
                    log_weights = AutoScorer().compute_log_weights(store, TASK, candidates, 0, rng)
                store_episode(store, candidates, int(log_weights.argmax()))
    return format_durations(durations)


def run_import(path: Path, csv_path: Path) -> None:
    with OutcomeStore(path) as store:
        import_outcomes(store, csv_path)


def measure_writes_during_import(directory: Path, row_count: int) -> dict[str, str]:
    """Add plans as a server does, first alone and then while another process imports `row_count` outcomes."""
    csv_path = directory / "scores.csv"
    csv_path.write_text("plan,outcome\n" + "".join(f"{index + 1},yes\n" for index in range(row_count)))
    durations: dict[str, list[float]] = defaultdict(list)
    with OutcomeStore(directory / "imported.db", "run") as store:

        def time_write(label: str) -> None:
            time.sleep(WRITE_INTERVAL_SECONDS)
            with record_milliseconds(durations[label]):
                store.add_plan(TASK, "a", [0.0])

        with store.transaction():
            for _ in range(row_count):
                store.add_plan(TASK, "a", [0.0])
        for _ in range(EPISODES_PER_OPEN):
            time_write("alone")
        importer = multiprocessing.get_context("spawn").Process(target=run_import, args=(store.path, csv_path))
        importer.start()
        while importer.is_alive():
            time_write("during the import")
    return format_durations(durations)


def format_durations(durations: dict[str, list[float]]) -> dict[str, str]:
    return {
        name: f"median {np.median(values):.1f} ms, 95% under {np.quantile(values, 0.95):.1f}, maximum {max(values):.1f}"
        for name, values in durations.items()
    }


if __name__ == "__main__":
    with TemporaryDirectory(dir=sys.argv[1]) as scratch:
        print(f"{KILL_COUNT} kills, {WRITER_COUNT} writers:", measure_durability(Path(scratch)))
        print("Adding a plan:", measure_writes_during_import(Path(scratch), IMPORTED_ROW_COUNT))
        for size in (1000, 100_000):
            print(f"{size:,} outcomes:", measure_latencies(Path(scratch) / f"{size}.db", size))
