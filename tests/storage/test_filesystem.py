"""File trees."""

import os

import pytest

from convline.errors import UnreadableImageError
from convline.storage.filesystem import DirectoryTree, LfsPointerError, validate_not_lfs_pointer


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="prefetch needs Linux")
def test_prefetch_leaks_no_descriptors_and_defers_errors(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"content")
    (tmp_path / "directory").mkdir()
    tree = DirectoryTree(tmp_path)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    tree.prefetch(["missing.jpg", "directory", "a.jpg"])
    assert len(os.listdir("/proc/self/fd")) == descriptor_count
    assert tree.read_bytes("a.jpg") == b"content"
    with pytest.raises(UnreadableImageError, match="No such file"):
        tree.read_bytes("missing.jpg")


def test_lfs_pointer_error_names_file_and_remedy():
    validate_not_lfs_pointer("labels.csv", b"version,label\n")
    with pytest.raises(LfsPointerError, match=r"labels\.csv.*git lfs pull"):
        validate_not_lfs_pointer("labels.csv", b"version https://git-lfs.github.com/spec/v1\n")
