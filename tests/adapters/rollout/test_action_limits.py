"""The limits on a robot's actions."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpl.data.robot import RobotInterface
from gpl.data.statistics import ActionExtremes
from gpl.data.table import FrameTable
from gpl.task import ACTION, STATE
from lerobot_policy_gpl.dataset import LeRobotDemos
from lerobot_policy_gpl.rollout.action_limits import ActionLimiter
from lerobot_policy_gpl.rollout.config import GPLStrategyConfig
from support.generic_spec import GENERIC_SPEC

STATE_NAMES = ["speed.vel", "wide.pos", "static.pos"]
ACTION_NAMES = ["wide.pos", "static.pos", "dx"]
SYNTHETIC_TABLE = SimpleNamespace(
    demos=SimpleNamespace(get_dimension_names={STATE: STATE_NAMES, ACTION: ACTION_NAMES}.get),
    state=np.array([[50.0, -10, 3], [-50, 10, 3]]),
    action=np.array([[-8.0, 3, -1], [9, 3, 1]]),
)


def make_limiter(table, has_extremes=True, **options):
    interface = RobotInterface.from_demos(GENERIC_SPEC, ["front"], {}, table.state, table.action)
    if has_extremes:
        interface = interface.model_copy(update={"action_extremes": ActionExtremes.from_table(table)})
    state_names = table.demos.get_dimension_names(STATE)
    action_names = table.demos.get_dimension_names(ACTION)
    return ActionLimiter(interface, state_names, action_names, GPLStrategyConfig(**options).max_step)


@pytest.mark.parametrize("has_extremes", [True, False])
def test_default_limits_clip_no_demonstrated_frame_and_clip_a_jump(shared_data, has_extremes):
    table = FrameTable(LeRobotDemos(shared_data / "so101-handover"))
    names = table.demos.get_dimension_names(ACTION)
    limiter = make_limiter(table, has_extremes)
    for state, action in zip(table.state.tolist(), table.action.tolist(), strict=True):
        named_action = dict(zip(names, action, strict=True))
        assert limiter.clip_action(named_action, dict(zip(names, state, strict=True))) == named_action

    joint_ranges = dict(zip(names, np.ptp(table.state, axis=0), strict=True))
    clipped_action = limiter.clip_action(joint_ranges, dict.fromkeys(names, 0))
    for name in names:
        assert "gripper" in name or clipped_action[name] < 0.65 * joint_ranges[name]


def test_targets_are_limited_by_the_demo_offsets_and_deltas_by_the_demo_range():
    positions = {"wide.pos": 100.0, "static.pos": 3.0}
    action = {"wide.pos": 0.0, "static.pos": 9.0, "dx": 9.0}
    expected_action = {"wide.pos": 97.0, "static.pos": 3.25, "dx": 1.5}
    assert make_limiter(SYNTHETIC_TABLE).clip_action(action, positions) == expected_action


def test_max_step_is_a_fraction_of_the_half_range_and_has_a_lower_bound():
    assert make_limiter(SYNTHETIC_TABLE, max_step=0.5).step_limits == {"wide.pos": 5.0, "static.pos": 0.5}


def test_deltas_of_a_run_without_extremes_are_bounded():
    limiter = make_limiter(SYNTHETIC_TABLE, has_extremes=False)
    clipped_action = limiter.clip_action({"dx": 1000.0}, {"wide.pos": 0, "static.pos": 0})
    assert 1 < clipped_action["dx"] <= 10
