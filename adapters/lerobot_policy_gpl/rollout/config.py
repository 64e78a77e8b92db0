"""The `--strategy.*` options."""

from dataclasses import dataclass
from typing import ClassVar

from lerobot.rollout.configs import RolloutStrategyConfig

from gpl.utils.validation import check_minimum
from lerobot_policy_gpl.access import LOOPBACK_HOST

MIN_POSITIVE_VALUE = 1e-3


@RolloutStrategyConfig.register_subclass("gpl")
@dataclass
class GPLStrategyConfig(RolloutStrategyConfig):
    """The options of `--strategy.type=gpl`.

    Attributes:
        outcomes: The path of the outcome file.
        episodes: The number of episodes, or 0 for no limit.
        episode_s: The timeout of an episode, in seconds.
        attended: Whether an operator starts each episode, from the terminal or the console.
        mark: The source of outcomes: `auto`, `operator`, `simulator`, a reward classifier's directory or Hub id, or
            `module:function`.
        reset_hook: A `module:function` that is called with the robot between episodes.
        max_step: The maximum distance from a joint to its target, as a fraction of half its range in the demos.
            None derives each joint's limit from its largest distance in the demos.
        frozen_s: The seconds for which a camera's image may stay identical while the robot moves.
        failures: The number of consecutive failures that stops an unattended run.
        record: The directory of a LeRobot dataset to append each episode to.
        console: Whether to serve the web console.
        console_host: The console's address. Any but loopback requires a token in the environment variable GPL_TOKEN.
        console_port: The console's port. 0 selects a free one.
    """

    supports_sim_robot: ClassVar[bool] = True

    outcomes: str = "outcomes.db"
    episodes: int = 0
    episode_s: float = 60.0
    attended: bool = True
    mark: str = "auto"
    reset_hook: str | None = None
    max_step: float | None = None
    frozen_s: float = 1.0
    failures: int = 10
    record: str | None = None
    console: bool = False
    console_host: str = LOOPBACK_HOST
    console_port: int = 8080

    def __post_init__(self) -> None:
        check_minimum(0, episodes=self.episodes)
        check_minimum(1, failures=self.failures)
        check_minimum(MIN_POSITIVE_VALUE, episode_s=self.episode_s, frozen_s=self.frozen_s)
        if self.max_step is not None:
            check_minimum(MIN_POSITIVE_VALUE, max_step=self.max_step)
