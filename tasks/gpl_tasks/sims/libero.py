"""LIBERO, on LeRobot's backend: its stock tasks, and a choice of two bowls. Lengths are in meters."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from jaxtyping import Float

from gpl.task import STATE
from gpl_tasks.robosuite_envs.rendering import make_context_current, reduce_render_quality, release_renderer
from gpl_tasks.sims.base import SimulatorEnv, StepResult, compute_osc_action
from gpl_tasks.sims.installation import disable_stdin

SEED_LIMIT = 2**32
# Indices into the state.
GRIPPER_POSITION = slice(0, 3)
GRIPPER_ROTATION_VECTOR = slice(3, 6)
FINGER_POSITIONS = slice(6, 8)

BOWL_NAMES = {"left": "akita_black_bowl_1", "right": "akita_black_bowl_2"}
SUCCESS_HEIGHT = 0.05
MIN_DISPLACEMENT = 0.003  # for a bowl to count as moved

GRASP_OFFSETS = {  # from a bowl's base to its rim
    "left": np.array([0, -0.05, 0.03]),
    "right": np.array([0, 0.05, 0.03]),
}
TOP_DOWN_ROTATION_VECTOR = (np.pi, 0, 0)
LIFT_TRANSLATION = (0, 0, 0.05)
HOVER_HEIGHT = 0.06
# The hover height ramps up over this horizontal distance, starting at this fraction of it.
HOVER_RAMP_LENGTH = 0.03
HOVER_RAMP_START = 0.6
START_CLOSING_TOLERANCE = 0.015
KEEP_CLOSING_TOLERANCE = 0.035
# Thresholds of the finger gap.
CLOSING_GAP = 0.07
MIN_DESCENT_GAP = 0.05
MAX_GRASP_GAP = 0.025
MISSED_GRASP_GAP = 0.002


class Libero(SimulatorEnv):
    """A stock task. Seed s selects its initial state s mod 50, and an episode ends at its first success.

    Args:
        suite_name: The suite's name without `libero_`, such as `spatial`.
        index: The task's index in the suite.
        options: The arguments of `SimulatorEnv`.
    """

    simulator = "libero"
    fps = 20
    cameras = dict.fromkeys(("observation.images.image", "observation.images.image2"), (256, 256))
    state_names = ("x", "y", "z", "axis_angle.x", "axis_angle.y", "axis_angle.z", "gripper.left", "gripper.right")
    action_names = ("dx", "dy", "dz", "drx", "dry", "drz", "gripper")

    def __init__(self, suite_name: str = "", index: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.suite_name = suite_name
        self.task_index = index
        self.backend: Any = None

    @property
    def world(self) -> Any:
        """The robosuite env, for experts and judges."""
        return self.backend._env.env

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(SEED_LIMIT)) if seed is None else seed % SEED_LIMIT
        if self.backend is None:
            self._start_backend()
        make_context_current(self.world)
        if self.backend.hard_reset:
            release_renderer(self.world)
        self.world.robots[0].gripper.current_action = np.zeros(1)  # A soft reset would keep the previous episode's.
        self.task_description = self.backend.task_description
        self.backend.init_state_id = seed
        raw_observation, _ = self.backend.reset(seed)
        if self.image_size:
            reduce_render_quality(self.world, "agentview", self.image_size)
            raw_observation = self.backend._format_raw_obs(self.world._get_observations(force_update=True))
        self.scene_index = seed % len(self.backend._init_states) if self.backend.init_states else seed
        return self._convert_observation(raw_observation), {}

    def step(self, action: np.ndarray) -> StepResult:
        make_context_current(self.world)
        raw_observation, *_, backend_info = self.backend.step(np.asarray(action, float))
        observation = self._convert_observation(raw_observation)
        info = self._evaluate_step(backend_info)
        info["scene"] = self.scene_index
        is_success = info["is_success"]
        return observation, float(is_success), is_success, False, info

    def close(self) -> None:
        if self.backend is not None and self.backend._env is not None:
            release_renderer(self.world)
            self.backend.close()
        self.backend = None

    def _start_backend(self) -> None:
        height, width = self.cameras[self.first_camera]
        with disable_stdin():
            self.backend = self._build_backend(
                obs_type="pixels_agent_pos",
                init_states=False,
                observation_height=height,
                observation_width=width,
            )
            self.backend._ensure_env()

    def _build_backend(self, **options: Any) -> Any:
        """Return LeRobot's `LiberoEnv` for this task, constructed with `options`."""
        from lerobot.sim.integrations.libero import LiberoEnv
        from libero.libero import benchmark, get_libero_path

        benchmark_name = f"libero_{self.suite_name}"
        suite = benchmark.get_benchmark_dict()[benchmark_name]()
        task = suite.get_task(self.task_index)
        backend = LiberoEnv(suite, self.task_index, benchmark_name, **options)
        states_path = Path(get_libero_path("init_states"), task.problem_folder, task.init_states_file)
        backend._init_states = _load_initial_states(states_path)
        backend.init_states = True
        return backend

    def _evaluate_step(self, backend_info: dict[str, Any]) -> dict[str, Any]:
        """Return the step's `is_success` and, if the task has a judge, `executed_mode`."""
        return {"is_success": bool(backend_info["is_success"])}

    def _convert_observation(self, raw_observation: dict[str, Any]) -> dict[str, np.ndarray]:
        from lerobot.sim.integrations.libero import canonical_observation

        return self._store_observation(canonical_observation(raw_observation))


