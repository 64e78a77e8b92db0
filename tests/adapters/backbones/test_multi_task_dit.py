"""The multi-task DiT backbone: parity with stock LeRobot, unsupported options, and a fit."""

import numpy as np
import pytest
import torch
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from safetensors.torch import load_file, save_file

import lerobot_policy_gpl as gpl
from gpl.config import merge_configs
from gpl.data.robot import RobotInterface
from gpl.errors import CheckpointError, ObservationError
from gpl.models.executor import Executor
from gpl.nn import flow
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.fit_job import get_recipe_paths
from support.agents import predict_first_chunk
from support.constants import QUICK_FIT_CONFIG
from support.files import copy_directory, edit_json
from support.small_models import TABLETOP_SIZE, allow_dit_without_diffusers, save_multi_task_dit_base

CAMERAS = ("observation.images.wrist", "observation.images.front")
STATE = "observation.state"
TASKS = ["pick up a cube", "push the red can to the far left, then lift a blue cube"]
PLAN_SIZE = 3


def save_tuned_base(directory, **options):
    """Save a base with two cameras, and different statistics for every feature."""
    statistics = {}
    for camera in CAMERAS:
        statistics[camera] = {"mean": torch.rand(3, 1, 1), "std": 0.2 + torch.rand(3, 1, 1)}
    for key in (STATE, "action"):
        statistics[key] = {"min": -1 - torch.rand(TABLETOP_SIZE), "max": 2 + torch.rand(TABLETOP_SIZE)}
    return save_multi_task_dit_base(directory, CAMERAS, statistics, **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save_tuned_base(tmp_path_factory.mktemp("dit"))


def load_stock_policy(base):
    with allow_dit_without_diffusers():
        return get_policy_class("multi_task_dit").from_pretrained(base, strict=True)


def sample_batch(height=64, width=64):
    batch = {camera: torch.rand(len(TASKS), 3, height, width) for camera in CAMERAS}
    return batch | {STATE: torch.randn(len(TASKS), TABLETOP_SIZE), "task": TASKS}


def split_batch(batch):
    return [{key: values[index] for key, values in batch.items()} for index in range(len(TASKS))]


def predict_stock_actions(base, batch, noise):
    """Return the actions that LeRobot executes from one chunk."""
    policy = load_stock_policy(base)
    preprocessor, postprocessor = make_pre_post_processors(policy.config, pretrained_path=base)
    inputs = preprocessor(dict(batch))
    actions = [postprocessor(policy.select_action(inputs, noise=noise)) for _ in range(policy.config.n_action_steps)]
    return torch.stack(actions, dim=1)


def build_executor(backbone, **options):
    config = merge_configs(*get_recipe_paths("multi_task_dit", new_robot=False), {"executor": options})
    return Executor(backbone, config.executor, PLAN_SIZE, TABLETOP_SIZE)


@torch.no_grad()
@pytest.mark.parametrize(
    ("options", "image_shape"),
    [
        ({}, (64, 80)),
        ({"image_resize_shape": None, "use_separate_rgb_encoder_per_camera": True}, (64, 64)),
        ({"image_resize_shape": (48, 48), "use_rope": False, "use_positional_encoding": True}, (32, 40)),
    ],
)
def test_masked_plan_gives_the_stock_actions(options, image_shape, tmp_path, record_property):
    base = save_tuned_base(tmp_path, **options)
    backbone = Checkpoint(base).load_backbone("cpu")
    spec = backbone.spec
    batch = sample_batch(*image_shape)
    noise = torch.randn(len(TASKS), spec.chunk, spec.max_action)
    expected = predict_stock_actions(base, batch, noise)

    interface = RobotInterface.from_base(spec)
    inputs = interface.read_observations(split_batch(batch))
    prefix = backbone.encode(inputs)
    executor = build_executor(backbone)
    plan = torch.randn(len(TASKS), PLAN_SIZE)

    def compute_max_error(velocity):
        chunks = flow.integrate_velocity(velocity, noise[:, None], spec.denoising_steps)
        actions = interface.action.unnormalize(chunks[:, 0, : spec.execute])
        return (actions - expected).abs().max().item()

    masked_plan_error = compute_max_error(executor.make_velocity(prefix, inputs.state, plan, 0))
    record_property("largest difference", masked_plan_error)
    assert not prefix.context.mask[0].all()
    assert masked_plan_error < 1e-4
    assert compute_max_error(backbone.denoiser(prefix, inputs.state)) < 1e-4
    assert compute_max_error(executor.make_velocity(prefix, inputs.state, plan, 1)) > 1e-3

    padded_prefix = backbone.encode(inputs, backbone.prompt_lengths[-1])
    assert compute_max_error(backbone.denoiser(padded_prefix, inputs.state)) < 1e-4


@pytest.mark.parametrize("strategy", ["beta", "uniform"])
def test_training_times_have_the_stock_distribution(strategy, base):
    sample_count = 20_000
    backbone = Checkpoint(base).load_backbone("cpu")
    policy = load_stock_policy(base)
    backbone.config.timestep_sampling_strategy = strategy
    policy.config.timestep_sampling_strategy = strategy
    times = backbone.training_times(torch.rand(sample_count))
    stock_times = 1 - policy.objective._sample_timesteps(sample_count, "cpu")  # LeRobot's noise is at time 0.
    assert (times.sort().values - stock_times.sort().values).abs().max() < 0.03


@pytest.mark.parametrize(("scope", "precision"), [("lora", "base"), ("projections", "bf16"), ("expert", "bf16")])
def test_every_trained_weight_has_a_gradient_and_none_is_in_clip(scope, precision, base):
    backbone = Checkpoint(base).load_backbone("cpu", precision)
    inputs = RobotInterface.from_base(backbone.spec).read_observations(split_batch(sample_batch()))
    executor = build_executor(backbone, scope=scope, plan_dropout=0)
    for name, weight in executor.weights.items():
        if "lora_B" in name:
            weight.data.normal_(0, 0.1)
    actions = torch.randn(len(TASKS), backbone.spec.chunk, TABLETOP_SIZE)
    plan = torch.randn(len(TASKS), PLAN_SIZE)
    batch = executor.make_batch(inputs.state, plan, actions, torch.ones(actions.shape[:2]), torch.Generator())

    executor.compute_frame_losses(backbone.encode(inputs), batch).sum().backward()

    for name, weight in executor.weights.items():
        assert name.startswith(("projector.", "noise_predictor."))
        assert weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("objective", "diffusion"),
        ("n_obs_steps", 2),
        ("integration_method", "rk4"),
        ("sigma_min", 0.01),
        ("tokenizer_padding_side", "left"),
        ("image_crop_shape", [48, 40]),
    ],
)
def test_unsupported_option_is_refused_by_name(option, value, base, tmp_path):
    edited_base = copy_directory(base, tmp_path / "base")
    edit_json(edited_base / "config.json", lambda config: config.update({option: value}))
    with pytest.raises(CheckpointError, match=option):
        Checkpoint(edited_base)


