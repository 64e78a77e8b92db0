"""The model card that `push` uploads."""

from huggingface_hub import ModelCard

import lerobot_policy_gpl as gpl
from support.files import copy_directory, edit_json
from support.mock_hub import serve_mock_hub


def test_header_has_the_base_model_and_its_license(run, tmp_path):
    run_directory = copy_directory(run, tmp_path / "run")
    base_fields = {"kind": "pi05", "source": "lab/base", "revision": "0" * 40}
    edit_json(run_directory / "run.json", lambda manifest: manifest["base"].update(base_fields))
    with serve_mock_hub({}, tmp_path) as hub:
        gpl.push(run_directory, "lab/run")

    card_path = hub.commits["lab/run"][-1] / "README.md"
    assert ModelCard(card_path.read_text()).data.to_dict() == {
        "base_model": "lab/base",
        "library_name": "lerobot",
        "license": "gemma",
        "pipeline_tag": "robotics",
        "tags": ["gpl", "lerobot"],
    }


def test_card_has_the_data_the_robot_and_the_offline_check(run, tmp_path):
    run_directory = copy_directory(run, tmp_path / "run")
    summary = {
        "sources": [{"location": "lab/demos@v1"}, {"location": str(tmp_path / "rollouts")}],
        "fps": 10,
        "state_names": ["x\n\n<b>", "y", "z", "yaw", "gap"],
        "action_names": [],
    }
    edit_json(run_directory / "run.json", lambda manifest: manifest.update(dataset=summary))
    edit_json(run_directory / "offline-check.json", lambda check: check.update(problems=["Too few demos."]))
    with serve_mock_hub({}, tmp_path) as hub:
        gpl.push(run_directory, "lab/run")

    pushed_directory = hub.commits["lab/run"][-1]
    card = ModelCard((pushed_directory / "README.md").read_text())
    assert card.data.datasets == ["lab/demos"]
    expected_texts = [
        "dataset: rollouts (local)",
        "frame rate: 10 fps",
        "observation.images.front: RGB, 64 × 64",
        "    observation.state[0] x  <b>: -0.",
        "action[4]: -1 to 1",
        "plan error: median 0.0",
        "problem: Too few demos.",
    ]
    for text in expected_texts:
        assert text in card.text
    assert str(tmp_path) not in (pushed_directory / "run.json").read_text()
