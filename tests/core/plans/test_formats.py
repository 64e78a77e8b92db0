"""The plan format registry, and the selection of a format by `FitConfig.plan`."""

import numpy as np
import pytest

import lerobot_policy_gpl as gpl
from gpl.config import FitConfig
from gpl.errors import ConfigError
from gpl.fitting.labelling import Labelling
from gpl.plans import autoencoder
from gpl.plans.formats import PLAN_FORMATS, Format, normalize_format_name, register_plan_format
from support.constants import QUICK_FIT_CONFIG
from support.pick_and_place import make_table


class FinalPose(Format):
    about = "each arm's final pose"

    def __init__(self, table, arms, config):
        last_rows = table.ends[table.episode] - 1
        self.names = [name for arm in arms for name in arm.names]
        self.plans = np.column_stack([arm.pose[last_rows] for arm in arms])


@pytest.fixture(autouse=True)
def register_final_pose(monkeypatch):
    """Register `final-pose`, and restore the registry after the test."""
    monkeypatch.setattr(PLAN_FORMATS, "_components", dict(PLAN_FORMATS._components))
    register_plan_format("final-pose")(FinalPose)


def make_labelling(plan, columns=()):
    table = make_table([{"yaw": 1.0}], episode_count=3, columns=columns)
    return Labelling(table, FitConfig(plan=plan))


@pytest.mark.parametrize("name", ["sketch", "path", "learned", "final-pose"])
def test_registered_formats_meet_the_contract(name, monkeypatch):
    monkeypatch.setattr(autoencoder, "STEP_COUNT", 2)
    labelling = make_labelling(name)
    plan_format = labelling.format
    assert plan_format.plans.shape == (len(labelling.table), len(plan_format.names))
    assert plan_format.plans.dtype == np.float32
    for waypoints in plan_format.waypoints(0):
        assert waypoints.shape[1] == len(labelling.arms[0].names)


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [("Sketch", "sketch"), ("FINAL_POSE", "final-pose"), ("Goal", "Goal"), ("Module:Function", "Module:Function")],
)
def test_only_format_names_are_normalized(name, expected_name):
    assert normalize_format_name(name) == expected_name


def test_format_names_are_case_insensitive_and_column_names_are_not():
    assert make_labelling("Final_Pose").format.about == FinalPose.about
    assert make_labelling("Goal", columns=["Goal"]).format.about == "the column 'Goal'"
    with pytest.raises(ConfigError, match=r"no column 'goal'.*\n.*sketch.*final-pose.*Goal"):
        make_labelling("goal", columns=["Goal"])


@pytest.mark.parametrize(("plan", "column"), [("sketch", "sketch"), ("Sketch", "sketch"), ("Sketch", "Sketch")])
def test_name_of_both_a_format_and_a_column_raises(plan, column):
    with pytest.raises(ConfigError, match="ambiguous"):
        make_labelling(plan, columns=[column])


def test_auto_is_not_affected_by_name_collisions():
    register_plan_format("plan")(FinalPose)
    assert make_labelling("auto", columns=["plan"]).format.about == "the column 'plan'"
    assert "contact sketch" in make_labelling("auto", columns=["sketch"]).format.about


@pytest.mark.parametrize(
    ("corrupt_format", "expected_message"),
    [
        (lambda plan_format: delattr(plan_format, "names"), "sets about, names and plans"),
        (lambda plan_format: plan_format.names.clear(), "1 to 1024 dimensions"),
        (lambda plan_format: plan_format.names.pop(), "shape"),
        (lambda plan_format: plan_format.plans.fill(np.nan), "episode 0, frame 0"),
    ],
)
def test_invalid_factory_result_raises(corrupt_format, expected_message):
    @register_plan_format("invalid")
    def build_invalid_format(table, arms, config):
        plan_format = FinalPose(table, arms, config)
        corrupt_format(plan_format)
        return plan_format

    with pytest.raises(gpl.Refusal, match=expected_message):
        make_labelling("invalid")


@pytest.mark.parametrize("is_reproducible", [True, False])
def test_hash_includes_only_reproducible_plans(is_reproducible, monkeypatch):
    monkeypatch.setattr(FinalPose, "is_reproducible", is_reproducible)
    labelling = make_labelling("final-pose")
    original_hash = labelling.compute_sha256()
    labelling.plans += 1
    assert (labelling.compute_sha256() != original_hash) == is_reproducible


def test_run_of_a_registered_format_loads_without_it(tiny_dataset, tmp_path, make_observation):
    gpl.fit("pi0-nano", tiny_dataset, tmp_path, plan="final-pose", config=QUICK_FIT_CONFIG)
    del PLAN_FORMATS._components["final-pose"]

    agent = gpl.load(tmp_path)
    space = agent.fitted.planner.space
    assert space.about == FinalPose.about
    assert agent.draw(make_observation(), k=3).plans.shape == (3, len(space.names))
