"""A workaround for a crash when MuJoCo renders with OSMesa in a process that also loads Triton, as PyTorch does."""

import os
import sys
from importlib.util import find_spec


def preload_triton() -> None:
    """Under `MUJOCO_GL=osmesa`, import Triton so that it does not bind to the symbols of OSMesa's LLVM."""
    uses_osmesa = os.environ.get("MUJOCO_GL", "").strip().lower() == "osmesa"
    if not uses_osmesa or find_spec("triton") is None:
        return
    original_flags = sys.getdlopenflags()
    if "OpenGL" in sys.modules:  # OSMesa is already loaded, so Triton must prefer the symbols of its own LLVM.
        sys.setdlopenflags(original_flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import triton  # noqa: F401
    finally:
        sys.setdlopenflags(original_flags)
