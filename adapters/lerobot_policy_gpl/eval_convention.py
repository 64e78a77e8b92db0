"""The convention of the policy that `lerobot-eval` is about to load.

LeRobot gives an env's config no access to the policy's, so this module reads and extends the command line.
"""

import json
import logging
import sys
from dataclasses import replace

from lerobot.configs import parser

from gpl.data.robot import RobotInterface
from gpl.errors import CheckpointError
from gpl.runs.manifest import MANIFEST_FILE, Manifest
from gpl.task import EnvFactory
from lerobot_policy_gpl.api.load import find_base
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint, resolve_source
from lerobot_policy_gpl.convention_selection import (
    AUTO,
    NO_CONVENTION,
    PolicyMetadata,
    log_convention,
    match_convention_name,
    select_convention,
)
from lerobot_policy_gpl.conventions import Convention

logger = logging.getLogger(__name__)


def configure_eval_convention(make_env: EnvFactory, name: str) -> Convention | None:
    """Select and log the convention of `--policy.path`, and append its `--policy.n_action_steps` to `sys.argv`.

    LeRobot reads the `--policy.*` options after it has constructed the env's config.

    Args:
        make_env: Returns a new env of the task.
        name: The value of `--env.convention`.

    Returns:
        The result of `select_convention`.

    Raises:
        Refusal: If `name` does not fit the policy and the task, or the order of the dimensions is ambiguous.
    """
    name = match_convention_name(name)
    policy_path = parser.get_path_arg("policy")
    if policy_path is None or name == NO_CONVENTION or (name == AUTO and not _is_simulator_task(make_env)):
        return None
    try:
        policy = _read_policy_metadata(policy_path)
    except CheckpointError as error:
        if name != AUTO:
            raise
        logger.warning(f"No convention is applied, because GPL cannot read the policy's metadata. {error}")
        return None

    convention = select_convention(policy, make_env, name)
    if convention is not None and parser.parse_arg("rename_map") is not None:
        convention = convention.model_copy(update={"camera_renames": {}})
    if convention is not None and convention.execute is not None:
        sys.argv.append(f"--policy.n_action_steps={convention.execute}")
    log_convention(convention, name, "the policy")
    return convention


def _is_simulator_task(make_env: EnvFactory) -> bool:
    with make_env() as env:
        has_simulator = hasattr(env.unwrapped, "simulator")
    return has_simulator


def _get_policy_option(name: str) -> str | None:
    """Return the value of `--policy.NAME` on the command line, or else in LeRobot's config file."""
    return parser.parse_arg(f"policy.{name}") or parser.parse_arg(name, parser.get_yaml_overrides("policy"))


def _read_policy_metadata(policy_path: str) -> PolicyMetadata:
    location = resolve_source(policy_path, parser.get_pretrained_revision("policy"), kind="run or base")
    directory = location.fetch_files(MANIFEST_FILE, "config.json")
    if (directory / MANIFEST_FILE).exists():
        manifest = Manifest.from_directory(directory)
        saved_config = json.loads((directory / "config.json").read_text(encoding="utf-8-sig"))
        spec = find_base(manifest, _get_policy_option("base")).spec
        policy = PolicyMetadata.from_run(manifest.interface, spec, saved_config.get("n_action_steps") or spec.execute)
    else:
        checkpoint = Checkpoint(policy_path, location.revision)
        interface = RobotInterface.from_base(checkpoint.spec)
        policy = PolicyMetadata.from_stock(interface, checkpoint.config, checkpoint.spec.execute)
        # `lerobot-eval` discards the checkpoint's rename map, so the policy reads the keys of its config.
        policy = replace(policy, camera_keys=checkpoint.spec.slots, camera_renames=checkpoint.spec.renames)
    if _get_policy_option("n_action_steps") is not None:
        policy = replace(policy, default_execute=None)
    return policy
