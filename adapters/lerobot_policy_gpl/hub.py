"""The source of a base, a run or a dataset: a local directory, or a repository on the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HTTPError, RepositoryNotFoundError, RevisionNotFoundError, XetDownloadError

from gpl.errors import CheckpointError, ConfigError, DatasetError, summarize_error
from gpl.utils.sources import find_directory, split_revision

# After its last retry, the Hub's client raises its HTTP library's own error, or a `RuntimeError` from Xet storage.
DOWNLOAD_ERRORS = (OSError, ValueError, RuntimeError, HTTPError, XetDownloadError)


class ArtifactSource:
    """A directory or a Hub repository. The first fetch pins a repository to one commit.

    Args:
        source: A directory, or a Hub id with an optional `@REVISION`. A `Path` is never a Hub id.
        revision: A branch, tag or commit of the repository. It is ignored for a directory.
        kind: What the source holds, for error messages. "dataset" also selects the Hub's dataset repositories.
        hint: Text to append to the error message for an invalid `source`.

    Attributes:
        directory: The absolute directory, or None for a Hub repository.
        name: The absolute directory or the Hub id, without a revision.
        revision: The requested revision, or the commit hash after a fetch. It is None for a directory.

    Raises:
        Refusal: If `source` is neither a directory nor a Hub id, or it names another revision than `revision`.
    """

    def __init__(
        self,
        source: str | Path,
        revision: str | None = None,
        kind: str = "run",
        hint: str = "",
    ) -> None:
        self.directory = find_directory(source, kind, hint)
        self.kind = kind
        self.name = str(self.directory)
        self.revision = None
        if self.directory is None:
            self.name, named_revision = split_revision(str(source))
            if named_revision and revision and named_revision != revision:
                raise ConfigError(f"{source} names a revision, and revision={revision!r} names another. Give only one.")
            self.revision = named_revision or revision

    def fetch_files(self, *patterns: str) -> Path:
        """Download the matching files, unless the source is a directory.

        Args:
            patterns: Glob patterns, relative to the root of the source.

        Returns:
            A local directory that contains at least the matching files.

        Raises:
            DatasetError: If the download of a dataset fails.
            CheckpointError: If the download of a base or a run fails.
        """
        if self.directory:
            return self.directory
        is_dataset = self.kind == "dataset"
        try:
            snapshot_path = snapshot_download(
                self.name,
                repo_type="dataset" if is_dataset else "model",
                revision=self.revision,
                allow_patterns=list(patterns),
            )
        except DOWNLOAD_ERRORS as error:
            error_type = DatasetError if is_dataset else CheckpointError
            raise error_type(self._describe_download_error(error)) from error
        snapshot_directory = Path(snapshot_path)
        self.revision = snapshot_directory.name  # The Hub's cache names a snapshot by its commit hash.
        return snapshot_directory

    def _describe_download_error(self, error: Exception) -> str:
        cause = summarize_error(error)
        if isinstance(error, RevisionNotFoundError):
            return f"The {self.kind} {self.name} has no revision {self.revision!r}. Name a branch, a tag or a commit."
        if isinstance(error, RepositoryNotFoundError):
            return (
                f"There is no directory {self.name}, and the Hub returned no {self.kind} with that id ({cause}). "
                "Check the name, and run `hf auth login` if it is private."
            )
        return (
            f"There is no directory {self.name}, and the download of that {self.kind} from the Hub failed ({cause}). "
            "Check the name, the connection and the free disk space, and try again."
        )
