"""The tasks. Importing this package registers each under the Gymnasium id `gpl/NAME` or `gpl-SIMULATOR/NAME`."""

import gymnasium as gym

from gpl.utils.osmesa import preload_triton

preload_triton()

TABLETOP_STEP_LIMITS = {
    "two-cubes": 40,
    "grasp-angle": 40,
    "pick-or-push": 60,
    "sweep": 60,
    "ordering": 60,
    "maze": 40,
}
TWO_CUBES_VARIANTS = ("one-side", "one-cube", "other-robot")
SCARA_STEP_LIMIT = 50
AVOIDING_STEP_LIMIT = 60
WHEN_TO_PLAN_ENVS = ("box-push", "door-key", "fetch", "maze", "navigation")

LIBERO_TASK_COUNTS = {"spatial": 10, "object": 10, "goal": 10, "10": 10, "90": 90}
LIBERO_STEP_LIMITS = {"spatial": 280, "object": 280, "goal": 300, "10": 520, "90": 400}
TWO_BOWLS_STEP_LIMIT = 100

WIDOWX_TASKS = ("two-cubes", "grasp-angle", "pick-or-push", "sweep", "hidden-spoon")
WIDOWX_STEP_LIMIT = 40
SIMPLER_STEP_LIMITS = {
    "carrot-on-plate": 60,
    "spoon-on-towel": 60,
    "stack-cube": 60,
    "eggplant-in-basket": 120,
}

SUITES: dict[str, list[str]] = {}
"""The names of the stock tasks in each suite."""


def _format_class_name(task_name: str) -> str:
    """Return `TwoCubes` for `two-cubes`."""
    return task_name.title().replace("-", "")


def _format_entry_point(package: str, task_name: str) -> str:
    """Return `PACKAGE.two_cubes:TwoCubes` for `two-cubes`."""
    module_name = task_name.replace("-", "_")
    return f"{package}.{module_name}:{_format_class_name(task_name)}"


def _register_bundled_tasks() -> None:
    for name, step_limit in TABLETOP_STEP_LIMITS.items():
        entry_point = _format_entry_point("gpl_tasks", name)
        gym.register(f"gpl/{name}", entry_point, max_episode_steps=step_limit)
    for name in TWO_CUBES_VARIANTS:
        entry_point = f"gpl_tasks.variants:{_format_class_name(name)}"
        gym.register(f"gpl-variant/{name}", entry_point, max_episode_steps=TABLETOP_STEP_LIMITS["two-cubes"])
    four_cubes_limit = TABLETOP_STEP_LIMITS["two-cubes"]
    gym.register("gpl-variant/four-cubes", "gpl_tasks.four_cubes:FourCubes", max_episode_steps=four_cubes_limit)
    gym.register("gpl-variant/scara", "gpl_tasks.scara:Scara", max_episode_steps=SCARA_STEP_LIMIT)
    gym.register("gpl/avoiding", "gpl_tasks.avoiding:Avoiding", max_episode_steps=AVOIDING_STEP_LIMIT)


def _register_when_to_plan_envs() -> None:
    for name in WHEN_TO_PLAN_ENVS:
        task_class = _format_entry_point("gpl_tasks.when_to_plan", name)
        gym.register(f"gpl-when-to-plan/{name}", "gpl_tasks.when_to_plan.world:World", kwargs={"kind": task_class})


def _register_simulator_task(
    name: str, entry_point: str, step_limit: int | None, suite: str | None = None, **options: object
) -> None:
    """Register `gpl-NAME`, with an `entry_point` relative to `gpl_tasks.sims`. Only a stock task has a `suite`."""
    gym.register(
        f"gpl-{name}",
        f"gpl_tasks.sims.{entry_point}",
        max_episode_steps=step_limit,
        disable_env_checker=True,
        kwargs=options,
    )
    if suite is not None:
        SUITES.setdefault(suite, []).append(name)


def _register_libero_tasks() -> None:
    _register_simulator_task("libero/two-bowls", "libero:TwoBowls", TWO_BOWLS_STEP_LIMIT)
    for suite_name, task_count in LIBERO_TASK_COUNTS.items():
        for index in range(task_count):
            _register_simulator_task(
                f"libero/{suite_name}-{index}",
                "libero:Libero",
                LIBERO_STEP_LIMITS[suite_name],
                suite=f"libero/{suite_name}",
                suite_name=suite_name,
                index=index,
            )


def _register_simpler_tasks() -> None:
    for name in WIDOWX_TASKS:
        entry_point = f"simpler.tasks:{_format_class_name(name)}"
        _register_simulator_task(f"simpler/{name}", entry_point, WIDOWX_STEP_LIMIT)
    for name, step_limit in SIMPLER_STEP_LIMITS.items():
        _register_simulator_task(f"simpler/{name}", "simpler.env:Simpler", step_limit, "simpler/bridge", task=name)


def _register_robocasa_tasks() -> None:
    # The env server enforces the step limits. `stock` is any of RoboCasa's tasks, selected by the option `task`.
    _register_simulator_task("robocasa/two-drawers", "robocasa:TwoDrawers", step_limit=None)
    _register_simulator_task("robocasa/stock", "robocasa:RoboCasa", step_limit=None)


_register_bundled_tasks()
_register_when_to_plan_envs()
_register_libero_tasks()
_register_simpler_tasks()
_register_robocasa_tasks()
