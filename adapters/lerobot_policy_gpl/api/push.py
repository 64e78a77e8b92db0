"""`push`: upload a run to the Hugging Face Hub, with a model card."""

import json
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HTTPError

from gpl.errors import StorageError, summarize_error
from gpl.inference.alarm import Alarm
from gpl.runs.manifest import ALARM_FILE, CHECK_RESULT_FILE, MANIFEST_FILE, Manifest, get_weights_filename
from gpl.utils.sources import check_hub_id
from lerobot_policy_gpl.model_card import format_model_card

POLICY_CONFIG_FILE = "config.json"
MODEL_CARD_FILE = "README.md"
NEW_REPOSITORY_FILES = {".gitattributes"}  # The Hub creates these.


def push(run: str | Path, repo_id: str, *, public: bool = False, overwrite: bool = False) -> str:
    """Upload a run's manifest, weights, config and any alarm, and a model card, in one commit.

    Args:
        run: The run's directory. Its other files are not uploaded.
        repo_id: The repository, as OWNER/NAME. It is created if it does not exist.
        public: Whether a new repository is public.
        overwrite: Whether to commit to a repository that already has files.

    Returns:
        The repository's URL.

    Raises:
        Refusal: If the run is unreadable, the repository has files and `overwrite` is false, or the upload fails.
    """
    check_hub_id(repo_id)
    run_directory = Path(run).expanduser()
    manifest = Manifest.from_directory(run_directory)
    manifest.read_weights(run_directory)  # Verifies their hash.
    operations = _build_commit_operations(run_directory, manifest, repo_id)

    api = HfApi()
    try:
        url = api.create_repo(repo_id, private=not public, exist_ok=True)
        existing_files = set(api.list_repo_files(repo_id)) - NEW_REPOSITORY_FILES
        if existing_files and not overwrite:
            raise StorageError(f"{repo_id} already has files. Choose another id, or add --overwrite to replace them.")
        api.create_commit(repo_id, operations, commit_message=f"Add GPL run {manifest.id}")
    except (OSError, HTTPError) as error:
        cause = summarize_error(error)
        raise StorageError(f"Cannot push to {repo_id} ({cause}). Check the id, and run `hf auth login`.") from error
    return str(url)


def _build_commit_operations(run_directory: Path, manifest: Manifest, repo_id: str) -> list[CommitOperationAdd]:
    """Return the files to upload, with all local paths removed from their contents."""
    is_local_base = Path(manifest.base.source).is_absolute()
    manifest = _redact_paths(manifest)
    check_path = run_directory / CHECK_RESULT_FILE
    check = json.loads(check_path.read_bytes()) if check_path.exists() else None
    policy_config = json.loads((run_directory / POLICY_CONFIG_FILE).read_bytes())
    policy_config |= {"base": None, "pretrained_path": None}
    weights_filename = get_weights_filename(manifest.id)
    contents: dict[str, bytes | Path] = {
        MANIFEST_FILE: manifest.model_dump_json(indent=2).encode(),
        weights_filename: run_directory / weights_filename,
        POLICY_CONFIG_FILE: json.dumps(policy_config, indent=4).encode(),
        MODEL_CARD_FILE: format_model_card(manifest, check, repo_id, is_local_base).encode(),
    }
    if Alarm.from_directory(run_directory, manifest.id) is not None:
        contents[ALARM_FILE] = run_directory / ALARM_FILE
    return [CommitOperationAdd(filename, content) for filename, content in contents.items()]


def _redact_paths(manifest: Manifest) -> Manifest:
    """Return `manifest` with `_redact_path` applied to its base and its datasets."""
    base = manifest.base.model_copy(update={"source": _redact_path(manifest.base.source)})
    summary = manifest.dataset
    if summary is not None:
        sources = [source.model_copy(update={"location": _redact_path(source.location)}) for source in summary.sources]
        summary = summary.model_copy(update={"sources": tuple(sources)})
    return manifest.model_copy(update={"base": base, "dataset": summary})


def _redact_path(source: str) -> str:
    """Reduce a local path to its last component. It stays absolute, so that it is not taken for a Hub id."""
    return f"/{Path(source).name}" if Path(source).is_absolute() else source
