"""`gpl outcomes`, with CSV files in the dialects that spreadsheets write."""

import csv
import json

import pytest

from gpl.outcomes.store import OutcomeStore
from gpl.report.figures import render_figure
from support.html import ParsedPage

FORMULA_TEXT = "=1+1"
SCRIPT_TEXT = "<script>alert(1)</script>"


@pytest.fixture
def store_path(tmp_path):
    """An outcome file with four plans and no outcome. A spreadsheet would evaluate its task and its second mode."""
    with OutcomeStore(tmp_path / "outcomes.db", "run") as store:
        for mode in ("left", "-right", "left", "-right"):
            store.add_plan(FORMULA_TEXT, mode, [0.0])
    return store.path


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "scores.csv"


@pytest.fixture
def run_outcomes(run_cli):
    """Return a function that runs `gpl outcomes ARGS`, asserts that it succeeds, and returns its standard output."""

    def run_command(*args):
        exit_code, stdout, stderr = run_cli("outcomes", *args)
        assert exit_code == 0, stderr
        return stdout

    return run_command


def read_outcomes(store_path):
    with OutcomeStore(store_path) as store:
        rows = store.query_plans()
    return ["void" if row["void"] else row["score"] for row in rows]


def read_csv_rows(csv_path):
    lines = csv_path.read_text("utf-8-sig").splitlines()
    return list(csv.DictReader(lines))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("plan,outcome\n1,success\n2,0.5\n3,void\n4,\n", "utf-8"),
        ("Monday's runs;;\r\n\r\nPlan #;Notes;Score\r\n1;café;1\r\n;;\r\n2;;0,5\r\n3;;VOID\r\n4;;n/a\r\n", "cp1252"),
        ("Success?\tPLAN\r\nTRUE\t1.0\r\n50%\t2.0\r\nVoid.\t3.0\r\n", "utf-16"),
        ('sep=,\nplan, result\n#1, ✓\n2,"0,50"\nplan, result\n3, voided\n1, yes\n', "utf-8-sig"),
    ],
    ids=["plain", "title and semicolons", "tabs", "repeated header and row"],
)
def test_import_reads_each_dialect_and_is_idempotent(store_path, csv_path, run_outcomes, text, encoding):
    csv_path.write_bytes(text.encode(encoding))
    for expected_new_count in (3, 0):
        row_counts = json.loads(run_outcomes("import", store_path, csv_path, "--json"))
        assert row_counts["new"] == expected_new_count
        assert read_outcomes(store_path) == [1, 0.5, "void", None]


@pytest.mark.parametrize(
    ("invalid_rows", "expected_message"),
    [
        ("2,maybe", "line 3: 'maybe' is not an outcome"),
        ("2,NaN", "line 3: 'NaN'"),
        ("2,1e999", "line 3"),
        ("9,yes", "no plan '9'"),
        ("1,no", "earlier row"),
        ('2,"1,250"', "thousands or decimals"),
        ('2,1.250\n3,"0,5"', "thousands or decimals"),
        ("2,0,5", "more cells than the header"),
    ],
)
def test_invalid_row_rolls_back_the_import(
    store_path, csv_path, run_cli_expecting_error, invalid_rows, expected_message
):
    csv_path.write_text(f"plan,outcome\n1,yes\n{invalid_rows}\n")
    assert expected_message in run_cli_expecting_error("outcomes", "import", store_path, csv_path)
    assert read_outcomes(store_path) == [None] * 4


def test_add_records_corrects_and_voids_outcomes(store_path, run_outcomes, run_cli_expecting_error):
    run_outcomes("add", store_path, 1, "Success")
    run_outcomes("add", store_path, 1, "yes")
    run_outcomes("add", store_path, 2, "-0.25")
    run_outcomes("add", store_path, "last", "void", "--note", "I touched it")
    assert "--correct" in run_cli_expecting_error("outcomes", "add", store_path, 1, "failure")
    assert "voided" in run_cli_expecting_error("outcomes", "add", store_path, 4, "failure")
    run_outcomes("add", store_path, 1, "failure", "--correct")
    assert read_outcomes(store_path) == [0, -0.25, None, "void"]

    summary = json.loads(run_outcomes("show", store_path, "--json"))
    assert summary["count"] == 2
    assert summary["waiting"] == 1
    assert summary["void"] == 1
    mean_scores = {mode["name"]: mode["mean"] for mode in summary["modes"]}
    assert mean_scores == {"left": -0.5, "-right": -0.25}  # A failure ranks below the negative score.


