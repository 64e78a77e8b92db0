"""RoboCasa's asset download, from archives in a temporary directory, and the splits of its tasks."""

import json
from zipfile import ZipFile

import pytest

from gpl.errors import ConfigError, SimulatorError
from gpl_tasks.catalog import make_env_factory
from gpl_tasks.sims.robocasa_assets import ARCHIVE_DIRECTORIES, LINKS_FILE, download_assets

CONTENT = b"<mujoco/>"


@pytest.fixture
def archive_directory(tmp_path):
    directory = tmp_path / "shared/static"
    directory.mkdir(parents=True)
    for name, relative_path in ARCHIVE_DIRECTORIES.items():
        with ZipFile(directory / f"{name}.zip", "w") as archive:
            archive.writestr(f"{relative_path.rpartition('/')[2]}/item/model.xml", CONTENT)
    return directory


@pytest.fixture
def asset_root(tmp_path):
    root = tmp_path / "assets"
    (root / "fixtures").mkdir(parents=True)  # A clone has this directory before any download.
    (root / LINKS_FILE).parent.mkdir()
    links = {name: (tmp_path / "s" / name).as_uri() for name in ARCHIVE_DIRECTORIES}
    (root / LINKS_FILE).write_text(json.dumps(links))
    return root


@pytest.mark.parametrize(
    "damage_archive",
    [
        pytest.param(lambda path: path.unlink(), id="missing"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:60]), id="truncated"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes().replace(CONTENT, CONTENT.upper())), id="corrupt"),
        pytest.param(lambda path: path.write_text("<html>Quota exceeded</html>"), id="html"),
    ],
)
def test_failed_download_raises_and_a_second_call_resumes(damage_archive, archive_directory, asset_root):
    archive_path = archive_directory / "fixtures_lightwheel.zip"
    intact_archive = archive_path.read_bytes()
    damage_archive(archive_path)
    with pytest.raises(SimulatorError, match="Cannot download RoboCasa's fixtures_lightwheel"):
        download_assets(asset_root)
    assert list((asset_root / "fixtures").iterdir()) == []

    archive_path.write_bytes(intact_archive)
    (archive_directory / "textures.zip").unlink()  # It is complete, so it must not be downloaded again.
    download_assets(asset_root)
    for relative_path in ARCHIVE_DIRECTORIES.values():
        assert (asset_root / relative_path / "item/model.xml").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("task", "expected_split"),
    [("OpenDrawer", "pretrain"), ("OpenDrawer@Target@small", "target"), ("two-drawers", None)],
)
def test_task_name_selects_the_split(task, expected_split, monkeypatch):
    monkeypatch.setattr("gpl_tasks.sims.base.require_simulator", lambda simulator: None)
    with make_env_factory(f"robocasa/{task}")() as env:
        assert env.unwrapped.served["split"] == expected_split


@pytest.mark.parametrize("task", ["robocasa/two-drawers@target", "two-cubes@target"])
def test_split_of_a_task_without_splits_raises(task, monkeypatch):
    monkeypatch.setattr("gpl_tasks.sims.base.require_simulator", lambda simulator: None)
    with pytest.raises(ConfigError, match="@target"):
        make_env_factory(task)
