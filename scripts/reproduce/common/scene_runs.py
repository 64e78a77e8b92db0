"""Default runs on scene variants, which the studies of replanning, the alarm and instructions share."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from common.cache import FIRST_TEST_SEED, Episodes
from common.runs import BATCH_SIZE, load_or_fit, record_dataset, run_episodes
from gpl.inference.agent import Agent

DEMO_COUNT = 50
NANO = "pi0-nano"
CONFIGS: dict[str, dict[str, Any]] = {
    "combined": {},
    "sketch": {"plan": "sketch"},
    "ridge": {"head": {"estimator": "ridge"}},
}


class SceneRun(NamedTuple):
    """A fit with seed 0 on `DEMO_COUNT` labelled demos of one task. `config` is a key of `CONFIGS`."""

    base: str
    task: str
    config: str = "combined"

    def __str__(self) -> str:
        return f"{Path(self.base).name} {self.task} {self.config}"

    @property
    def family(self) -> str:
        """The task's name without its variant."""
        return self.task.partition("@")[0]


TEST_RUNS = [
    SceneRun(NANO, "two-cubes@variant5"),
    SceneRun(NANO, "grasp-angle@variant6"),
    # The `plan` column of this task omits the goal, which would then get no keypoint.
    SceneRun(NANO, "pick-or-push@variant7", "sketch"),
    SceneRun(NANO, "sweep@variant8"),
]


@cache
def load_scene_run(run: SceneRun) -> Agent:
    """Return the run's agent, with its default number of denoising steps."""
    agent = load_or_fit(run.base, record_dataset(run.task, DEMO_COUNT), run.config, config=CONFIGS[run.config])
    return agent.variant(denoising_steps=None)


def run_scenes(
    agent: Agent, task: str, scene_count: int, first_seed: int = FIRST_TEST_SEED, **env_options: Any
) -> Episodes:
    """Evaluate on consecutive scenes, which by default are the test scenes."""
    return run_episodes(agent, task, env_options, scene_count, first_seed, batch_size=max(BATCH_SIZE, scene_count // 2))
