"""Reading a run's files from a directory or the Hub."""

from pathlib import Path

from torch import Tensor

from gpl.errors import CheckpointError
from gpl.runs.manifest import MANIFEST_FILE, Manifest, get_weights_filename
from lerobot_policy_gpl.backbones.checkpoint import resolve_source


def fetch_run(source: str | Path) -> tuple[Manifest, dict[str, Tensor]]:
    """Return a run's manifest and weights, or raise `Refusal` if `source` is not a finished and intact run."""
    location = resolve_source(source, None, kind="run")
    directory = location.fetch_files(MANIFEST_FILE)
    if not (directory / MANIFEST_FILE).exists():
        raise CheckpointError(
            f"{source} is not a finished run: it has no {MANIFEST_FILE}. Name the output of `gpl fit`."
        )
    manifest = Manifest.from_directory(directory)
    location.fetch_files(get_weights_filename(manifest.id))
    return manifest, manifest.read_weights(directory)
