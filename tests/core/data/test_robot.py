"""The robot interface: live observations, action conversion and the choice of statistics."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import lerobot_policy_gpl as gpl
from gpl.data.robot import RobotInterface, find_robot_mismatch
from gpl.errors import DatasetError, ObservationError
from gpl.nn.normalization import Normalizer
from gpl.task import STATE
from lerobot_policy_gpl.backbones.bases import open_base
from lerobot_policy_gpl.fit_job import FitJob
from support.agents import predict_first_chunk
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.files import copy_base
from support.generic_spec import GENERIC_SPEC

GRIPPER_INDEX = 4
UNIT_NORMALIZER = Normalizer(center=(0, 0), spread=(1, 1))
TUNED_SPEC = replace(
    GENERIC_SPEC,
    renames={"front": GENERIC_SPEC.slots[0]},
    state_scale=UNIT_NORMALIZER,
    action_scale=UNIT_NORMALIZER,
)
UNIT_VALUES = np.random.default_rng(0).uniform(-1, 1, (100, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def agent(run):
    """One agent for the module, since no test changes it."""
    return gpl.load(run)


def make_interface(states, actions, spec=GENERIC_SPEC, relative=()):
    return RobotInterface.from_demos(spec, ["front"], {}, states, actions, relative)


def test_finite_actions_of_a_new_robot_are_clamped_near_the_demo_range():
    values = np.array([[0, 5], [2, 5]], np.float32)
    interface = make_interface(values, values)
    chunk = torch.tensor([[100, 0.1], [-100, -0.1], [0, torch.nan]])
    (actions,) = interface.decode_actions(chunk[None], torch.zeros(1, 2))
    np.testing.assert_array_equal(actions, [[3, 5], [-1, 5], [1, np.nan]])


def test_relative_dimensions_are_encoded_as_offsets_from_the_state():
    interface = make_interface(UNIT_VALUES, UNIT_VALUES, TUNED_SPEC, relative=(0,))
    chunks = torch.tensor([[[11.0, 1.0], [12.0, 2.0]]])
    states = torch.tensor([[10.0, 20.0]])
    encoded_chunks = interface.encode_actions(chunks, states)
    assert encoded_chunks.tolist() == [[[1, 1], [2, 2]]]
    assert torch.equal(interface.decode_actions(encoded_chunks, states), chunks)


def test_unknown_camera_raises_with_a_rename_that_works(run, agent, make_observation):
    new_key = "observation.images.top"
    renamed_observation = make_observation()
    renamed_observation[new_key] = renamed_observation.pop(CAMERA)
    with pytest.raises(ObservationError, match=f"--rename {new_key}={CAMERA}"):
        agent.episode().act(renamed_observation)

    renamed_agent = gpl.load(run, rename={new_key: CAMERA})
    expected_chunk = predict_first_chunk(agent, make_observation())
    np.testing.assert_array_equal(predict_first_chunk(renamed_agent, renamed_observation), expected_chunk)


def test_float_channels_first_image_gives_the_same_actions(agent, make_observation):
    observation = make_observation()
    expected_chunk = predict_first_chunk(agent, observation)
    observation[CAMERA] = torch.from_numpy(observation[CAMERA]).permute(2, 0, 1) / 255
    np.testing.assert_allclose(predict_first_chunk(agent, observation), expected_chunk, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "corrupt_value"),
    [
        pytest.param(STATE, lambda state: state * [1, np.nan, 1, 1, 1], id="nan-state"),
        pytest.param(STATE, lambda state: state * 1000, id="state-units"),
        pytest.param(STATE, lambda state: state[:3], id="state-size"),
        pytest.param(CAMERA, lambda image: image * np.nan, id="nan-image"),
        pytest.param(CAMERA, lambda image: image.astype(float), id="image-range"),
        pytest.param(CAMERA, lambda image: image[..., 0], id="grayscale-image"),
        pytest.param("task", lambda task: 7, id="numeric-task"),
        pytest.param(STATE, lambda state: None, id="none-state"),
        pytest.param(STATE, lambda state: ["a"] * 5, id="text-state"),
        pytest.param(CAMERA, lambda image: image[:48], id="aspect-ratio"),
    ],
)
def test_invalid_observation_error_names_its_key(agent, make_observation, key, corrupt_value):
    observation = make_observation()
    observation[key] = corrupt_value(observation[key])
    with pytest.raises(ObservationError, match=key):
        agent.episode().act(observation)


@pytest.mark.parametrize(("to_demo_units", "to_other_units"), [(np.array, np.radians), (np.radians, np.array)])
def test_mixing_radians_and_degrees_raises(to_demo_units, to_other_units):
    lower_bounds = [-40, -100, 20, 30, -60, 0]
    upper_bounds = [40, 20, 100, 90, 10, 40]
    degrees = np.random.default_rng(0).uniform(lower_bounds, upper_bounds, (500, 6))
    interface = make_interface(to_demo_units(degrees), degrees)
    for state in degrees[:20]:
        interface.check_units({STATE: to_demo_units(state + 5)})
        with pytest.raises(ObservationError, match="units"):
            interface.check_units({STATE: to_other_units(state)})


@pytest.mark.parametrize(
    ("spec", "state_size", "message"),
    [(GENERIC_SPEC, 33, "at most 32"), (TUNED_SPEC, 3, "robot: new")],
)
def test_unsupported_state_size_raises(spec, state_size, message):
    with pytest.raises(DatasetError, match=message):
        make_interface(np.zeros((100, state_size)), UNIT_VALUES, spec)


def test_demos_on_the_base_scale_are_no_mismatch():
    assert find_robot_mismatch(TUNED_SPEC, UNIT_VALUES, UNIT_VALUES) is None
    assert find_robot_mismatch(TUNED_SPEC, np.zeros((100, 2)), UNIT_VALUES) is None


@pytest.mark.parametrize(
    ("spec", "actions", "reason"),
    [
        (GENERIC_SPEC, UNIT_VALUES, "no statistics"),
        (TUNED_SPEC, UNIT_VALUES[:, :1], "action has 1 dimensions"),
        (TUNED_SPEC, UNIT_VALUES + 10, "action is on another scale"),
        (TUNED_SPEC, UNIT_VALUES * 10, "action is on another scale"),
        (TUNED_SPEC, UNIT_VALUES / 10, "action is on another scale"),
    ],
)
def test_robot_mismatch_states_its_reason(spec, actions, reason):
    assert reason in find_robot_mismatch(spec, UNIT_VALUES, actions)


def test_tuned_base_keeps_its_statistics(agent):
    assert agent.interface.state == agent.backbone.spec.state_scale
    assert agent.interface.action == agent.backbone.spec.action_scale


@pytest.mark.parametrize(("base_name", "removed_prefix"), [("pi0-nano", "action."), ("pi05-nano", "action.q")])
def test_missing_statistics_are_computed_from_the_demos(base_name, removed_prefix, tiny_dataset, tmp_path):
    base = copy_base(base_name, tmp_path / "base")
    (statistics_path,) = base.glob("policy_preprocessor_*")
    statistics = load_file(statistics_path)
    remaining_statistics = {key: value for key, value in statistics.items() if not key.startswith(removed_prefix)}
    statistics_path.write_bytes(save(remaining_statistics))

    agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    normalizer = agent.interface.action
    assert normalizer != gpl.load(base_name).interface.action
    assert normalizer.spread[GRIPPER_INDEX] == pytest.approx(1, abs=0.1)  # The gripper's command is ±1.


def test_episode_acts_on_a_state_from_several_keys(agent, make_observation):
    observation = make_observation()
    expected_action = agent.episode(0).act(observation)
    state = observation.pop(STATE)
    observation |= {"joint_position": state[:GRIPPER_INDEX], "gripper_position": state[GRIPPER_INDEX]}
    np.testing.assert_array_equal(agent.episode(0).act(observation), expected_action)


def test_suggested_options_fit_a_three_camera_dataset_and_store_its_limits(shared_data):
    dataset = shared_data / "so101-handover"
    with pytest.raises(ObservationError) as error:
        FitJob(open_base("pi0-nano"), dataset)
    rename = dict(re.findall(r"--rename (\S+)=(\S*)", str(error.value)))
    interface = FitJob(open_base("pi0-nano"), dataset, {"rename": rename}).interface
    stored_interface = RobotInterface.model_validate_json(interface.model_dump_json())
    assert stored_interface.used_cameras == {"observation.images.top": CAMERA}
    assert stored_interface.image_formats[CAMERA].width == 640
    assert len(stored_interface.action_extremes.max_offsets) == 12
