"""Parsing and validation of `Settings`."""

import pytest

from gpl.errors import ConfigError
from gpl.settings import Settings


@pytest.mark.parametrize(
    ("replan", "expected_interval", "expected_meta_file"),
    [
        ("once", None, None),
        (" Every : 05 ", 5, None),
        ("META", None, ""),
        ("meta: My Policy.safetensors ", None, "My Policy.safetensors"),
    ],
)
def test_replan_rule_is_parsed(replan, expected_interval, expected_meta_file):
    settings = Settings(replan=replan)
    assert settings.replan_interval == expected_interval
    assert settings.meta_file == expected_meta_file


@pytest.mark.parametrize("replan", ["", "every", "every:0", "every:1.5", "once:2", "meta:"])
def test_invalid_replan_rule_raises(replan):
    with pytest.raises(ConfigError, match="Unknown replan rule"):
        Settings(replan=replan)


@pytest.mark.parametrize("step_count", [0, -1, 101, 2.5])
def test_invalid_denoising_step_count_raises(step_count):
    with pytest.raises(ConfigError, match=f"from 1 to 100, not {step_count}"):
        Settings(denoising_steps=step_count)


def test_action_horizon_is_limited_to_the_chunk_length():
    assert Settings().resolve_action_horizon(2, 8) == 2
    assert Settings(execute=8).resolve_action_horizon(2, 8) == 8
    with pytest.raises(ConfigError, match=r"at most 8.*not 9"):
        Settings(execute=9).resolve_action_horizon(2, 8)
