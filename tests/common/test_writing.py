import os
import re
import stat
from pathlib import Path

import pytest
import torch

from utl.common.errors import UTLError
from utl.common.files import check_writable, write_atomically
from utl.common.serialization import FileFormat, NewerFormatError

FORMAT = FileFormat("things")
OLD_MODELS = sorted((Path(__file__).parents[1] / "release" / "0.2.1").rglob("*.utl"))


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_write_follows_a_symlink_and_keeps_the_mode(tmp_path, mode):
    file, link = tmp_path / "v1", tmp_path / "latest"
    link.symlink_to("v1")
    write_atomically(link, b"first")
    file.chmod(mode)
    write_atomically(link, b"second")
    assert link.is_symlink()
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"second", mode)


@pytest.mark.parametrize("name", ["pipe", "link", "directory", "file/below", "loop", "x" * 300])
def test_unwritable_path_raises_and_is_not_modified(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    for operation in (check_writable, lambda path: write_atomically(path, b"x")):
        with pytest.raises(UTLError, match=name):
            operation(tmp_path / name)
    assert (tmp_path / "link").is_fifo()


def test_check_writable_creates_nothing(tmp_path):
    check_writable(tmp_path / "new" / "directory" / "file")
    assert not list(tmp_path.iterdir())


def test_only_a_file_of_the_same_kind_and_a_known_version_may_be_replaced(tmp_path):
    def write_json(file_format, content):
        file_format.write_json(path, content)

    def write_tensors(file_format, content):
        file_format.write_tensors(path, {"a": torch.ones(9)}, content)

    path = tmp_path / "file"
    for write in (write_json, write_tensors):
        write(FORMAT, {"thing": 1})
        FORMAT.check_replaceable(path, "thing")
        with pytest.raises(UTLError, match=re.escape(str(path))):
            FORMAT.check_replaceable(path, "thing", "other")
        write(FileFormat("things", 2), {"renamed": 1})
        with pytest.raises(NewerFormatError):
            FORMAT.check_replaceable(path, "thing")
    for content in (b"\xff\xd8\xff\xe0 a JPEG", b'{"thing": 1}', b"notes", bytes(99)):
        path.write_bytes(content)
        with pytest.raises(UTLError, match=re.escape(str(path))):
            FORMAT.check_replaceable(path, "thing")


def test_flipped_bit_raises_or_changes_no_value(tmp_path):
    tensors = {"a": torch.ones(2, 3), "b": torch.tensor(True), "c": torch.zeros(0, 2).bfloat16()}
    FORMAT.write_tensors(path := tmp_path / "file", tensors, {"threshold": 0.25})
    content = path.read_bytes()
    error_count = 0
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        try:
            loaded, metadata = FORMAT.read_tensors(path)
        except UTLError:
            error_count += 1
        else:
            assert metadata["threshold"] == 0.25
            torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert error_count > 0.9 * len(content)


@pytest.mark.parametrize("model", OLD_MODELS, ids=lambda path: path.stem)
def test_zeroed_tail_is_detected_without_checksums(tmp_path, model):
    (tmp_path / "model").write_bytes(model.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(UTLError, match=r"model.* tensor "):
        FORMAT.read_tensors(tmp_path / "model")