def test_export_overwrites_only_on_request_and_never_the_outcome_file(
    store_path, csv_path, run_outcomes, run_cli_expecting_error
):
    run_outcomes("export", store_path, csv_path)
    assert "--overwrite" in run_cli_expecting_error("outcomes", "export", store_path, csv_path)
    assert "exists" in run_cli_expecting_error("outcomes", "export", store_path, store_path, "--overwrite")


def test_export_escapes_formulas_and_imports_after_editing(store_path, csv_path, run_outcomes):
    run_outcomes("add", store_path, 1, -1 / 3, "--note", "@SUM(A1)")
    run_outcomes("export", store_path, csv_path)
    rows = read_csv_rows(csv_path)
    assert rows[0]["task"] == "'=1+1"
    assert rows[0]["note"] == "'@SUM(A1)"
    assert rows[1]["planned_mode"] == "'-right"

    rows[0]["outcome"] = "-0.333333333"  # As a spreadsheet rounds it.
    rows[2]["outcome"] = "yes"
    with csv_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, fieldnames=list(rows[0]))
        writer.writeheader()
        writer.writerows(reversed(rows))

    row_counts = json.loads(run_outcomes("import", store_path, csv_path, "--json"))
    assert row_counts == {"new": 1, "known": 1, "blank": 2}
    assert read_outcomes(store_path) == [-1 / 3, None, 1, None]


def test_import_refuses_the_export_of_another_outcome_file(
    store_path, csv_path, tmp_path, run_outcomes, run_cli_expecting_error
):
    run_outcomes("add", store_path, 1, "success")
    run_outcomes("export", store_path, csv_path)
    with OutcomeStore(tmp_path / "other.db", "run") as other_store:
        other_store.add_plan("task", "left", [0.0])
    assert "no plan" in run_cli_expecting_error("outcomes", "import", other_store.path, csv_path)


def test_report_escapes_markup_in_task_and_mode_names(store_path, tmp_path, run_outcomes):
    invalid_mathtext = "$\\bad{$"
    with OutcomeStore(store_path) as store:
        store.report(store.add_plan(SCRIPT_TEXT, invalid_mathtext, [0.0]), True)
    report_path = tmp_path / "report.html"
    run_outcomes("show", store_path, "--report", report_path)
    page = ParsedPage(report_path)
    assert SCRIPT_TEXT in page.text
    assert "script" not in page.tags


def test_report_plots_every_mode_in_its_own_style(tmp_path, run_outcomes, monkeypatch):
    lines = []

    def record_lines(figure, *args, **kwargs):
        lines.extend(figure.axes[0].lines)
        return render_figure(figure, *args, **kwargs)

    monkeypatch.setattr("gpl.report.outcomes.render_figure", record_lines)
    with OutcomeStore(tmp_path / "modes.db", "run") as store:
        for index in range(14):
            store.report(store.add_plan("task", f"mode-{index}", [0.0]), True)
    run_outcomes("show", store.path, "--report", tmp_path / "report.html")
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 14


def test_show_does_not_create_a_missing_file(tmp_path, run_cli_expecting_error):
    assert "no outcome file" in run_cli_expecting_error("outcomes", "show", tmp_path / "typo.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("span_args", "expected_void_flags"),
    [
        (["--since", "2020-01-02T00:00Z", "--until", "2020-01-02 13:00+01:00"], [0, 1, 0]),
        (["--since", " 2020-01-02t12:00:00.001z"], [0, 0, 1]),
        (["--since", "2 Hours ago"], [0, 0, 1]),
    ],
)
def test_void_excludes_the_plans_in_a_time_span(tmp_path, run_outcomes, span_args, expected_void_flags):
    with OutcomeStore(tmp_path / "span.db", "run") as store:
        for _ in range(3):
            store.report(store.add_plan("task", "left", [0]), 1)
        store.update_plan(1, drawn_at="2020-01-01T12:00:00.000Z")
        store.update_plan(2, drawn_at="2020-01-02T12:00:00.000Z")

        run_outcomes("void", store.path, *span_args)

        assert [row["void"] for row in store.query_plans()] == expected_void_flags
        assert store.get_mode_totals("task") == {"left": (2, 2)}


@pytest.mark.parametrize(
    ("span_args", "expected_message"),
    [
        (["--since", "01/02/2020"], "Write it as"),
        (["--since", "1h", "--until", "2h"], "after its end"),
    ],
)
def test_void_refuses_an_invalid_span(store_path, run_cli_expecting_error, span_args, expected_message):
    assert expected_message in run_cli_expecting_error("outcomes", "void", store_path, *span_args)
