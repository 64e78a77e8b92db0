"""`gpl outcomes`. Except for `migrate`, its actions need no run, and import neither PyTorch nor LeRobot."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpl.errors import StorageError
from gpl.utils.files import write_atomically
from gpl_cli import arguments
from gpl_cli.arguments import Options, Subparsers
from gpl_cli.imports import freeze_imports
from gpl_cli.result import CommandResult

if TYPE_CHECKING:
    from gpl.outcomes.store import OutcomeStore

CSV_ENCODING = "utf-8-sig"  # Excel needs the byte order mark to detect UTF-8.


def add_parser(subparsers: Subparsers) -> None:
    """Declare the command, its actions and their options."""
    summary = "show, add, void, import, export or migrate the outcomes that an agent adapts to"
    parser = arguments.add_subparser(subparsers, "outcomes", summary)
    parser.set_defaults(handler=run_command)
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _add_show_parser(actions)
    _add_record_parser(actions)
    _add_void_parser(actions)
    _add_import_parser(actions)
    _add_export_parser(actions)
    _add_migrate_parser(actions)


def run_command(options: Options) -> CommandResult:
    """Open the outcome file, and run the selected action on it."""
    from gpl.outcomes.store import OutcomeStore

    run_action = options.pop("action_handler")
    with OutcomeStore(options.pop("file")) as store:
        return run_action(store, **options)


def _add_action_parser(
    actions: Subparsers, name: str, summary: str, run_action: Callable[..., CommandResult]
) -> ArgumentParser:
    parser = arguments.add_subparser(actions, name, summary)
    parser.set_defaults(action_handler=run_action)
    parser.add_argument("file", metavar="FILE", help="the outcome file")
    return parser


def _add_note_option(parser: ArgumentParser) -> None:
    parser.add_argument("--note", metavar="TEXT", help="a comment to store with each changed plan")


def _add_correct_option(parser: ArgumentParser) -> None:
    parser.add_argument("--correct", action="store_true", help="replace an earlier outcome that differs")


def _add_show_parser(actions: Subparsers) -> None:
    summary = "show each task's best mode, the probability that it is best, the last changepoint and the plan offset"
    parser = _add_action_parser(actions, "show", summary, _show_summary)
    arguments.add_report_option(parser)


def _show_summary(store: "OutcomeStore", report: str | None = None) -> CommandResult:
    from gpl.outcomes.summary import OutcomeSummary

    summary = OutcomeSummary.from_store(store)
    if report is not None:
        from gpl.report import check_report
        from gpl.report.outcomes import write_outcomes_report

        write_outcomes_report(check_report(report), store, summary)
    return CommandResult(summary.to_json(), "\n".join(summary.format_summary()))


def _add_record_parser(actions: Subparsers) -> None:
    parser = _add_action_parser(actions, "add", "record, correct or void one plan's outcome", _record_outcome)
    parser.add_argument("plan", metavar="PLAN", help="the plan's number, its id, or last")
    parser.add_argument("outcome", metavar="OUTCOME", help="success, failure, void, or a score where higher is better")
    _add_note_option(parser)
    _add_correct_option(parser)


def _record_outcome(
    store: "OutcomeStore", plan: str, outcome: str, correct: bool = False, note: str | None = None
) -> CommandResult:
    from gpl.outcomes import csv_io

    if plan.strip().lower() == "last":
        last_rows = store.query_plans("ORDER BY number DESC LIMIT 1")
        if last_rows:
            plan = last_rows[0]["id"]
    score = csv_io.parse_outcome(outcome)
    with store.transaction():
        previous_row = store.get_plan(plan)
        is_changed = csv_io.record_outcome(store, previous_row, score, correct, note)
        row = store.get_plan(plan)
    verb = "is now" if is_changed else "was already"
    status = "void" if row["void"] else f"scored {row['score']:g}"
    return CommandResult(row, f"Plan {row['number']} ({row['mode']}, {row['task']!r}) {verb} {status}.")


def _add_void_parser(actions: Subparsers) -> None:
    summary = "exclude from adaptation every plan that was sampled in a time range"
    parser = _add_action_parser(actions, "void", summary, _void_time_range)
    parser.add_argument(
        "--since",
        required=True,
        metavar="TIME",
        help="the start: a timestamp such as '2027-01-31 14:05', or a duration before now such as 90m",
    )
    parser.add_argument("--until", metavar="TIME", help="the end, in the same syntax (default: now)")
    _add_note_option(parser)


def _void_time_range(store: "OutcomeStore", **options: str) -> CommandResult:
    plan_count = store.void_span(**options)
    return CommandResult(
        value={"voided": plan_count},
        text=f"Voided {plan_count} plans. Their scores are retained: `gpl outcomes add --correct` restores one.",
    )


def _add_import_parser(actions: Subparsers) -> None:
    summary = "record the outcomes in a CSV file, if every row is valid"
    parser = _add_action_parser(actions, "import", summary, _import_csv)
    parser.add_argument("csv", metavar="CSV", help="a CSV file with the columns plan and outcome")
    _add_correct_option(parser)


def _import_csv(store: "OutcomeStore", csv: str, correct: bool = False) -> CommandResult:
    from gpl.outcomes import csv_io

    counts = csv_io.import_outcomes(store, Path(csv).expanduser(), correct)
    text = "Recorded {new} outcomes. {known} were already recorded, and {blank} rows were blank.".format(**counts)
    return CommandResult(counts, text)


def _add_export_parser(actions: Subparsers) -> None:
    parser = _add_action_parser(actions, "export", "write every plan and its outcome as CSV", _export_csv)
    parser.add_argument("csv", nargs="?", metavar="CSV", help="the file to write (default: standard output)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing CSV file")


def _export_csv(store: "OutcomeStore", csv: str | None = None, overwrite: bool = False) -> CommandResult:
    from gpl.outcomes import csv_io

    if csv is None:
        text = csv_io.export_outcomes(store).replace("\r\n", "\n")
        return CommandResult(store.query_plans(), text.rstrip("\n"))

    path = Path(csv).expanduser()
    if path.exists() and (not overwrite or path.samefile(store.path)):
        raise StorageError(
            f"{path} exists, and may contain scores. Choose another name, or add --overwrite to replace a CSV file."
        )
    content = csv_io.export_outcomes(store)
    write_atomically(path, content.encode(CSV_ENCODING))
    return CommandResult(
        value={"csv": str(path)},
        text=f"Wrote {path}. Fill in its outcome column, and then run `gpl outcomes import`.",
    )


def _add_migrate_parser(actions: Subparsers) -> None:
    summary = "copy the outcomes into a new file for a refitted run, by task and mode name"
    parser = arguments.add_subparser(actions, "migrate", summary)
    parser.set_defaults(handler=_migrate_outcomes)
    parser.add_argument("old", metavar="OLD", help="the existing outcome file, which is not changed")
    parser.add_argument("new", metavar="NEW", help="the outcome file to create")
    parser.add_argument("--run", required=True, metavar="RUN", help="the run that NEW will belong to")


def _migrate_outcomes(options: Options) -> CommandResult:
    with freeze_imports():
        from lerobot_policy_gpl import migrate_outcomes

    migration = migrate_outcomes(**options)
    return CommandResult(asdict(migration), "\n".join(migration.format_summary()))
