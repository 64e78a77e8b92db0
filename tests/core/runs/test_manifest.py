"""Reading and comparing manifests."""

import json

import pytest

from gpl.errors import CheckpointError
from gpl.runs.manifest import MANIFEST_FILE, RUN_FORMAT, Manifest
from support.constants import STORED_DIRECTORY

RUN_DIRECTORY = STORED_DIRECTORY / "run-2"


@pytest.mark.parametrize(
    ("version", "expected_message"),
    [
        (1, "format 1, which predates the first release. Fit it again"),
        (RUN_FORMAT + 1, "Upgrade GPL"),
        ("two", "Cannot read the run"),
    ],
)
def test_an_unsupported_format_raises(tmp_path, version, expected_message):
    fields = json.loads((RUN_DIRECTORY / MANIFEST_FILE).read_text())
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(fields | {"format": version}))
    with pytest.raises(CheckpointError, match=expected_message):
        Manifest.from_directory(tmp_path)


def test_a_missing_weights_file_raises(tmp_path):
    with pytest.raises(CheckpointError, match="missing or damaged"):
        Manifest.from_directory(RUN_DIRECTORY).read_weights(tmp_path)


@pytest.mark.parametrize(
    ("config_update", "expected"),
    [({"cache_gb": 123.0}, ["dataset"]), ({"seed": 123}, ["dataset", "config or --steps"])],
)
def test_differences_exclude_the_cache_size(config_update, expected):
    manifest = Manifest.from_directory(RUN_DIRECTORY)
    other_config = manifest.config.model_copy(update=config_update)
    other_manifest = manifest.model_copy(update={"config": other_config, "demos_sha256": "other"})
    assert manifest.list_differences(other_manifest) == expected
