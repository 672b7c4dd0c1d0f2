"""The cache and resource directories, hashing, and atomic file writes."""

from __future__ import annotations

import csv
import errno
import hashlib
import json
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from utl.common.errors import UTLError

RESOURCES = Path(__file__).parents[1] / "resources"


def get_cache_directory() -> Path:
    """Return $UTL_CACHE, or the platform's cache directory for UTL."""
    return Path(os.environ.get("UTL_CACHE") or platformdirs.user_cache_dir("utl")).expanduser()


def hash_json(value: object, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of `value` serialized as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(path: Path) -> None:
    """Raise the error that `write_atomically(path, ...)` would raise, without writing `path`."""
    with convert_write_errors(path):
        target, _ = _resolve_target(path)
        directory = next(parent for parent in target.parents if os.path.lexists(parent))
        # On Windows, `tempfile` retries indefinitely in a directory without write permission.
        probe_path = directory / f".{uuid.uuid4().hex}.partial"
        probe_path.touch()
        probe_path.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that readers see either the old file or the complete new one.

    A symlink is followed. A file that is replaced keeps its mode and owner.
    """
    with convert_write_errors(path):
        target, old_status = _resolve_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            # The replacement of a private file must not be readable by other users meanwhile.
            temporary_path.touch(0o600 if old_status else 0o666)
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if old_status:
                _copy_permissions(old_status, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def _resolve_target(path: Path) -> tuple[Path, os.stat_result | None]:
    """Return `path` with symlinks resolved, and its `stat` result if it exists."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return Path(os.path.realpath(path)), None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise UTLError(f"Cannot write {path}: it is {kind}. Pass the path of a regular file.")
    if not os.access(path, os.W_OK):  # a rename checks only the directory's permissions
        raise UTLError(f"Cannot write {path}: it is read-only. Choose another path.")
    return Path(os.path.realpath(path)), status


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may change the owner
                os.chown(path, owner, group)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` of the block as a `UTLError` that names `path`."""
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some space" if is_disk_full else "Check the path and its permissions"
        raise UTLError(
            f"Cannot write {path}: {error.strerror}. {fix}, or choose another directory. Then run "
            "the same command again; finished work is kept."
        ) from error


def read_resource_table(name: str) -> list[dict[str, str]]:
    """Return the rows of the tab-separated file `name` in utl/resources."""
    with (RESOURCES / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
