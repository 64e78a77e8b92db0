"""The size of a camera's images in the demos, and the check of a live image's aspect ratio against it."""

from typing import Self

from jaxtyping import Float, Shaped
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from gpl.errors import ObservationError

ASPECT_RATIO_TOLERANCE = 0.03  # a fraction of a side's length
MAX_BLACK_VALUE = 0.1  # Video compression raises the demos' black pixels to at most this.

type Image = Shaped[Tensor, "3 height width"]


class ImageFormat(BaseModel, frozen=True):
    """The images of one camera in the demos.

    Attributes:
        height: In pixels.
        width: In pixels.
        has_black_edge: Whether an outermost row or column is black, so that padding cannot be distinguished from the
            scene. None if this is unknown.
    """

    height: PositiveInt
    width: PositiveInt
    has_black_edge: bool | None = None

    @classmethod
    def from_image(cls, image: Float[Tensor, "3 height width"]) -> Self:
        """Return the format of one of the demos' images, whose values are in [0, 1]."""
        edges = (image[:, 0], image[:, -1], image[:, :, 0], image[:, :, -1])
        has_black_edge = any(edge.max() <= MAX_BLACK_VALUE for edge in edges)
        return cls(height=image.shape[1], width=image.shape[2], has_black_edge=has_black_edge)

    def remove_padding(self, key: str, image: Image) -> Image:
        """Return the part of a live image that has this format's aspect ratio. Its resolution may differ.

        Args:
            key: The camera's key, for error messages.
            image: An image with this aspect ratio, or one that was centered and padded with zeros, as by openpi's
                `resize_with_pad`.

        Raises:
            ObservationError: If the image, without any padding, has another aspect ratio.
        """
        _, height, width = image.shape
        expected_height, expected_width = self._fit_inside(height, width)
        has_same_ratio = _is_close(height, expected_height) and _is_close(width, expected_width)
        may_have_black_edge = self.has_black_edge is not False
        if has_same_ratio and may_have_black_edge:
            return image

        content_height, content_width = _measure_content(image)
        is_too_large = _exceeds(content_height, expected_height) or _exceeds(content_width, expected_width)
        is_too_small = _exceeds(expected_height, content_height) or _exceeds(expected_width, content_width)
        is_black = content_height == 0
        if is_too_large or (is_too_small and not is_black and not may_have_black_edge):
            is_padded = (content_height, content_width) != (height, width)
            padding_note = f" ({content_height} × {content_width} without its padding)" if is_padded else ""
            raise ObservationError(
                f"{key} is {height} × {width} pixels{padding_note}, but the demos' images are {self.height} × "
                f"{self.width} (height × width). Set the camera to the demos' aspect ratio."
            )
        if has_same_ratio:
            return image
        top = (height - expected_height) // 2
        left = (width - expected_width) // 2
        return image[:, top : top + expected_height, left : left + expected_width]

    def _fit_inside(self, height: int, width: int) -> tuple[int, int]:
        """Return the largest size with this aspect ratio that fits in `height` and `width`, rounded down."""
        fitted_height = max(1, width * self.height // self.width)
        fitted_width = max(1, height * self.width // self.height)
        return min(height, fitted_height), min(width, fitted_width)


def _is_close(length: int, other_length: int) -> bool:
    return abs(length - other_length) <= max(1, ASPECT_RATIO_TOLERANCE * length)


def _exceeds(length: int, other_length: int) -> bool:
    return length > other_length and not _is_close(length, other_length)


def _measure_content(image: Image) -> tuple[int, int]:
    """Return the height and width inside any centered zero padding. Both are 0 for a black image."""
    _, height, width = image.shape
    if image[:, 0, 0].any() and image[:, -1, -1].any():  # The usual case needs no pass over the pixels.
        return height, width
    is_nonzero = (image != 0).any(dim=0)
    return _measure_centered_span(is_nonzero.any(dim=1)), _measure_centered_span(is_nonzero.any(dim=0))


def _measure_centered_span(is_nonzero: Tensor) -> int:
    """Return the length of the shortest centered interval that contains every true element."""
    indices = is_nonzero.nonzero().flatten().tolist()
    if not indices:
        return 0
    leading_count = indices[0]
    trailing_count = len(is_nonzero) - 1 - indices[-1]
    padding_count = min(leading_count + trailing_count, 2 * min(leading_count, trailing_count) + 1)
    return len(is_nonzero) - padding_count