def test_omitted_objective_is_refused_as_the_default_diffusion(base, tmp_path):
    edited_base = copy_directory(base, tmp_path / "base")
    edit_json(edited_base / "config.json", lambda config: config.pop("objective"))
    with pytest.raises(CheckpointError, match="objective='diffusion'"):
        Checkpoint(edited_base)


def test_missing_camera_is_refused_before_a_fit_and_in_an_episode(base, tiny_dataset, tmp_path):
    with pytest.raises(ObservationError, match=CAMERAS[0]):
        gpl.fit(base, tiny_dataset, tmp_path / "run", config=QUICK_FIT_CONFIG)
    assert not (tmp_path / "run").exists()
    agent = gpl.load(base, rename={CAMERAS[0]: ""})
    with pytest.raises(ObservationError, match=CAMERAS[0]):
        predict_first_chunk(agent, split_batch(sample_batch())[0])


def test_image_smaller_than_the_crop_is_refused_without_a_resize(base, tmp_path):
    edited_base = copy_directory(base, tmp_path / "base")
    edit_json(edited_base / "config.json", lambda config: config.update(image_resize_shape=None))
    with pytest.raises(ObservationError, match="40 × 64"):
        Checkpoint(edited_base).load_backbone("cpu").resize(torch.rand(1, 3, 40, 64))


def test_nested_clip_weight_names_load_and_clip_needs_only_its_config(tmp_path):
    base = save_tuned_base(tmp_path)
    (tmp_path / "clip" / "model.safetensors").unlink()
    weights = {name: weight.clone() for name, weight in load_file(base / "model.safetensors").items()}
    nested_weights = {}
    for name, weight in weights.items():
        name = name.replace("vision_encoder.model.", "vision_encoder.model.vision_model.")
        name = name.replace("text_encoder.text_encoder.", "text_encoder.text_encoder.text_model.")
        nested_weights[name] = weight
    save_file(nested_weights, base / "model.safetensors")
    assert nested_weights.keys() != weights.keys()
    torch.testing.assert_close(dict(Checkpoint(base).load_backbone("cpu").model.state_dict()), weights)


def test_fitted_run_loads_and_its_plan_changes_the_actions(tiny_dataset, tmp_path, make_observation):
    base = save_multi_task_dit_base(tmp_path)
    config = QUICK_FIT_CONFIG | {"views": 1, "head": {"steps": 5, "frames": 32, "estimator": "ridge"}}
    fitted_agent = gpl.fit(base, tiny_dataset, tmp_path / "run", config=config)
    agent = gpl.load(tmp_path / "run")
    observation = make_observation()

    def predict_chunk(mode, guidance):
        return predict_first_chunk(agent.variant(mode, guidance=guidance), observation)

    assert agent.episode(0).act(observation).shape == (TABLETOP_SIZE,)
    expected = predict_first_chunk(fitted_agent, observation)
    np.testing.assert_allclose(predict_first_chunk(agent, observation), expected, atol=1e-5)
    np.testing.assert_allclose(predict_chunk("left", 0), predict_chunk("right", 0), atol=1e-6)
    assert not np.allclose(predict_chunk("left", 1), predict_chunk("right", 1), atol=1e-5)
