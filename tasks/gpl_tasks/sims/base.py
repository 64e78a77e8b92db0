"""What the three simulators' tasks share. Each imports SciPy on first use, since `gpl tasks` loads every class."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from gpl.task import ACTION, PLAN, STATE
from gpl.utils.validation import match_choice
from gpl_tasks.sims.installation import require_simulator

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

SMALL_IMAGE_SIZE = 64
# The change of the target of robosuite's operational space controller (OSC) for an action of 1.
OSC_TRANSLATION_SCALE = 0.05  # meters
OSC_ROTATION_SCALE = 0.5  # radians
OSC_TRANSLATION_GAIN = 1.5  # of the experts

type StepResult = tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]


class SimulatorEnv(gym.Env):
    """The base class of the simulators' tasks.

    With `small` or `image_size`, there is one square camera at reduced quality, which no published checkpoint expects.

    Args:
        shift: One of `shifts`.
        small: Whether to use one camera of `SMALL_IMAGE_SIZE` pixels.
        render_mode: Gymnasium's render mode.
        image_size: The width and height of that one camera, which overrides `small`. With neither, the cameras are
            the benchmark's.

    Attributes:
        simulator: The simulator's key in `PREREQUISITES`.
        cameras: The (height, width) of each image key.
        seen: The latest observation.

    Raises:
        ConfigError: If `shift` is unknown.
        SimulatorError: If the simulator is not installed.
    """

    simulator: str
    fps: int
    cameras: dict[str, tuple[int, int]]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    plan_names: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    shifts: tuple[str, ...] = ()
    task_description = ""
    batch_size = 1  # Each env holds a whole simulator.

    def __init__(
        self, shift: str | None = None, small: bool = False, render_mode: str | None = None, image_size: int = 0
    ) -> None:
        self.shift = None if shift is None else match_choice(shift, self.shifts, "shift")
        require_simulator(self.simulator)
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": self.fps}
        self.image_size = image_size
        if small and not image_size:
            self.image_size = SMALL_IMAGE_SIZE
        if self.image_size:
            self.cameras = {self.first_camera: (self.image_size, self.image_size)}

        image_spaces = [(key, gym.spaces.Box(0, 255, (*size, 3), np.uint8)) for key, size in self.cameras.items()]
        state_space = gym.spaces.Box(-np.inf, np.inf, (len(self.state_names),))
        self.observation_space = gym.spaces.Dict([*image_spaces, (STATE, state_space)])
        self.action_space = gym.spaces.Box(-1, 1, (len(self.action_names),))
        self.feature_names = {
            STATE: list(self.state_names),
            ACTION: list(self.action_names),
            PLAN: list(self.plan_names),
        }

    @property
    def first_camera(self) -> str:
        """The key of the image that `render` returns."""
        return next(iter(self.cameras))

    def render(self) -> Any:
        return self.seen[self.first_camera]

    def _store_observation(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Store and return only the cameras and the state. A policy must not get the simulator's other values."""
        self.seen = {key: observation[key] for key in (*self.cameras, STATE)}
        return dict(self.seen)


def compute_osc_action(
    translation: Float[np.ndarray, "3"], orientation: "Rotation", target_orientation: "Rotation"
) -> Float[np.ndarray, "6"]:
    """Return the action of a robosuite arm that moves the gripper toward a pose.

    The translation and the rotation are each scaled into [-1, 1] as a whole, so that the path is a straight line.

    Args:
        translation: From the gripper to its target, in meters.
        orientation: The gripper's current orientation.
        target_orientation: The orientation to reach.
    """
    rotation_vector = (target_orientation * orientation.inv()).as_rotvec()
    translation_action = OSC_TRANSLATION_GAIN * translation / OSC_TRANSLATION_SCALE
    rotation_action = rotation_vector / OSC_ROTATION_SCALE
    return np.concatenate([_limit_magnitude(translation_action), _limit_magnitude(rotation_action)])


def _limit_magnitude(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.abs(vector).max(), 1)
