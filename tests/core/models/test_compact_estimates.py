"""Task-specific estimates beyond the planner's memory budget."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

import lerobot_policy_gpl as gpl
from gpl.config import HeadConfig
from gpl.models import estimator
from gpl.models.estimator import EstimatorLayout, PlanEstimator, limit_group_memory
from gpl.models.keypoints import MAX_KEYPOINTS
from gpl.models.planner import Planner
from gpl.plans.formats import PrecomputedFormat
from gpl.plans.space import PlanSpace
from support.constants import QUICK_FIT_CONFIG
from support.datasets import edit_frames
from support.files import copy_directory, edit_json

TASKS = ["pick up the left cube", "pick up the right cube"]


def test_planner_of_40_tasks_at_the_size_of_pi0_is_under_100_mb():
    plan_format = PrecomputedFormat("a test", [f"plan[{index}]" for index in range(108)], np.eye(108))
    segments = np.array([(task, mode) for task in range(40) for mode in range(3)] * 10)
    backbone = SimpleNamespace(context_width=2048, patches=256)
    interface = SimpleNamespace(used_cameras=range(3), state=range(14), action=range(14))
    space = PlanSpace.from_format(plan_format, ["a", "b", "c"], list(map(str, range(40))), segments)
    space = limit_group_memory(space, backbone, camera_count=3)
    planner = Planner(HeadConfig(), space, backbone, interface)
    layout = EstimatorLayout(keypoint_cameras=(0,) * MAX_KEYPOINTS, episode_count=2000, is_new_scene=True)
    planner.estimator = PlanEstimator(layout, space, backbone, state_size=14)

    byte_count = sum(tensor.nbytes for tensor in planner.state_dict().values())
    assert len(space.groups) == 123
    assert byte_count < 100e6


def test_compact_estimates_follow_their_tasks_in_a_loaded_run(dataset, tmp_path, monkeypatch, make_observation):
    root = tmp_path / "demos"
    copy_directory(dataset, root)
    episodes = pd.read_parquet(root / "data", columns=["episode_index"])["episode_index"].to_numpy()
    edit_frames(root, "task_index", lambda _: episodes % 2)
    pd.DataFrame({"task_index": [0, 1]}, index=TASKS).to_parquet(root / "meta/tasks.parquet")
    edit_json(root / "meta/info.json", lambda info: info.update(total_tasks=2))
    monkeypatch.setattr(estimator, "MAX_FULL_GROUP_BYTES", 0)
    config = QUICK_FIT_CONFIG | {"episodes": list(range(20)), "head": {"steps": 20, "frames": 100}}
    gpl.fit("pi0-nano", root, tmp_path / "run", config=config, names={"left": "any", "right": "any"})

    agent = gpl.load(tmp_path / "run")
    planner = agent.fitted.planner
    assert len(planner.slopes) == 1
    assert planner.estimate_of[:2, 0].tolist() == [1, 2]
    left_x, right_x = (agent.draw(make_observation() | {"task": task}, 8, seed=0).plans[:, 0].mean() for task in TASKS)
    assert left_x < -0.04
    assert right_x > 0.04
