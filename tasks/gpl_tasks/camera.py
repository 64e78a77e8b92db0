"""A camera that casts rays in MuJoCo, so it needs no OpenGL library, display or graphics driver."""

from itertools import product

import mujoco
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from PIL import Image

LIGHT_DIRECTION = np.array([0.25, -0.35, 0.9])
AMBIENT_INTENSITY = 0.45
SUPERSAMPLING = 2
MAX_RAY_LENGTH = 10.0  # meters
TABLE_GEOM_ID = 0
TABLE_NORMAL = np.array([[0, 0, 1]])
UNIT_BOX_CORNERS = np.array(list(product((-1, 1), repeat=3)))
CYLINDER_CAP_TOLERANCE = 1e-6  # as a fraction of the half height
# From 3.5, `mj_multiRay` takes an array for the normals. LIBERO needs an earlier MuJoCo, so they are computed here.
MULTI_RAY_OPTIONS = {"normal": None} if mujoco.mj_version() >= 350 else {}


class RayCamera:
    """A square pinhole camera. Row 0 is the top of the image, and column 0 its left.

    Args:
        model: A model with a fixed camera, whose pose and field of view are copied.
        name: That camera's name.
        size: The image's width and height, in pixels.
    """

    def __init__(self, model: mujoco.MjModel, name: str, size: int) -> None:
        camera = model.camera(name)
        self.size = size
        self.position = camera.pos.copy()
        self.rotation = _convert_to_matrix(camera.quat)
        self._tan_half_fov = np.tan(np.radians(camera.fovy[0]) / 2)
        self._grid_size = size * SUPERSAMPLING
        self._ray_directions = self._compute_ray_directions()

    def render(self, model: mujoco.MjModel, data: mujoco.MjData) -> UInt8[np.ndarray, "size size 3"]:
        """Return the RGB image of a scene whose geom 0 is a horizontal table that fills the view.

        Rays are cast only where they can hit another geom.
        """
        ray_indices = np.flatnonzero(self._compute_foreground_mask(model, data))
        directions = self._ray_directions[ray_indices]
        geom_ids, distances = self._cast_rays(model, data, directions)
        hit_mask = geom_ids > TABLE_GEOM_ID
        hit_geom_ids = geom_ids[hit_mask]
        hit_points = self.position + distances[hit_mask, None] * directions[hit_mask]
        normals = _compute_normals(model, data, hit_geom_ids, hit_points)

        table_color = _shade_colors(model.geom_rgba[[TABLE_GEOM_ID]], TABLE_NORMAL)
        pixels = np.tile(table_color, (self._grid_size**2, 1))
        pixels[ray_indices[hit_mask]] = _shade_colors(model.geom_rgba[hit_geom_ids], normals)
        image = Image.fromarray(pixels.reshape(self._grid_size, self._grid_size, 3))
        return np.array(image.reduce(SUPERSAMPLING))

    def rotate_view(self, angle: float, direction: float) -> None:
        """Pan and tilt the camera about its position.

        Args:
            angle: The angle between the old and the new optical axis, in radians.
            direction: The side of the image to rotate toward, in radians anticlockwise from its right.
        """
        axis = np.array([np.sin(direction), -np.cos(direction), 0])  # in the camera's frame
        quaternion = np.empty(4)
        mujoco.mju_axisAngle2Quat(quaternion, axis, angle)
        self.rotation = self.rotation @ _convert_to_matrix(quaternion)
        self._ray_directions = self._compute_ray_directions()

    def project_points(self, points: Float[np.ndarray, "k 3"]) -> Float[np.ndarray, "k 2"]:
        """Return the (column, row) of points in the world frame. A pixel's center has integer coordinates."""
        right, up, back = ((points - self.position) @ self.rotation).T
        view_half_widths = -back[:, None] * self._tan_half_fov
        normalized_coordinates = np.stack([right, -up], axis=-1) / view_half_widths
        return (normalized_coordinates + 1) / 2 * self.size - 0.5

    def _compute_ray_directions(self) -> Float[np.ndarray, "ray 3"]:
        """Return a unit vector in the world frame through the center of each subpixel, row by row."""
        subpixel_centers = (np.arange(self._grid_size) + 0.5) / self._grid_size
        offsets = (subpixel_centers * 2 - 1) * self._tan_half_fov
        right, down = np.meshgrid(offsets, offsets)
        camera_directions = np.stack([right, -down, -np.ones_like(right)], axis=-1)
        directions = camera_directions.reshape(-1, 3) @ self.rotation.T
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def _compute_foreground_mask(self, model: mujoco.MjModel, data: mujoco.MjData) -> Bool[np.ndarray, "grid grid"]:
        """Return which subpixels lie in the rectangle around the projected bounding box of any geom but the table."""
        box_centers = model.geom_aabb[1:, None, :3]
        box_half_sizes = model.geom_aabb[1:, None, 3:]
        rotations = data.geom_xmat[1:].reshape(-1, 3, 3)
        local_corners = box_centers + UNIT_BOX_CORNERS * box_half_sizes
        corners = data.geom_xpos[1:, None] + local_corners @ rotations.transpose(0, 2, 1)

        subpixels = (self.project_points(corners.reshape(-1, 3)) + 0.5) * SUPERSAMPLING
        subpixels = subpixels.clip(0, self._grid_size).astype(int)
        subpixels_by_geom = subpixels.reshape(-1, len(UNIT_BOX_CORNERS), 2)
        mask = np.zeros((self._grid_size, self._grid_size), bool)
        for columns, rows in subpixels_by_geom.transpose(0, 2, 1).tolist():
            mask[min(rows) : max(rows) + 1, min(columns) : max(columns) + 1] = True
        return mask

    def _cast_rays(
        self, model: mujoco.MjModel, data: mujoco.MjData, directions: Float[np.ndarray, "ray 3"]
    ) -> tuple[Int[np.ndarray, "ray"], Float[np.ndarray, "ray"]]:
        """Return the id of the geom that each ray hits, or -1, and the distance to it."""
        ray_count = len(directions)
        geom_ids = np.empty(ray_count, np.int32)
        distances = np.empty(ray_count)
        mujoco.mj_multiRay(
            model,
            data,
            self.position,
            directions.ravel(),
            None,  # Include every geom group,
            True,  # and static geoms,
            -1,  # and exclude no body.
            geom_ids,
            distances,
            nray=ray_count,
            cutoff=MAX_RAY_LENGTH,
            **MULTI_RAY_OPTIONS,
        )
        return geom_ids, distances