class TwoBowls(Libero):
    """Lift either of two identical bowls. A plan is the (x, y) of the bowl to lift."""

    modes = tuple(BOWL_NAMES)
    plan_names = ("x", "y")
    jostle = np.array([0.25, 0.25, 0.25, 0.02, 0.02, 0.02, 0])

    def reset(self, **options: Any) -> tuple[dict, dict[str, Any]]:
        observation, info = super().reset(**options)
        self.executed: str | None = None
        self._initial_positions = {mode: self._get_bowl_position(mode) for mode in self.modes}
        return observation, info

    def expert(self, mode: str) -> Float[np.ndarray, "7"]:
        """Return the next action to grasp the bowl of `mode` by its rim and lift it."""
        from scipy.spatial.transform import Rotation

        translation, should_close = self._compute_expert_motion(mode)
        orientation = Rotation.from_rotvec(self.seen[STATE][GRIPPER_ROTATION_VECTOR])
        arm_action = compute_osc_action(translation, orientation, Rotation.from_rotvec(TOP_DOWN_ROTATION_VECTOR))
        gripper_action = 1 if should_close else -1
        return np.array([*arm_action, gripper_action], np.float32)

    def plan(self, mode: str) -> Float[np.ndarray, "2"]:
        """Return the (x, y) of the bowl of `mode`."""
        return self._get_bowl_position(mode)[:2].astype(np.float32)

    def habit(self) -> str:
        """Return the mode whose bowl is nearest to the gripper."""
        gripper_position = self.seen[STATE][:2]
        return min(self.modes, key=lambda mode: float(np.linalg.norm(self.plan(mode) - gripper_position)))

    def _build_backend(self, **options: Any) -> Any:
        from lerobot.sim.integrations.libero import LiberoEnv

        task = SimpleNamespace(
            name="two_bowls",
            language="pick up a black bowl",
            problem_folder=str(Path(__file__).parent),
            bddl_file="two_bowls.bddl",
        )
        suite = SimpleNamespace(get_task=lambda _: task)
        backend = LiberoEnv(suite, 0, "", **options)
        backend.hard_reset = False  # Only the poses of the robot and the movable objects differ between scenes.
        return backend

    def _evaluate_step(self, backend_info: dict[str, Any]) -> dict[str, Any]:
        """The executed mode is the bowl that was lifted or, if none was, the first that was moved."""
        for mode in self.modes:
            displacement = self._get_bowl_position(mode) - self._initial_positions[mode]
            if displacement[2] > SUCCESS_HEIGHT and self._is_touching(mode):
                self.executed = mode
                return {"is_success": True, "executed_mode": mode}
            if self.executed is None and np.linalg.norm(displacement) > MIN_DISPLACEMENT:
                self.executed = mode
        return {"is_success": False, "executed_mode": self.executed}

    def _compute_expert_motion(self, mode: str) -> tuple[Float[np.ndarray, "3"], bool]:
        """Return the gripper's translation, and whether to close the fingers."""
        state = self.seen[STATE]
        left_finger, right_finger = state[FINGER_POSITIONS]
        gap = left_finger - right_finger
        if gap < MAX_GRASP_GAP and self._is_touching(mode):
            return np.array(LIFT_TRANSLATION), True

        translation = self._get_bowl_position(mode) + GRASP_OFFSETS[mode] - state[GRIPPER_POSITION]
        horizontal_error = np.linalg.norm(translation[:2])
        tolerance = KEEP_CLOSING_TOLERANCE if gap < CLOSING_GAP else START_CLOSING_TOLERANCE
        if max(horizontal_error, abs(translation[2])) < tolerance and gap >= MISSED_GRASP_GAP:
            return translation, True

        # The fingers stay above the rim until they are open and aligned with it.
        if gap < MIN_DESCENT_GAP:
            hover_fraction = 1.0
        else:
            hover_fraction = np.clip(horizontal_error / HOVER_RAMP_LENGTH - HOVER_RAMP_START, 0, 1)
        translation[2] += HOVER_HEIGHT * hover_fraction
        return translation, False

    def _get_bowl_position(self, mode: str) -> Float[np.ndarray, "3"]:
        body_id = self.world.obj_body_id[BOWL_NAMES[mode]]
        return self.world.sim.data.body_xpos[body_id].copy()

    def _is_touching(self, mode: str) -> bool:
        bowl = self.world.objects_dict[BOWL_NAMES[mode]]
        return self.world.check_contact(self.world.robots[0].gripper, bowl)


def _load_initial_states(path: Path) -> np.ndarray:
    """Read one of LIBERO's pickled arrays of initial states, without executing any code in the file."""
    import torch

    reconstruct_array = np.zeros(1).__reduce__()[0]
    allowed_globals: list[Any] = [
        (reconstruct_array, "numpy.core.multiarray._reconstruct"),  # Its name in NumPy 1, which wrote the files.
        np.ndarray,
        np.dtype,
        np.dtypes.Float64DType,
    ]
    with torch.serialization.safe_globals(allowed_globals):
        return np.asarray(torch.load(path, weights_only=True))
