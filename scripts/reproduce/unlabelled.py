"""Demos with no labels: the modes that are found, following them, a new robot, and redundancy. All fits take seed 0."""

from collections import Counter

import numpy as np

import lerobot_policy_gpl as library
from common.cache import FIRST_TEST_SEED, Episodes, load_or_compute
from common.runs import BASES, load_or_fit, make_task_factory, record_dataset, run_test_episodes, tag_episodes
from common.tables import compute_follow_rate, group_episodes, publish_section
from gpl.report.markdown import format_markdown_table
from gpl.rollout import add_task_text
from lerobot_policy_gpl.dataset import LeRobotDemos

FEW_DEMOS = 25
MANY_DEMOS = 120
EPISODES_PER_MODE = 100
SAMPLED_SCENE_COUNT = 200


def count_true_modes(task: str, demo_count: int) -> dict[str, Counter[str]]:
    """Return, for each cluster that is found without labels, how many of its demos took each cube."""
    labelled_demos = LeRobotDemos(record_dataset(task, demo_count))
    is_first_frame = labelled_demos.get_column("frame_index") == 0
    true_modes = labelled_demos.get_column("mode")[is_first_frame]
    clusters = library.inspect(record_dataset(task, demo_count, has_labels=False)).tasks[0].modes
    return {cluster: Counter(true_modes[episodes].tolist()) for cluster, episodes in clusters.items()}


def find_majority_modes(task: str, demo_count: int) -> dict[str, str]:
    return {cluster: counts.most_common(1)[0][0] for cluster, counts in count_true_modes(task, demo_count).items()}


def describe_clusters(task: str, demo_count: int) -> str:
    clusters = count_true_modes(task, demo_count)
    purity = sum(max(counts.values()) for counts in clusters.values()) / demo_count
    return f"{len(clusters)}, {purity:.0%} pure"


def evaluate_clusters(base: str, task: str, demo_count: int, plan_format: str) -> Episodes:
    """A request for a cluster should lift the cube that most of its demos took."""
    agent = load_or_fit(base, record_dataset(task, demo_count, has_labels=False), plan_format, plan=plan_format)
    episodes = []
    for cluster, true_mode in find_majority_modes(task, demo_count).items():
        results = run_test_episodes(agent.variant(cluster), task, EPISODES_PER_MODE, 0)
        episodes += tag_episodes(results, requested_mode=true_mode)
    return episodes


def describe_redundancy(task: str) -> str:
    dataset = record_dataset(task, MANY_DEMOS, has_labels=False)
    return " and ".join(f"{library.inspect(dataset, base=base).redundancy:.2f}" for base in (None, "pi0-nano"))


def describe_one_sided_samples() -> str:
    """Return the fraction of the sampled plans that take the only cube in the scene."""
    agent = load_or_fit("pi0-nano", record_dataset("one-side", MANY_DEMOS, has_labels=False), "auto", steps=1)
    true_modes = find_majority_modes("one-side", MANY_DEMOS)
    is_correct = []
    with make_task_factory("one-side")() as env:
        for seed in range(FIRST_TEST_SEED, FIRST_TEST_SEED + SAMPLED_SCENE_COUNT):
            observation, _ = env.reset(seed=seed)
            draws = agent.draw(add_task_text(env, observation), seed=seed)
            is_correct += [true_modes[cluster] == env.get_wrapper_attr("present") for cluster in draws.modes]
    return f"{np.mean(is_correct):.1%} of {len(is_correct):,}"


def format_following_table() -> str:
    cases = []
    for demo_count in (FEW_DEMOS, MANY_DEMOS):
        cases += [("pi0-nano", "two-cubes", demo_count, plan_format) for plan_format in ("sketch", "learned")]
    cases += [(base, "other-robot", MANY_DEMOS, "auto") for base in BASES]
    rows = []
    for base, task, demo_count, plan_format in cases:
        episodes = load_or_compute(evaluate_clusters, base, task, demo_count, plan_format)
        groups = group_episodes(episodes, "requested_mode")
        rates = [compute_follow_rate(groups[mode]) for mode in ("left", "right")]
        clusters = load_or_compute(describe_clusters, task, demo_count)
        rows.append([f"`{base}`", f"`{task}`", demo_count, plan_format, clusters, *rates])
    return format_markdown_table(["Backbone", "Task", "Demos", "Plan", "Modes found", "Left", "Right"], rows)


def format_control_table() -> str:
    rows = []
    for demo_count in (FEW_DEMOS, MANY_DEMOS):
        label = f"Modes found in {demo_count} demos of `one-cube`"
        rows.append([label, load_or_compute(describe_clusters, "one-cube", demo_count)])
    for task in ("two-cubes", "one-side"):
        label = f"Redundancy of `{task}`, from pixels and from `pi0-nano`"
        rows.append([label, load_or_compute(describe_redundancy, task)])
    label = "Unsteered samples in `one-side` that take the cube that is there"
    rows.append([label, load_or_compute(describe_one_sided_samples)])
    return format_markdown_table(["Measurement", "Result"], rows)


if __name__ == "__main__":
    publish_section("unlabelled", format_following_table(), format_control_table())