def _convert_to_matrix(quaternion: Float[np.ndarray, "4"]) -> Float[np.ndarray, "3 3"]:
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)


def _shade_colors(rgba: Float[np.ndarray, "k 4"], normals: Float[np.ndarray, "k 3"]) -> UInt8[np.ndarray, "k 3"]:
    """Return RGB colors under ambient and diffuse lighting."""
    diffuse_intensities = (normals @ LIGHT_DIRECTION).clip(0, 1).astype(np.float32)
    intensities = AMBIENT_INTENSITY + (1 - AMBIENT_INTENSITY) * diffuse_intensities
    return (rgba[:, :3] * 255 * intensities[:, None]).astype(np.uint8)


def _compute_normals(
    model: mujoco.MjModel, data: mujoco.MjData, geom_ids: Int[np.ndarray, "k"], points: Float[np.ndarray, "k 3"]
) -> Float[np.ndarray, "k 3"]:
    """Return the surface normals at `points` on cylinders and boxes. Any other shape is treated as its bounding box."""
    rotations = data.geom_xmat[geom_ids].reshape(-1, 3, 3)
    local_points = np.einsum("kij,ki->kj", rotations, points - data.geom_xpos[geom_ids])
    unit_points = local_points / model.geom_aabb[geom_ids, 3:]  # The bounding box becomes [-1, 1] on each axis.
    face_axes = np.abs(unit_points).argmax(axis=1)
    face_normals = np.sign(unit_points) * np.eye(3)[face_axes]
    radial_normals = unit_points * [1, 1, 0]

    is_cylinder = model.geom_type[geom_ids] == mujoco.mjtGeom.mjGEOM_CYLINDER.value
    is_between_caps = np.abs(unit_points[:, 2]) < 1 - CYLINDER_CAP_TOLERANCE
    is_curved = is_cylinder & is_between_caps
    local_normals = np.where(is_curved[:, None], radial_normals, face_normals)
    return np.einsum("kij,kj->ki", rotations, local_normals)
