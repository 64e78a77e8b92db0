"""Normalizing and merging histories."""

import pytest

from gpl.outcomes.history import History


def make_history(scores_by_number):
    rows = [(number, "left", score, "[0.0]", None, None) for number, score in scores_by_number.items()]
    return History.from_rows(rows)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([], []),
        ([1, 1], [1, 1]),
        ([0, 1, 0], [0, 1, 0]),
        ([-30, -10, -25], [0, 1, 0.25]),
        ([7, 7], [0.5, 0.5]),
    ],
)
def test_scores_are_normalized_to_the_unit_interval(scores, expected):
    history = make_history(dict(enumerate(scores)))
    assert history.normalized_scores.tolist() == expected


def test_merge_keeps_the_latest_outcomes_in_plan_order(monkeypatch):
    monkeypatch.setattr("gpl.outcomes.history.HISTORY_WINDOW", 3)
    merged = make_history({1: 0.1, 4: 0.4}).merge_history(make_history({3: 0.3, 2: 0.2}))
    assert merged.numbers.tolist() == [2, 3, 4]
    assert merged.scores.tolist() == [0.2, 0.3, 0.4]
