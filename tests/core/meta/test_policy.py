"""Loading a meta-policy's file."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpl.errors import CheckpointError
from gpl.meta.mdp import DecisionHistory
from gpl.meta.policy import MetaPolicy

SIGNALS = ["uncertainty"]
OPTIONS = ["a", "b"]
LAYER_SHAPE = (13, 2)  # Four decisions of one signal and two options, and the bias.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "meta.safetensors"


def assert_load_fails(path, message):
    with pytest.raises(CheckpointError, match=message):
        MetaPolicy.load(path, SIGNALS, OPTIONS)


def test_missing_file_raises(path):
    assert_load_fails(path, "No such file")


def test_file_that_is_not_safetensors_raises(path):
    path.write_text("weights")
    assert_load_fails(path, "header")


def test_file_without_policy_metadata_raises(path):
    save_file({"0": np.ones(3)}, path)
    assert_load_fails(path, "other weights")


def test_policy_for_other_signals_raises(path):
    MetaPolicy(["fit"], OPTIONS, [np.ones(LAYER_SHAPE)]).save(path)
    assert_load_fails(path, "other signals")


@pytest.mark.parametrize("layer", [np.ones((12, 2)), np.full(LAYER_SHAPE, np.nan)], ids=["shape", "nan"])
def test_invalid_layer_raises(path, layer):
    MetaPolicy(SIGNALS, OPTIONS, [layer]).save(path)
    assert_load_fails(path, "damaged")


def test_policy_decides_the_same_in_a_system_with_further_signals(path):
    rng = np.random.default_rng(0)
    policy = MetaPolicy(SIGNALS, OPTIONS, [rng.normal(size=LAYER_SHAPE)])
    policy.save(path)
    extended_policy = MetaPolicy.load(path, ["drift", *SIGNALS, "confidence"], OPTIONS)
    history = DecisionHistory()
    extended_history = DecisionHistory()
    for signals in rng.normal(scale=3, size=(30, 3)):
        history.signals.append(signals[1:2])
        extended_history.signals.append(signals)
        history.taken.append(policy(history))
        extended_history.taken.append(extended_policy(extended_history))
    assert extended_history.taken == history.taken
    assert set(history.taken) == {0, 1}
