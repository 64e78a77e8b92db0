"""Values that tests share."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
QUICK_FIT_CONFIG = {
    "held_out_frames": 4,
    "head": {"steps": 5},
    "executor": {"steps": 3, "batch": 4, "priming_steps": 2},
    "new_scene": {"priming_steps": 2},
}
VARIANT_TASK = "two-cubes@variant2"
CAMERA = "observation.images.front"
