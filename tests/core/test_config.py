"""Config files and the merging of config layers."""

import json

import pytest

from gpl.config import FitConfig, merge_configs
from gpl.errors import ConfigError
from support.constants import STORED_DIRECTORY


@pytest.fixture
def write_config(tmp_path):
    def write_text(text, encoding="utf-8"):
        path = tmp_path / "config.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return write_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_and_key_spelling_do_not_change_the_config(write_config, encoding):
    lines = [
        "Executor:",
        "  learning-rate: 1e-4",
        "  Steps: '5_000'",
        "head:",
        "  kind: Plain",
        "labels: {3: 1, 4: no}",
    ]
    expected = {
        "executor": {"learning_rate": 1e-4, "steps": 5000},
        "head": {"kind": "plain"},
        "labels": {3: "1", 4: "no"},
    }
    path = write_config("\r\n".join(lines), encoding)
    assert merge_configs(path) == merge_configs(expected)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("executor:\n  steps: 1\nexecutor:\n  batch: 2\n", r"line 3.*'executor'"),
        ("executor:\n  learning-rate: 1\n  learning_rate: 2\n", r"line 3.*'learning_rate'"),
        ("New Scene:\n  plan noise: 1\n  Plan_Noise: 2\n", r"line 3.*'plan_noise'"),
        ("plan-size: 1\nplan_size: 2\n", r"line 2.*'plan_size'"),
        ("names:\n  mode-1: a\n  Mode-1: b\n", r"line 3.*'Mode-1'"),
    ],
)
def test_duplicate_key_in_a_file_raises(write_config, text, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        merge_configs(write_config(text))


def test_duplicate_key_in_a_mapping_raises():
    with pytest.raises(ConfigError, match="'learning_rate' is given twice"):
        merge_configs({"executor": {"learning-rate": 1, "learning_rate": 2}})


def test_mode_and_camera_names_are_not_normalized(write_config):
    config = merge_configs(write_config("names: {mode-1: a}\nrename: {Top-Left: a, top_left: b}\n"))
    assert config.names == {"mode-1": "a"}
    assert config.rename == {"Top-Left": "a", "top_left": "b"}


def test_later_layers_override_by_key_except_with_none():
    config = merge_configs(
        {"seed": 1, "head": {"steps": 2, "batch": 3}},
        {"seed": None, "head": {"steps": 4, "batch": None}},
    )
    assert (config.seed, config.head.steps, config.head.batch) == (1, 4, 3)


def test_keywords_are_case_insensitive_and_column_names_are_not():
    assert FitConfig(plan="AUTO", modes="Cluster") == FitConfig(plan="auto", modes="cluster")
    config = FitConfig(plan="Goal", modes="Strategy")
    assert (config.plan, config.modes) == ("Goal", "Strategy")


def test_stored_plan_and_mode_sources_load_unchanged():
    manifest_paths = list(STORED_DIRECTORY.glob("run-*/run.json"))
    assert manifest_paths
    for path in manifest_paths:
        stored_config = json.loads(path.read_text())["config"]
        config = FitConfig.model_validate(stored_config)
        assert (config.plan, config.modes) == (stored_config["plan"], stored_config["modes"])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("executor:\n  steps: 5.000", r"executor\.steps: .*Write 5 or 5000"),
        ("labels:\n  7: left\n  07: right", "'07' is given twice"),
        ("episodes: [-1, 2]", r"episodes\.0: .*greater than or equal to 0"),
    ],
)
def test_ambiguous_or_negative_integer_raises(tmp_path, content, expected_message):
    path = tmp_path / "config.yaml"
    path.write_text(content)
    with pytest.raises(ConfigError, match=expected_message):
        merge_configs(path)
