"""The cache of the weights' hashes."""

import hashlib
import os
from unittest.mock import patch

import pytest
from huggingface_hub import constants

from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.backbones.hashing import compute_files_sha256


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def weights_path(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    return path


def test_second_load_does_not_hash_the_weights():
    with patch("hashlib.file_digest", wraps=hashlib.file_digest) as file_digest:
        identities = [Checkpoint("pi0-nano").identity for _ in range(2)]
    assert file_digest.call_count == 1
    assert identities[0] == identities[1]


def test_rewrite_with_the_same_size_and_modification_time_is_detected(weights_path):
    status = weights_path.stat()
    compute_files_sha256([weights_path])
    weights_path.write_bytes(b"new")
    os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_files_sha256([weights_path]) == hashlib.sha256(b"new").hexdigest()


def test_shards_are_hashed_as_one_file(weights_path, tmp_path):
    second_shard = tmp_path / "shard"
    for content in (b"one", b"two"):
        second_shard.write_bytes(content)
        assert compute_files_sha256([weights_path, second_shard]) == hashlib.sha256(b"old" + content).hexdigest()


def test_damaged_cache_entry_is_ignored(weights_path, cache_directory):
    expected = compute_files_sha256([weights_path])
    (entry_path,) = cache_directory.rglob("*.json")
    entry_path.write_text("{")
    assert compute_files_sha256([weights_path]) == expected


def test_unwritable_cache_is_ignored(weights_path, cache_directory):
    cache_directory.touch()
    assert compute_files_sha256([weights_path]) == hashlib.sha256(b"old").hexdigest()
