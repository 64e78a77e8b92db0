"""The construction of ManiSkill's Bridge scenes. This is the only module that imports ManiSkill and SAPIEN."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sapien
import torch
from mani_skill.envs.tasks.digital_twins.bridge_dataset_eval import put_on_in_scene
from mani_skill.utils.logging_utils import logger as maniskill_logger

from gpl_tasks.sims.simpler.props import SceneObject

maniskill_logger.setLevel("ERROR")  # It warns about details of its stock scenes.

STOCK_SCENES = {
    "carrot-on-plate": put_on_in_scene.PutCarrotOnPlateInScene,
    "spoon-on-towel": put_on_in_scene.PutSpoonOnTableClothInScene,
    "stack-cube": put_on_in_scene.StackGreenCubeOnYellowCubeBakedTexInScene,
    "eggplant-in-basket": put_on_in_scene.PutEggplantInBasketScene,
}
STOCK_IMAGE_WIDTH = 640
STOCK_IMAGE_HEIGHT = 480
STOCK_INTRINSICS = np.array([[623.588, 0, 319.5], [0, 623.588, 239.5], [0, 0, 1]])
UPRIGHT_POSE = sapien.Pose(q=[0.5**0.5, 0, 0.5**0.5, 0])  # SAPIEN's cylinders lie along x.
BELOW_TABLE_POSITION = (0, 0, -1)


class CustomObjectScene(put_on_in_scene.PutSpoonOnTableClothInScene):
    """The spoon's scene with additional boxes and cylinders. The task sets each object's pose and visibility.

    Args:
        custom_objects: The objects to add, by name.
        options: The arguments of ManiSkill's env.

    Attributes:
        actors: The `spoon`, the `towel` and the added objects, by name.
    """

    def __init__(self, custom_objects: Mapping[str, SceneObject], **options: Any) -> None:
        self.custom_objects = custom_objects
        super().__init__(**options)

    def set_object_pose(self, name: str, position: np.ndarray, quaternion: np.ndarray) -> None:
        """Put the object `name` at rest at a pose in the frame of the robot's base. `quaternion` is (w, x, y, z)."""
        actor = self.actors[name]
        actor.set_pose(self.agent.robot.pose.sp * sapien.Pose(position, quaternion))
        if actor.px_body_type == "dynamic":
            actor.set_linear_velocity(np.zeros(3))
            actor.set_angular_velocity(np.zeros(3))

    def set_object_visibility(self, name: str, is_visible: bool) -> None:
        """Show or hide the object `name` in the camera's image. Its physics is unchanged."""
        entity = self.actors[name]._objs[0]
        render_body = entity.find_component_by_type(sapien.render.RenderBodyComponent)
        render_body.visibility = float(is_visible)

    def evaluate(self) -> dict[str, Any]:
        """Skip the stock success check, which the task replaces."""
        return {}

    def _settle(self, t: float = 0.5) -> None:
        """Skip the settling of the spoon and the towel, since the task sets their poses afterward."""

    def _load_scene(self, options: dict) -> None:
        super()._load_scene(options)
        self.actors = {"spoon": self.objs[self.source_obj_name], "towel": self.objs[self.target_obj_name]}
        for name, scene_object in self.custom_objects.items():
            self.actors[name] = self._build_actor(name, scene_object)
            self.remove_object_from_greenscreen(self.actors[name])

    def _build_actor(self, name: str, scene_object: SceneObject) -> Any:
        builder = self.scene.create_actor_builder()
        shape: dict[str, Any]
        if scene_object.is_cylinder:
            radius, half_height = scene_object.size
            shape = {"radius": radius, "half_length": half_height, "pose": UPRIGHT_POSE}
            add_visual = builder.add_cylinder_visual
            add_collision = builder.add_cylinder_collision
        else:
            shape = {"half_size": scene_object.size}
            add_visual = builder.add_box_visual
            add_collision = builder.add_box_collision

        render_material = sapien.render.RenderMaterial(base_color=[*scene_object.color, 1])
        add_visual(**shape, material=render_material)
        if scene_object.has_collision:
            physics_material = sapien.physx.PhysxMaterial(scene_object.friction, scene_object.friction, 0)
            add_collision(**shape, material=physics_material, density=scene_object.density)
        builder.initial_pose = sapien.Pose(list(BELOW_TABLE_POSITION))
        return builder.build(name) if scene_object.is_dynamic else builder.build_kinematic(name)


def make_scene(scene_class: type, image_size: int, **options: Any) -> Any:
    """Construct a ManiSkill scene with CPU physics.

    Args:
        scene_class: A value of `STOCK_SCENES`, or `CustomObjectScene`.
        image_size: The width and height of a square image with the stock camera's view, or 0 for the stock size.
        options: Additional arguments of `scene_class`.
    """
    # ManiSkill stores these on the class, where one env would get another's overlay image and objects.
    class_attributes: dict[str, Any] = {"_rgb_overlay_images": {}, "_objects_to_remove_from_greenscreen": []}
    isolated_class = type(scene_class.__name__, (scene_class,), class_attributes)
    return isolated_class(
        obs_mode="rgb+segmentation",
        sensor_configs=_build_square_camera_config(image_size) if image_size else {},
        sim_backend="physx_cpu",
        render_backend="gpu" if torch.cuda.is_available() else "cpu",
        **options,
    )


def _build_square_camera_config(image_size: int) -> dict[str, Any]:
    row_scales = np.array([image_size / STOCK_IMAGE_WIDTH, image_size / STOCK_IMAGE_HEIGHT, 1])
    intrinsics = row_scales[:, None] * STOCK_INTRINSICS
    return {"width": image_size, "height": image_size, "intrinsic": intrinsics}
