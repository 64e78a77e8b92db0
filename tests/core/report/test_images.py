"""Encoding of videos."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from gpl.report.images import THUMBNAIL_SIZE, encode_video
from support.constants import CAMERA


def test_video_starts_with_the_last_frame_and_keeps_the_aspect_ratio():
    observations = [{CAMERA: np.full((8, 16, 3), value, np.uint8)} for value in (0, 100, 200)]
    video = Image.open(BytesIO(encode_video(observations)))
    assert video.n_frames == len(observations) + 1
    assert video.size == (THUMBNAIL_SIZE, THUMBNAIL_SIZE // 2)
    assert np.mean(video.convert("RGB")) == pytest.approx(200, abs=5)
