"""The registry of backbone families, as another package uses it."""

import sys
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig

import lerobot_policy_gpl as gpl
from gpl.config import merge_configs
from gpl.errors import CheckpointError, ConfigError
from lerobot_policy_gpl.backbones.base import LeRobotBackbone
from lerobot_policy_gpl.backbones.bases import get_license_terms, open_base
from lerobot_policy_gpl.backbones.build import FAMILIES, get_family, register_backbone
from lerobot_policy_gpl.backbones.nano import PI0NanoConfig
from lerobot_policy_gpl.backbones.pi import Pi0Nano
from lerobot_policy_gpl.fit_job import get_recipe_paths
from support.agents import predict_first_chunk
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.files import copy_base, edit_json
from support.small_models import save_weights
from support.toy_plugin import ToyBackbone, ToyConfig, ToyModel

FIT_CONFIG = QUICK_FIT_CONFIG | {"head": {"steps": 5, "frames": 32, "estimator": "ridge"}}


@PreTrainedConfig.register_subclass("my_pi0")
@dataclass
class MyPi0Config(PI0NanoConfig):
    pass


@pytest.fixture(autouse=True)
def isolate_registry():
    """Make the registry read the entry points again, and undo each test's registrations."""
    with patch.dict(vars(FAMILIES), _components=dict(FAMILIES._components)):
        vars(FAMILIES).pop("_entry_points", None)
        yield


@pytest.fixture
def install_entry_point(tmp_path, monkeypatch):
    """Return a function that makes a distribution with one entry point in `gpl.backbones` importable."""

    def write_distribution(name, target):
        metadata_directory = tmp_path / "site-packages" / "plugin-1.0.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[gpl.backbones]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(metadata_directory.parent)

    return write_distribution


@pytest.fixture
def toy_base(tmp_path):
    """A checkpoint of the toy policy, with the statistics and the tokenizer of pi0-nano."""
    base = copy_base("pi0-nano", tmp_path / "toy")
    cameras = {CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 64, 64))}
    config = ToyConfig(device="cpu", input_features=cameras, chunk_size=16, n_action_steps=16)
    config.save_pretrained(base)
    save_weights(ToyModel(config), base)

    def remove_newline_step(pipeline):
        pipeline["steps"] = [step for step in pipeline["steps"] if step["registry_name"] != "pi0_new_line_processor"]

    edit_json(base / "policy_preprocessor.json", remove_newline_step)
    return base


def copy_base_with_type(policy_type, directory):
    base = copy_base("pi0-nano", directory)
    edit_json(base / "config.json", lambda config: config.update(type=policy_type))
    return base


def test_registered_subclass_of_a_bundled_family_fits_with_its_recipe(tiny_dataset, tmp_path, make_observation):
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text("views: 1\nexecutor: {lora_rank: 3}")

    @register_backbone("my_pi0")
    class MyPi0(Pi0Nano):
        default_recipe = recipe_path

    base = copy_base_with_type("my_pi0", tmp_path / "base")
    gpl.fit(base, tiny_dataset, tmp_path / "run", config=FIT_CONFIG)
    agent = gpl.load(tmp_path / "run")

    assert type(agent.backbone) is MyPi0
    assert agent.fitted.manifest.config.executor.lora_rank == 3
    assert agent.episode(0).act(make_observation()).shape == (5,)


def test_entry_point_plugin_works_in_the_fit_and_eval_commands(
    install_entry_point, toy_base, tiny_dataset, tmp_path, run_cli, make_observation
):
    install_entry_point("toy", "support.toy_plugin:ToyBackbone")
    run = tmp_path / "run"
    config_path = tmp_path / "config.yaml"
    config_path.write_text(str(FIT_CONFIG))

    fit_arguments = ("--base", toy_base, "--dataset", tiny_dataset, "--out", run, "--config", config_path)
    exit_code, _, stderr = run_cli("fit", *fit_arguments)
    assert exit_code == 0, stderr
    assert "toy_recipe.yaml" in stderr
    exit_code, _, stderr = run_cli("eval", run, "--task", "two-cubes", "--episodes", 1, "--steer", "left")
    assert exit_code == 0, stderr

    agent = gpl.load(run)
    left_chunk = predict_first_chunk(agent.variant("left"), make_observation())
    right_chunk = predict_first_chunk(agent.variant("right"), make_observation())
    assert not np.allclose(left_chunk, right_chunk)


def test_type_is_refused_until_it_is_registered(toy_base):
    with pytest.raises(CheckpointError, match=r"type 'toy'(?s:.*)gpl\.backbones"):
        open_base(toy_base)
    register_backbone("toy")(ToyBackbone)
    assert open_base(toy_base).spec.chunk == 16


@pytest.mark.parametrize("policy_type", ["named_module", "named_module:Backbone", "named_module.Backbone", ["pi0"]])
def test_type_in_config_json_is_never_imported(policy_type, tmp_path, monkeypatch):
    (tmp_path / "named_module.py").write_text("Backbone = None")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CheckpointError, match="is a policy of type"):
        gpl.load(copy_base_with_type(policy_type, tmp_path / "base"))
    assert "named_module" not in sys.modules


def test_broken_entry_point_affects_only_its_type(install_entry_point, toy_base):
    install_entry_point("toy", "support.toy_plugin:MissingBackbone")
    assert open_base("pi0-nano").kind == "pi0_nano"
    with pytest.raises(ConfigError, match="Cannot import the backbone 'toy'"):
        open_base(toy_base)


def test_type_without_a_lerobot_config_class_is_refused(tmp_path):
    register_backbone("unconfigured")(ToyBackbone)
    with pytest.raises(CheckpointError, match="no config class for the type 'unconfigured'"):
        open_base(copy_base_with_type("unconfigured", tmp_path / "base"))


def test_incomplete_backbone_is_refused_with_its_missing_members():
    @register_backbone("incomplete")
    class Incomplete(LeRobotBackbone):
        pass

    register_backbone("unrelated")(dict)
    with pytest.raises(ConfigError, match="default_recipe, weight_groups, build_spec, denoiser, prefix_cache, resize"):
        get_family("incomplete")
    with pytest.raises(ConfigError, match="must be a subclass of LeRobotBackbone"):
        get_family("unrelated")


@pytest.mark.parametrize(
    ("kind", "recipe_names", "license_identifier"),
    [
        ("pi0", ["pi0", "new-robot"], "gemma"),
        ("pi05", ["pi05", "new-robot"], "gemma"),
        ("smolvla", ["smolvla", "new-robot"], "other"),
        ("multi_task_dit", ["multi_task_dit", "new-robot"], "other"),
        ("pi0_nano", ["nano", "nano-new-robot"], "apache-2.0"),
        ("pi05_nano", ["nano", "nano-new-robot"], "apache-2.0"),
        ("encoder", ["encoder"], "other"),
    ],
)
def test_bundled_kind_has_valid_recipes_and_license_terms(kind, recipe_names, license_identifier):
    recipe_paths = get_recipe_paths(kind, new_robot=True)
    merge_configs(*recipe_paths)
    assert [path.stem for path in recipe_paths] == recipe_names
    assert get_recipe_paths(kind, new_robot=False) == recipe_paths[:1]
    assert get_license_terms(kind).identifier == license_identifier


def test_kind_whose_plugin_is_not_installed_has_generic_license_terms():
    assert get_license_terms("toy").identifier == "other"
