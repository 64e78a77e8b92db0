"""Support for the slow imports of PyTorch and LeRobot."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Disable garbage collection in a block of imports, and exclude their objects from later collections.

    The model libraries create about a million objects that live until the process exits. Scanning them takes seconds.
    """
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:  # Otherwise each repeated call would freeze the previous one's garbage.
            gc.freeze()
        gc.enable()
