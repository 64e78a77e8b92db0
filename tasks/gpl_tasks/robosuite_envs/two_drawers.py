"""A RoboCasa kitchen with a choice of two drawers. Importing it registers it with RoboCasa. Lengths are in meters."""

from copy import deepcopy
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from robocasa.environments.kitchen.kitchen import Kitchen
from robocasa.models import assets_root

SIDES = ("left", "right")
DRAWER_STATE_SIZE = 4  # the handle's (x, y, z), and the opening fraction
SUCCESS_OPENING_FRACTION = 0.95  # as in RoboCasa's `OpenDrawer`
ROBOT_SETBACK = 0.3  # from RoboCasa's default position, so that a drawer can open fully
MAX_ROBOT_X_OFFSET = 0.08
MAX_ROBOT_Y_OFFSET = 0.04
# The RGB color of a texture whose name contains the key.
TEXTURE_COLORS = {"Handle": "0.1 0.1 0.12", "wood": "0.8 0.5 0.25", "white": "1 1 0.95"}
DEFAULT_TEXTURE_COLOR = "0.45 0.55 0.7"


def _build_cabinet_stack(name: str, x: float, height_fractions: dict[str, float]) -> dict[str, Any]:
    """Return the layout of a stack of fixtures. `height_fractions` is by fixture type, from the bottom up."""
    return {
        "name": name,
        "type": "stack",
        "levels": list(height_fractions),
        "percentages": list(height_fractions.values()),
        "size": [0.4, 0.6, 0.84],
        "pos": [x, -0.3, 0.47],
    }


LAYOUT = {
    "room": {
        "walls": [{"name": "wall", "type": "wall", "size": [1.5, 1.5, 0.02], "pos": [1.5, 0, 1.5]}],
        "floor": [{"name": "floor", "type": "floor", "size": [1.5, 1.5, 0.02], "pos": [1.5, -1.5, 0]}],
    },
    "main_group": {
        "group_origin": [0, 0],
        "group_pos": [0, 0],
        "group_z_rot": 0,
        "bottom_row": [{"name": "counter", "type": "counter", "size": [1.2, 0.65, 0.92], "pos": [1.5, -0.325, 0.46]}],
        "bottom_row_cabinets": [
            _build_cabinet_stack("left", 1.1, {"single_cabinet": 0.75, "drawer": 0.25}),
            _build_cabinet_stack("middle", 1.5, {"single_cabinet": 1}),
            _build_cabinet_stack("right", 1.9, {"single_cabinet": 0.75, "drawer": 0.25}),
        ],
    },
}
STYLE = {
    "cabinet": {"default": ["white", "slab"]},
    "box": "default",
    "counter": "default",
    "floor": "default",
    "wall": "default",
}


class TwoDrawers(Kitchen):
    """Open either drawer. Its textures are flat colors, so it needs none of RoboCasa's downloaded assets."""

    def __init__(self, *args: Any, **options: Any) -> None:
        overrides = {
            "layout_ids": None,
            "style_ids": None,
            "layout_and_style_ids": [deepcopy((LAYOUT, STYLE))],
            "robot_spawn_deviation_pos_x": MAX_ROBOT_X_OFFSET,
            "robot_spawn_deviation_pos_y": MAX_ROBOT_Y_OFFSET,
            "renderer": "mujoco",
        }
        super().__init__(*args, **(options | overrides))
        self.hard_reset = False  # Only the robot's position differs between scenes.

    def get_ep_meta(self) -> dict[str, Any]:
        return {"lang": "Open a drawer."}

    def get_drawer_states(self) -> np.ndarray:
        """Return a flat vector with, for each drawer, its handle's position in the robot's frame and its opening."""
        data = self.sim.data
        base_site = self.robots[0].robot_model.base.correct_naming("center")
        base_position = data.get_site_xpos(base_site)
        base_rotation = data.get_site_xmat(base_site)
        world_positions = [data.get_geom_xpos(drawer.handle_name) for drawer in self.drawers]
        handle_positions = [(position - base_position) @ base_rotation for position in world_positions]
        states = np.column_stack([handle_positions, self._get_opening_fractions()])
        return states.ravel().astype(np.float32)

    def _setup_kitchen_references(self) -> None:
        super()._setup_kitchen_references()
        self.drawers = [self.fixtures[f"{side}_main_group_2"] for side in SIDES]
        self.init_robot_base_ref = self.fixtures["counter_main_group"]

    def _load_model(self, *args: Any, **options: Any) -> None:
        super()._load_model(*args, **options)
        self.init_robot_base_pos_anchor[1] -= ROBOT_SETBACK
        for texture in self.model.asset.iter("texture"):
            if texture.get("file", "").startswith(assets_root):
                _replace_with_flat_color(texture)

    def _reset_internal(self) -> None:
        for gripper in self.robots[0].gripper.values():
            gripper.current_action = np.zeros(gripper.dof)  # A soft reset would keep the previous episode's.
        super()._reset_internal()

    def _check_success(self) -> bool:
        return max(self._get_opening_fractions()) >= SUCCESS_OPENING_FRACTION

    def _get_opening_fractions(self) -> list[float]:
        return [drawer.get_door_state(self)["door"] for drawer in self.drawers]


def _replace_with_flat_color(texture: Element) -> None:
    texture_name = texture.get("name", "")
    matching_colors = (color for substring, color in TEXTURE_COLORS.items() if substring in texture_name)
    color = next(matching_colors, DEFAULT_TEXTURE_COLOR)
    del texture.attrib["file"]
    texture.attrib |= {"builtin": "flat", "rgb1": color, "rgb2": color, "width": "8", "height": "8"}
