"""Rendering in robosuite, which LIBERO and RoboCasa are both built on."""

import gc
from typing import Any

import mujoco
import numpy as np

COLLISION_GROUP = 0  # The geom group that robosuite does not render.
VISUAL_GROUP = 1
ROBOT_BODY_PREFIXES = ("robot0", "gripper0", "mobilebase0", "mount0")
ROBOT_COLOR = (0.85, 0.85, 0.85, 1)


def make_context_current(env: Any) -> None:
    """Make the OpenGL context of `env` current. robosuite does not, so one env would render with another's."""
    env.sim._render_context_offscreen.gl_ctx.make_current()


def release_renderer(env: Any) -> None:
    """Free the renderer of `env` now. A later garbage collection would free the textures of the current context."""
    make_context_current(env)
    env.sim._render_context_offscreen = None
    gc.collect()


def reduce_render_quality(env: Any, camera: str, image_size: int) -> None:
    """Render one camera only, with no shadows, reflections or multisampling, and the robot as its collision geoms.

    Args:
        env: A robosuite env, after its reset.
        camera: The camera to keep. The others return black images.
        image_size: The image's width and height, in pixels.
    """
    model = env.sim.model._model
    is_full_quality = model.vis.quality.offsamples > 0
    if is_full_quality:
        model.light_castshadow[:] = 0
        model.mat_reflectance[:] = 0
        model.vis.quality.offsamples = 0
        _show_robot_collision_geoms(model)
        context = env.sim._render_context_offscreen
        context.update_offscreen_size(image_size, image_size)
        context.scn.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = 0
    _disable_other_cameras(env, camera, image_size)


def _show_robot_collision_geoms(model: mujoco.MjModel) -> None:
    """Swap the groups of the robot's visual and collision geoms."""
    body_names = [model.body(body_id).name for body_id in model.geom_bodyid]
    robot_mask = np.array([name.startswith(ROBOT_BODY_PREFIXES) for name in body_names])
    collision_mask = robot_mask & (model.geom_group == COLLISION_GROUP)
    visual_mask = robot_mask & (model.geom_group == VISUAL_GROUP)
    model.geom_group[visual_mask] = COLLISION_GROUP
    model.geom_group[collision_mask] = VISUAL_GROUP
    model.geom_rgba[collision_mask] = ROBOT_COLOR


def _disable_other_cameras(env: Any, camera: str, image_size: int) -> None:
    def make_black_image(_: Any) -> np.ndarray:
        return np.zeros((image_size, image_size, 3), np.uint8)

    make_black_image.__modality__ = "image"  # type: ignore[attr-defined]
    for name, observable in env._observables.items():
        if name.endswith("_image") and name != f"{camera}_image":
            observable.set_sensor(make_black_image)
