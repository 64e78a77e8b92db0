"""Atomic writes and output path checks."""

import pytest

from gpl.errors import StorageError
from gpl.utils.files import check_writable, open_atomic_path, write_atomically


def test_write_creates_parents_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "directory" / "file"
    write_atomically(path, b"content")
    assert path.read_bytes() == b"content"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("error_type", "raised_type"), [(OSError, StorageError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_failed_write_keeps_the_previous_file_and_removes_the_temporary_file(tmp_path, error_type, raised_type):
    path = tmp_path / "file"
    path.write_bytes(b"previous")
    with pytest.raises(raised_type), open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(b"incomplete")
        raise error_type
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]


def test_failed_rename_removes_the_temporary_file(tmp_path):
    directory = tmp_path / "directory"
    directory.mkdir()
    with pytest.raises(StorageError):
        write_atomically(directory, b"content")
    assert list(tmp_path.iterdir()) == [directory]


def test_error_before_the_temporary_file_exists_is_not_masked(tmp_path):
    with pytest.raises(RuntimeError), open_atomic_path(tmp_path / "file"):
        raise RuntimeError


@pytest.mark.parametrize(
    ("relative_path", "is_directory", "expected_message"),
    [
        ("file", True, "is a file"),
        (".", False, "is a directory"),
        ("file/child", False, "Cannot write"),
    ],
)
def test_unusable_output_path_raises(tmp_path, relative_path, is_directory, expected_message):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=expected_message):
        check_writable(tmp_path / relative_path, is_directory)
