"""Conversion of camera images, and encoding of an episode as a video."""

from collections.abc import Sequence
from io import BytesIO

from jaxtyping import Float
from PIL import Image, ImageOps
from torch import Tensor

from gpl.data.cameras import read_float_image
from gpl.task import Observation, get_camera_keys

WEBP_MEDIA_TYPE = "image/webp"
THUMBNAIL_SIZE = 256  # Pixels.
MAX_VIDEO_FRAMES = 100
POSTER_DURATION_MS = 900
FRAME_DURATION_MS = 180


def convert_to_pil(image: Float[Tensor, "3 height width"]) -> Image.Image:
    """Convert an image with values in [0, 1] to 8-bit RGB."""
    pixels = (255 * image).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def get_first_camera_image(observation: Observation) -> Image.Image:
    """Return the image of the first camera in `observation`."""
    key = get_camera_keys(observation)[0]
    return convert_to_pil(read_float_image(key, observation[key]))


def encode_video(observations: Sequence[Observation]) -> bytes:
    """Encode an episode's first camera as a looping WebP animation, subsampled to at most `MAX_VIDEO_FRAMES`.

    The last frame is prepended as a poster, so that a static rendering of the page shows how the episode ended.
    """
    stride = len(observations) // MAX_VIDEO_FRAMES + 1
    poster = _make_thumbnail(observations[-1])
    frames = [_make_thumbnail(observation) for observation in observations[::stride]]
    durations = [POSTER_DURATION_MS] + [FRAME_DURATION_MS] * len(frames)
    buffer = BytesIO()
    poster.save(buffer, "WEBP", save_all=True, append_images=frames, duration=durations, loop=0)
    return buffer.getvalue()


def _make_thumbnail(observation: Observation) -> Image.Image:
    image = get_first_camera_image(observation)
    return ImageOps.contain(image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
