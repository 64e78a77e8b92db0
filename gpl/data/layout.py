"""The check that two datasets, or a dataset and a run, are of the same robot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from gpl.data.image_format import ASPECT_RATIO_TOLERANCE
from gpl.data.robot import RobotInterface
from gpl.data.summary import DatasetSummary
from gpl.data.table import FrameTable
from gpl.errors import DatasetError
from gpl.nn.normalization import Normalizer
from gpl.task import ACTION, STATE

FPS_TOLERANCE = 0.01  # relative, so that 29.97 equals 30
# Limits on the ratio of a dimension's largest absolute values in two datasets, for them to have the same units.
MAX_MEDIAN_RATIO = 5
MAX_DIMENSION_RATIO = 40  # Degrees are 57 times radians.
MIN_ACTIVE_FRACTION = 0.005  # of the largest dimension's magnitude. A dimension below it is noise around zero.


@dataclass(frozen=True)
class VectorLayout:
    """The state or the action: its size, any dimension names, and each dimension's largest absolute value if known."""

    size: int
    names: tuple[str, ...]
    magnitudes: Float[np.ndarray, "size"] | None


@dataclass(frozen=True)
class RobotLayout:
    """What identifies the robot of a dataset or a run.

    Attributes:
        name: The dataset or the run, for messages.
        image_sizes: The height and width of each used camera, or None if they are unknown.
        fps: The number of frames per second, or None if it is unknown.
        vectors: The layouts of `STATE` and `ACTION`.
        is_rollouts: Whether a policy produced the actions. It may barely use a dimension that the demos use.
    """

    name: str
    image_sizes: Mapping[str, tuple[int, int] | None]
    fps: float | None
    vectors: Mapping[str, VectorLayout]
    is_rollouts: bool = False

    @classmethod
    def from_table(cls, name: str, table: FrameTable, cameras: list[str], is_rollouts: bool) -> Self:
        """Return the layout of a dataset, of which `cameras` are used."""
        first_images = table.demos.read_images([0], cameras)
        image_sizes = {key: (images.shape[2], images.shape[3]) for key, images in first_images.items()}
        vectors = {}
        for key, values in {STATE: table.state, ACTION: table.action}.items():
            names = tuple(table.demos.get_dimension_names(key))
            vectors[key] = VectorLayout(values.shape[1], names, np.abs(values).max(axis=0))
        return cls(name, image_sizes, table.fps, vectors, is_rollouts)

    @classmethod
    def from_interface(cls, name: str, interface: RobotInterface, summary: DatasetSummary | None) -> Self:
        """Return the layout of a run, as far as it stores one."""
        image_sizes = {}
        for key, slot in interface.used_cameras.items():
            image_format = interface.image_formats.get(slot)
            image_sizes[key] = None if image_format is None else (image_format.height, image_format.width)
        extremes = interface.action_extremes
        state_magnitudes = _compute_magnitudes(interface.state_range)
        action_magnitudes = None if extremes is None else _compute_magnitudes(extremes.range)
        vectors = {
            STATE: VectorLayout(len(interface.state), summary.state_names if summary else (), state_magnitudes),
            ACTION: VectorLayout(len(interface.action), summary.action_names if summary else (), action_magnitudes),
        }
        return cls(name, image_sizes, summary.fps if summary else None, vectors)

    def check_same_robot(self, other: Self) -> None:
        """Raise `DatasetError` with the first difference in the cameras, the frame rate, the dimensions or units."""
        difference = next(self._iter_differences(other), None)
        if difference is not None:
            subject, value, other_value = difference
            raise DatasetError(
                f"{self.name} and {other.name} differ in {subject}: {value} and {other_value}.\n"
                "A fit needs one robot, with the same cameras, frame rate and units. Convert one, or fit it separately."
            )

    def _iter_differences(self, other: Self) -> Iterator[tuple[str, object, object]]:
        """Yield what differs, with both values. Each check assumes that the previous ones have passed."""
        if self.image_sizes.keys() != other.image_sizes.keys():
            yield "their cameras", list(self.image_sizes), list(other.image_sizes)
        for key, size in self.image_sizes.items():
            other_size = other.image_sizes[key]
            if size and other_size and not _has_same_aspect_ratio(size, other_size):
                yield f"the aspect ratio (height, width) of {key}", size, other_size
        if self.fps and other.fps and not np.isclose(self.fps, other.fps, rtol=FPS_TOLERANCE):
            yield "their frame rate", f"{self.fps:g} fps", f"{other.fps:g} fps"

        max_dimension_ratio = np.inf if self.is_rollouts or other.is_rollouts else MAX_DIMENSION_RATIO
        for key, vector in self.vectors.items():
            other_vector = other.vectors[key]
            if vector.size != other_vector.size:
                yield f"the size of {key}", vector.size, other_vector.size
            if vector.names and other_vector.names and vector.names != other_vector.names:
                yield f"the dimension names of {key}", list(vector.names), list(other_vector.names)
            if vector.magnitudes is None or other_vector.magnitudes is None:
                continue
            index = _find_rescaled_dimension(vector.magnitudes, other_vector.magnitudes, max_dimension_ratio)
            if index is not None:
                subject = f"their units, judging by the largest absolute value of {key}[{index}]"
                yield subject, f"{vector.magnitudes[index]:.3g}", f"{other_vector.magnitudes[index]:.3g}"


def _compute_magnitudes(value_range: Normalizer) -> Float[np.ndarray, "size"]:
    return np.abs(value_range.center) + value_range.spread


def _has_same_aspect_ratio(size: tuple[int, int], other_size: tuple[int, int]) -> bool:
    return bool(np.isclose(size[0] / size[1], other_size[0] / other_size[1], rtol=ASPECT_RATIO_TOLERANCE))


def _find_rescaled_dimension(
    magnitudes: Float[np.ndarray, "size"], other_magnitudes: Float[np.ndarray, "size"], max_dimension_ratio: float
) -> int | None:
    """Return the dimension with the largest ratio if the two seem to have different units, and otherwise None."""
    pair = np.stack([magnitudes, other_magnitudes])
    smaller_magnitudes = pair.min(axis=0)
    dimensions = np.flatnonzero(smaller_magnitudes > MIN_ACTIVE_FRACTION * smaller_magnitudes.max())
    if len(dimensions) == 0:
        return None
    ratios = pair.max(axis=0)[dimensions] / smaller_magnitudes[dimensions]
    is_rescaled = np.median(ratios) > MAX_MEDIAN_RATIO or ratios.max() > max_dimension_ratio
    return int(dimensions[ratios.argmax()]) if is_rescaled else None
