"""Fetching files from a directory or from a mock of the Hub."""

from unittest.mock import patch

import pytest

from gpl.errors import CheckpointError, ConfigError, DatasetError
from lerobot_policy_gpl.hub import ArtifactSource
from support.mock_hub import serve_mock_hub


def write_commit(directory, text):
    directory.mkdir()
    for name in ("first.txt", "second.txt"):
        (directory / name).write_text(text)
    return directory


def test_directory_is_used_in_place_and_has_no_revision(tmp_path):
    source = ArtifactSource(tmp_path, revision="main")
    assert source.fetch_files("*") == tmp_path.resolve()
    assert source.revision is None


def test_first_fetch_pins_the_revision(tmp_path):
    with serve_mock_hub({"lab/run": write_commit(tmp_path / "old", "old")}, tmp_path) as hub:
        source = ArtifactSource("lab/run")
        directory = source.fetch_files("first.txt")
        assert not (directory / "second.txt").exists()
        hub.commits["lab/run"].append(write_commit(tmp_path / "new", "new"))
        directory = source.fetch_files("second.txt")
    assert (directory / "second.txt").read_text() == "old"


@pytest.mark.parametrize(("kind", "error_type"), [("dataset", DatasetError), ("run", CheckpointError)])
def test_unknown_repository_raises(tmp_path, kind, error_type):
    with serve_mock_hub({}, tmp_path), pytest.raises(error_type, match=f"lab/missing.* no {kind} .*hf auth login"):
        ArtifactSource("lab/missing", kind=kind).fetch_files("*")


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "0" * 40])
@pytest.mark.parametrize("kind", ["dataset", "run"])
def test_revision_suffix_selects_a_commit(tmp_path, kind, revision):
    with serve_mock_hub({"lab/repo": write_commit(tmp_path / "old", "old")}, tmp_path) as hub:
        hub.commits["lab/repo"].append(write_commit(tmp_path / "new", "new"))
        hub.tags = {"v1.0": 0, "refs/pr/1": 0}
        source = ArtifactSource(f"lab/repo@{revision}", kind=kind)
        directory = source.fetch_files("first.txt")
    assert (directory / "first.txt").read_text() == "old"
    assert (source.name, source.revision) == ("lab/repo", "0" * 40)


def test_unknown_revision_is_named(tmp_path):
    with (
        serve_mock_hub({"lab/run": write_commit(tmp_path / "old", "old")}, tmp_path),
        pytest.raises(CheckpointError, match="has no revision 'v2'"),
    ):
        ArtifactSource("lab/run@v2").fetch_files("*")


@pytest.mark.parametrize(("source", "revision"), [("lab/run@", None), ("lab/run@../v1", None), ("lab/run@v1", "v2")])
def test_invalid_or_conflicting_revision_is_refused(source, revision):
    with pytest.raises(ConfigError, match="lab/run@"):
        ArtifactSource(source, revision)


def test_directory_name_may_contain_an_at_sign(tmp_path, monkeypatch):
    (tmp_path / "lab/run@v1").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert ArtifactSource("lab/run@v1").directory == tmp_path.resolve() / "lab/run@v1"


@pytest.mark.parametrize(("kind", "error_type"), [("dataset", DatasetError), ("run", CheckpointError)])
def test_exhausted_retries_are_refused(tmp_path, kind, error_type):
    with serve_mock_hub({"lab/repo": write_commit(tmp_path / "old", "old")}, tmp_path) as hub, patch("time.sleep"):
        hub.unavailable_files.add("first.txt")
        with pytest.raises(error_type, match=r"download .* failed .* connection"):
            ArtifactSource("lab/repo", kind=kind).fetch_files("first.txt")
