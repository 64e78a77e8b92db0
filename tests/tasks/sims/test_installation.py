"""Prerequisite checks and installation commands, with no simulator installed and no command run."""

import subprocess
import sys

import pytest

from gpl.errors import SimulatorError
from gpl_tasks.sims import installation
from gpl_tasks.sims.installation import disable_stdin, install_simulator, require_simulator


@pytest.fixture
def installed_packages(monkeypatch):
    """Make every Python package appear to be installed."""
    monkeypatch.setattr(installation, "find_spec", lambda name: sys.modules["json"].__spec__)


def mock_subprocess(monkeypatch, exit_code):
    """Replace `subprocess.run`, and return the list that its commands are appended to."""
    commands = []

    def record_command(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, exit_code)

    monkeypatch.setattr(subprocess, "run", record_command)
    return commands


@pytest.mark.parametrize("function", [require_simulator, install_simulator])
def test_missing_package_error_names_the_extra(function, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    commands = mock_subprocess(monkeypatch, exit_code=0)
    with pytest.raises(SimulatorError, match=r"the package mani_skill.*pip install '\.\[simpler\]'"):
        function("simpler")
    assert commands == []


def test_simpler_requires_every_asset_directory(installed_packages, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path))
    for directory in installation.SIMPLER_ASSET_DIRECTORIES.values():
        with pytest.raises(SimulatorError, match="gpl sims install simpler"):
            require_simulator("simpler")
        (tmp_path / "data" / directory).mkdir(parents=True)
    require_simulator("simpler")


def test_robocasa_installation_clones_only_missing_sources(installed_packages, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "ROBOCASA_HOME", tmp_path)
    (tmp_path / "robosuite").mkdir()
    commands = mock_subprocess(monkeypatch, exit_code=0)
    install_simulator("robocasa")
    clone_destinations = [command[-1] for command in commands if command[0] == "git"]
    assert clone_destinations == [str(tmp_path / "robocasa")]


def test_installation_stops_at_the_first_failed_command(installed_packages, monkeypatch):
    commands = mock_subprocess(monkeypatch, exit_code=3)
    with pytest.raises(SimulatorError, match="status 3"):
        install_simulator("simpler")
    assert len(commands) == 1


def test_disable_stdin_turns_a_prompt_into_an_error(capsys):
    with pytest.raises(SimulatorError, match="lacks an asset"), disable_stdin():
        input("Download?")
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "Download?" in captured.err
