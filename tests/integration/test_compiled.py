"""Compiled passes against eager ones, on a GPU if there is one. A graph break makes a pass fall back, and so fail."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import lerobot_policy_gpl as gpl
from gpl.nn.compilation import ExecutionPath
from support.constants import QUICK_FIT_CONFIG
from support.small_models import save_smolvla_base

pytestmark = pytest.mark.compiled
FASTEST_PATH = ExecutionPath.TRITON if torch.cuda.is_available() else ExecutionPath.COMPILED
# On a GPU, the default must be what is tested.
COMPILE = None if torch.cuda.is_available() else True
ON_GPU_ONLY = pytest.mark.cuda  # A CPU takes minutes to compile each of these cases.


def predict_chunks_and_plans(agent, observations):
    episodes = [agent.episode(seed) for seed in range(len(observations))]
    chunks = agent.predict_chunks(observations, episodes)
    return chunks, np.array([episode.plan for episode in episodes])


def prepare_base(name, directory):
    return save_smolvla_base(directory) if name == "smolvla" else name


@pytest.mark.parametrize(
    ("base", "precision", "guidance", "batch_sizes", "tolerance"),
    [
        ("pi05-nano", "base", 1, (1, 1), 1e-3),
        pytest.param("pi05-nano", "bf16", 1, (3, 4, 2, 1), 5e-2, marks=ON_GPU_ONLY),
        pytest.param("pi0-nano", "base", 2, (3, 4, 2, 1), 1e-3, marks=ON_GPU_ONLY),
        pytest.param("smolvla", "bf16", 1, (1, 1), 5e-2, marks=ON_GPU_ONLY),
    ],
)
def test_passes_match_eager_and_compile_only_before_the_first_action(
    base, precision, guidance, batch_sizes, tolerance, tiny_dataset, make_observation, tmp_path
):
    run = tmp_path / "run"
    config = QUICK_FIT_CONFIG | {"precision": precision}
    gpl.fit(prepare_base(base, tmp_path), tiny_dataset, run, config=config, compile=False)
    settings = gpl.Settings(guidance=guidance)
    eager_agent = gpl.load(run, compile=False, settings=settings)
    compiled_agent = gpl.load(run, compile=COMPILE, settings=settings)
    runner = compiled_agent.backbone.runner
    predict_chunks_and_plans(compiled_agent, [make_observation(0)] * batch_sizes[0])
    build_count = runner.build_count
    graph_count = counters["stats"]["unique_graphs"]

    for index, batch_size in enumerate(batch_sizes):
        # The first pass had no request, and each of these has another prompt.
        task = "pick up a cube" + " now" * index
        observations = [make_observation(seed) | {"task": task} for seed in range(batch_size)]
        actual = predict_chunks_and_plans(compiled_agent.variant("left"), observations)
        expected = predict_chunks_and_plans(eager_agent.variant("left"), observations)
        for actual_values, expected_values in zip(actual, expected, strict=True):
            assert np.linalg.norm(actual_values - expected_values) < tolerance * np.linalg.norm(expected_values)

    assert graph_count > 0
    assert runner.build_count == build_count
    assert counters["stats"]["unique_graphs"] == graph_count
    assert {static_pass.path for static_pass in runner.passes.values()} == {FASTEST_PATH}


@pytest.mark.parametrize(
    ("base", "scope"),
    [
        ("pi0-nano", "lora"),
        pytest.param("pi05-nano", "expert", marks=ON_GPU_ONLY),
        pytest.param("smolvla", "projections", marks=ON_GPU_ONLY),
    ],
)
def test_compiled_fit_has_the_metrics_of_an_eager_fit(base, scope, tiny_dataset, tmp_path, capsys):
    config = {
        "precision": "base",
        "held_out": 0.25,
        "held_out_frames": 4,
        "head": {"steps": 5, "frames": 32},
        "executor": {"steps": 24, "batch": 4, "reuse": 4, "priming_steps": 5, "scope": scope, "learning_rate": 1e-3},
    }
    base = prepare_base(base, tmp_path)
    eager_agent = gpl.fit(base, tiny_dataset, tmp_path / "eager", config=config, compile=False)
    compiled_agent = gpl.fit(base, tiny_dataset, tmp_path / "compiled", config=config, compile=COMPILE)

    expected = eager_agent.run.manifest.metrics
    assert expected["held_out_loss"] < 0.9 * expected["held_out_loss_before"]
    assert compiled_agent.run.manifest.metrics == pytest.approx(expected, rel=2e-2)
    log = capsys.readouterr().err  # GPL's loggers do not propagate to the handler of `caplog`.
    assert "falls back" not in log
    assert "runs eagerly" not in log
