"""The HTML reports of `evaluate` and `gpl demo`."""

import json

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from lerobot_policy_gpl.api import demo as demo_module
from support.constants import QUICK_FIT_CONFIG
from support.datasets import edit_frames
from support.files import copy_directory
from support.html import ParsedPage

SHORT_DEMO_CONSTANTS = {
    "DEMO_COUNT": 6,
    "SCENE_COUNT": 4,
    "STEERING_WEIGHTS": (0, 1),
    "DEPLOYMENT_COUNT": 1,
    "DEPLOYMENT_EPISODE_COUNT": 11,
}


def test_mode_name_is_escaped_in_a_report(tiny_dataset, tmp_path):
    mode_name = "<script>alert(1)</script>"
    dataset = copy_directory(tiny_dataset, tmp_path / "demos")
    edit_frames(dataset, "mode", lambda modes: np.where(modes == "left", mode_name, "=1+1"))
    agent = gpl.fit("pi0-nano", dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    gpl.evaluate(agent, "two-cubes", 1, steer=mode_name, report=tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    assert mode_name in page.text
    assert "script" not in page.tags


@pytest.mark.long
def test_demo_writes_a_self_contained_report(tmp_path, run_cli, run_cli_expecting_error, monkeypatch):
    for name, value in SHORT_DEMO_CONSTANTS.items():
        monkeypatch.setattr(demo_module, name, value)
    make_job = demo_module.FitJob
    monkeypatch.setattr(demo_module, "FitJob", lambda base, dataset: make_job(base, dataset, QUICK_FIT_CONFIG))

    _, output, _ = run_cli("demo", "--out", tmp_path, "--json")
    report_path = tmp_path / "report.html"
    assert json.loads(output)["report"] == str(report_path)
    assert json.loads(output)["console"].endswith(f"gpl console {tmp_path / 'run'} --task two-cubes@variant0")
    assert {path.name for path in tmp_path.iterdir()} == {"dataset", "report.html", "run"}
    links = ParsedPage(report_path).links
    assert len(links) == 10
    assert all(link.startswith("data:image/") for link in links)
    assert "--overwrite" in run_cli_expecting_error("demo", "--out", tmp_path)
