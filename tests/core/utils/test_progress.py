"""Progress messages when standard error is not a terminal."""

import logging
from types import SimpleNamespace

import pytest

from gpl.utils.progress import LOG_INTERVAL_SECONDS, track_progress

SECONDS_PER_ITEM = 0.6 * LOG_INTERVAL_SECONDS  # so every second item is logged


@pytest.fixture
def collect_lines(monkeypatch, capsys, caplog):
    """Return a function that consumes `track_progress` under a fake clock, and returns the lines on stderr."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.seconds)
    caplog.set_level(logging.INFO, logger="gpl")

    def consume_items(items, **options):
        for _ in track_progress(items, "Working", **options):
            clock.seconds += SECONDS_PER_ITEM
        output = capsys.readouterr()
        assert output.out == ""
        assert "\r" not in output.err
        return output.err.splitlines()

    return consume_items


@pytest.mark.parametrize("item_count", [0, 1])
def test_short_work_logs_only_the_label(collect_lines, item_count):
    assert collect_lines(range(item_count)) == ["Working..."]


def test_count_is_logged_once_per_interval(collect_lines):
    assert collect_lines(range(5)) == ["Working...", "Working: 2/5", "Working: 4/5"]


@pytest.mark.parametrize(("total", "expected_line"), [(3, "Working: 2/3"), (None, "Working: 2")])
def test_iterator_total_is_logged_only_if_known(collect_lines, total, expected_line):
    assert collect_lines(iter("abc"), total=total) == ["Working...", expected_line]


def test_status_is_computed_only_for_logged_lines(collect_lines):
    statuses = iter(["loss 0.5", "loss 0.2"])
    lines = collect_lines(range(5), get_status=lambda: next(statuses))
    assert lines == ["Working...", "Working: 2/5, loss 0.5", "Working: 4/5, loss 0.2"]


def test_nothing_is_logged_at_the_warning_level(collect_lines, caplog):
    caplog.set_level(logging.WARNING, logger="gpl")
    assert collect_lines(range(5)) == []


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_items_are_yielded_unchanged(caplog, level):
    caplog.set_level(level, logger="gpl")
    assert list(track_progress("abc", "Working")) == ["a", "b", "c"]
