"""The verified download of RoboCasa's asset archives. Its own script exits with status 0 after a failed download."""

import json
import logging
import shutil
import zlib
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile

from gpl.errors import SimulatorError, summarize_error

logger = logging.getLogger(__name__)

LINKS_FILE = "box_links/box_links_assets.json"
ARCHIVE_DIRECTORIES = {  # by the archive's key in `LINKS_FILE`
    "textures": "textures",
    "generative_textures": "generative_textures",
    "fixtures_lightwheel": "fixtures",
    "objects_lightwheel": "objects/lightwheel",
    "objaverse": "objects/objaverse",
    "aigen_objs": "objects/aigen_objs",
}
SOCKET_TIMEOUT_SECONDS = 60


def download_assets(asset_root: Path) -> None:
    """Download and extract each archive that an earlier call has not completed.

    RoboCasa publishes no hashes, so an archive is verified by the CRC-32 of each of its files.

    Args:
        asset_root: The directory `robocasa/models/assets` of a RoboCasa clone.

    Raises:
        SimulatorError: If a download fails, or an archive is truncated, is corrupt or lacks its directory.
    """
    shared_links = json.loads((asset_root / LINKS_FILE).read_bytes())
    for name, relative_path in ARCHIVE_DIRECTORIES.items():
        directory = asset_root / relative_path
        completion_marker = directory / f".{name}.complete"
        if completion_marker.exists():
            continue
        url = shared_links[name].replace("/s/", "/shared/static/") + ".zip"  # Box's direct link
        logger.info(f"Downloading {name} from {url}")
        try:
            _extract_archive(url, directory)
        except (OSError, HTTPException, BadZipFile, zlib.error) as error:
            raise SimulatorError(
                f"Cannot download RoboCasa's {name} from {url}: {summarize_error(error)}\n"
                "Repeat `gpl sims install robocasa`, which skips the completed archives."
            ) from error
        completion_marker.touch()


def _extract_archive(url: str, directory: Path) -> None:
    """Download the ZIP archive at `url`, whose root holds `directory`, and extract it only if it is intact."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=directory.parent) as archive_file:
        with urlopen(url, timeout=SOCKET_TIMEOUT_SECONDS) as response:
            shutil.copyfileobj(response, archive_file)
        with ZipFile(archive_file) as archive:
            corrupt_name = archive.testzip()
            if corrupt_name is not None:
                raise BadZipFile(f"{corrupt_name} fails its CRC check")
            archive.extractall(directory.parent)
    if not directory.is_dir():
        raise BadZipFile(f"the archive has no directory {directory.name}")
