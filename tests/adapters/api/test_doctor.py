"""`doctor`, with mocked prerequisites for the simulators."""

import signal
import subprocess

import pytest

import lerobot_policy_gpl as gpl
from gpl_tasks.sims.installation import PREREQUISITES, Prerequisite


def mock_prerequisites(monkeypatch, is_met):
    prerequisite = Prerequisite("its package", is_met, "Install it")
    for simulator in list(PREREQUISITES):
        monkeypatch.setitem(PREREQUISITES, simulator, lambda: iter([prerequisite]))


def test_default_check_renders_the_tabletop_and_missing_simulators_are_optional(monkeypatch):
    mock_prerequisites(monkeypatch, is_met=False)
    results = {result.part: result for result in gpl.doctor()}
    assert results["tabletop"].ok, results["tabletop"].what
    for simulator in PREREQUISITES:
        assert not results[simulator].ok
        assert results[simulator].optional


def test_missing_simulator_is_not_optional_when_requested(monkeypatch):
    mock_prerequisites(monkeypatch, is_met=False)
    results = gpl.doctor(["LIBERO"])
    assert [result.part for result in results] == ["device", "versions", "libero"]
    assert results[-1].mend == "Install it"
    assert not results[-1].optional


@pytest.mark.parametrize(("exit_code", "expected_cause"), [(1, "no driver"), (-signal.SIGSEGV, "it crashed")])
def test_render_failure_has_its_cause_and_fix(monkeypatch, exit_code, expected_cause):
    mock_prerequisites(monkeypatch, is_met=True)
    process = subprocess.CompletedProcess([], exit_code, stderr="a warning\nno driver\n")
    monkeypatch.setattr(subprocess, "run", lambda command, **options: process)
    result = gpl.doctor(["simpler"])[-1]
    assert not result.ok
    assert result.what == f"does not render: {expected_cause}"
    assert "Vulkan driver" in result.mend
