"""Parsing the bounds of a time span."""

from datetime import UTC, datetime

import pytest

from gpl.errors import ConfigError
from gpl.outcomes.timestamps import parse_timestamp


def test_time_with_a_zone_is_converted_to_utc():
    assert parse_timestamp("2027-01-31 14:05+01:00") == "2027-01-31T13:05:00.000Z"


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("0s", 0), ("90m", 5400), ("1.5 Hours ago", 5400), ("1d", 86_400)],
)
def test_duration_is_subtracted_from_the_current_time(text, expected_seconds):
    parsed_time = datetime.fromisoformat(parse_timestamp(text))
    age = datetime.now(UTC) - parsed_time
    assert age.total_seconds() == pytest.approx(expected_seconds, abs=10)


@pytest.mark.parametrize("text", ["", "01/02/2020", "2 weeks", "999999d"])
def test_invalid_time_raises(text):
    with pytest.raises(ConfigError, match="Write it as"):
        parse_timestamp(text)
