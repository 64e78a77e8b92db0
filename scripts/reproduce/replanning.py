"""The meta-policy against fixed schedules, on test variants, with each task family held out of its training in turn.

Several copies of this script share the work.
"""

from itertools import product
from typing import Any

import lerobot_policy_gpl as library
from common.cache import STUDY_DIRECTORY, Episodes, compute_unless_locked, load_or_compute, make_lock
from common.runs import SHARED_TASKS, get_task_id
from common.scene_runs import (
    NANO,
    TEST_RUNS,
    SceneRun,
    load_scene_run,
    run_scenes,
)
from common.tables import (
    compute_mean_passes,
    compute_success_difference,
    compute_success_rate,
    publish_image,
    publish_section,
)
from gpl.evaluation.meta_comparison import OperatingPoint, list_fixed_schedules
from gpl.inference.agent import Agent
from gpl.replanning.options import BUNDLED_META_POLICY_PATH
from gpl.report.markdown import format_markdown_table
from gpl.report.replanning import plot_trade_off

VARIANT_RUNS = [
    *(SceneRun(NANO, f"{family}@variant{variant}") for variant, family in enumerate(SHARED_TASKS)),
    SceneRun("pi05-nano", "two-cubes@variant4"),
]
# The bundled policy must also serve a run with no keypoints, such as one of format 2.
RIDGE_RUN = SceneRun(NANO, "two-cubes", "ridge")
NO_FAMILY = "none"
HELD_OUT_DECISIONS = 20_000
BUNDLED_DECISIONS = 35_000

DISTURBED = "disturbed"
CALM = "calm"
SCENE_COUNTS = {DISTURBED: 48, CALM: 50}
CHUNK_SIZE = 8

# A policy's name is one of these two, or `REPLAN EXECUTE` for a schedule.
HELD_OUT_POLICY = "held-out"
BUNDLED_POLICY = "bundled"
DEFAULT_SCHEDULE = "once 2"
FIXED_SCHEDULES = [f"{replan} {execute}" for replan, execute in list_fixed_schedules(CHUNK_SIZE)]


def train_meta_policy(held_out_family: str) -> str:
    """Return the path of a policy that is trained on every other family. `NO_FAMILY` gives the one to bundle."""
    path = STUDY_DIRECTORY / "meta" / f"without {held_out_family}.safetensors"
    runs = [run for run in VARIANT_RUNS if run.family != held_out_family]
    decision_count = HELD_OUT_DECISIONS
    if held_out_family == NO_FAMILY:
        runs.append(RIDGE_RUN)
        decision_count = BUNDLED_DECISIONS
    with make_lock(path.name):
        if not path.exists():
            agents = [load_scene_run(run) for run in runs]
            tasks = [get_task_id(run.task) for run in runs]
            library.train_meta(agents, tasks, path, shift=DISTURBED, decisions=decision_count, envs=128)
    return str(path)


def make_agent(run: SceneRun, policy_name: str) -> Agent:
    if policy_name in (HELD_OUT_POLICY, BUNDLED_POLICY):
        held_out_family = run.family if policy_name == HELD_OUT_POLICY else NO_FAMILY
        return load_scene_run(run).variant(replan=f"meta:{train_meta_policy(held_out_family)}")
    rule, execute = policy_name.split()
    return load_scene_run(run).variant(replan=rule, execute=int(execute))


def evaluate_policy(run: SceneRun, policy_name: str, scenes: str) -> Episodes:
    agent = make_agent(run, policy_name)
    env_options: dict[str, Any] = {"shift": DISTURBED} if scenes == DISTURBED else {}
    return run_scenes(agent, run.task, SCENE_COUNTS[scenes], **env_options)


def load_results(runs: list[SceneRun], policy_name: str, scenes: str) -> Episodes:
    episodes = []
    for run in runs:
        episodes += load_or_compute(evaluate_policy, run, policy_name, scenes)
    return episodes


def compute_point(episodes: Episodes) -> OperatingPoint:
    return compute_mean_passes(episodes), compute_success_rate(episodes).value


def format_point(episodes: Episodes) -> str:
    passes, success_rate = compute_point(episodes)
    return f"{100 * success_rate:.1f} with {passes:.1f}"


def select_best(runs: list[SceneRun], policy_names: list[str], scenes: str) -> tuple[str, Episodes]:
    """Return the policy that succeeds most on the test scenes, and of several the one with the fewest passes."""
    results = {name: load_results(runs, name, scenes) for name in policy_names}
    points = {name: compute_point(episodes) for name, episodes in results.items()}
    best_name = max(points, key=lambda name: (points[name][1], -points[name][0]))
    return best_name, results[best_name]


def build_comparison_row(label: str, runs: list[SceneRun], policy_name: str) -> list[Any]:
    disturbed = load_results(runs, policy_name, DISTURBED)
    best_name, best = select_best(runs, FIXED_SCHEDULES, DISTURBED)
    pass_reduction = 1 - compute_mean_passes(disturbed) / compute_mean_passes(best)
    calm = load_results(runs, policy_name, CALM)
    calm_default = load_results(runs, DEFAULT_SCHEDULE, CALM)
    return [
        label,
        format_point(disturbed),
        f"`{best_name}`: {format_point(best)}",
        compute_success_difference(disturbed, best),
        f"{pass_reduction:.0%}",
        format_point(calm),
        compute_success_difference(calm, calm_default),
    ]


def format_comparison_table() -> str:
    rows = [build_comparison_row(f"`{run.family}` held out", [run], HELD_OUT_POLICY) for run in TEST_RUNS]
    rows.append(build_comparison_row("**Those, pooled**", TEST_RUNS, HELD_OUT_POLICY))
    rows.append(build_comparison_row("**The bundled policy**", TEST_RUNS, BUNDLED_POLICY))
    header = [
        f"`{NANO}`",
        "Disturbed: success, passes",
        "Best fixed schedule",
        "Meta minus best",
        "Fewer passes",
        "Calm: success, passes",
        f"Meta minus `{DEFAULT_SCHEDULE}`",
    ]
    return format_markdown_table(header, rows)


def share_work() -> None:
    """Compute every result that no other copy of this script is computing."""
    for family in (*SHARED_TASKS, NO_FAMILY):
        compute_unless_locked(train_meta_policy, family)
    cases = [*product(FIXED_SCHEDULES, [DISTURBED]), (DEFAULT_SCHEDULE, CALM)]
    cases += product([HELD_OUT_POLICY, BUNDLED_POLICY], [DISTURBED, CALM])
    for (policy_name, scenes), run in product(cases, TEST_RUNS):
        compute_unless_locked(evaluate_policy, run, policy_name, scenes)


def main() -> None:
    share_work()
    schedule_points = [compute_point(load_results(TEST_RUNS, name, DISTURBED)) for name in FIXED_SCHEDULES]
    policy_points = {
        "With the family held out": compute_point(load_results(TEST_RUNS, HELD_OUT_POLICY, DISTURBED)),
        "The bundled policy": compute_point(load_results(TEST_RUNS, BUNDLED_POLICY, DISTURBED)),
    }
    plot = plot_trade_off(schedule_points, policy_points, f"Success against backbone passes, on {NANO}")
    publish_section("replanning", publish_image("replanning", plot), format_comparison_table())
    print(f"To bundle the policy, copy {train_meta_policy(NO_FAMILY)} to {BUNDLED_META_POLICY_PATH}.")


if __name__ == "__main__":
    main()
