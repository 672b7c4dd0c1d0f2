"""Download and extraction of a data set. Its directory is created atomically."""

from __future__ import annotations

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from utl.common.errors import UTLError
from utl.common.progress import track_progress

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**20


class Archive(NamedTuple):
    url: str
    md5: str
    directory_name: str  # its top-level directory


def fetch_archive(archive: Archive, root: Path) -> Path:
    """Extract `archive` into `root` and return its directory, downloading the file if needed."""
    file_name = archive.url.rpartition("/")[2]
    target = root / archive.directory_name
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=root) as staging_directory:
            file = root / file_name
            if not file.is_file():
                file = Path(staging_directory, file_name)
                _download_file(archive.url, file)
            checksum = _compute_md5(file)
            if checksum != archive.md5:
                raise UTLError(
                    f"{file_name} is corrupt or truncated: expected MD5 checksum {archive.md5}, "
                    f"got {checksum}. Delete any copy of it in {root}, and run the command again."
                )
            shutil.unpack_archive(file, staging_directory)
            if not target.exists():  # a concurrent process may have created it
                Path(staging_directory, archive.directory_name).rename(target)
    except (OSError, http.client.HTTPException) as error:
        raise UTLError(
            f"{target} is missing, and fetching {archive.url} failed ({error}). Check the data "
            f"root (--root or $DATA), or download the file manually into {root}."
        ) from error
    return target


def _download_file(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        total_bytes = int(response.headers.get("Content-Length", 0)) or None
        with track_progress(
            None, f"Downloading {path.name}", total_bytes, "B", unit_scale=True
        ) as bar:
            while chunk := response.read(CHUNK_BYTES):
                bar.update(file.write(chunk))


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
