"""The location of the fit recipes that ship with GPL."""

from importlib.resources import files
from pathlib import Path


def get_bundled_recipe(name: str) -> Path:
    """Return the path of the recipe `configs/{name}.yaml`."""
    return Path(str(files("gpl_configs") / f"{name}.yaml"))
