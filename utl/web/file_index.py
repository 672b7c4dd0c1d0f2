"""The current paths of image files by content hash, while users rename, replace and delete them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from utl.cache.file_hashes import use_hash_cache
from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.images.file_discovery import list_entries, list_images
from utl.images.image_ref import ImageRef


class FileStatus(NamedTuple):
    """The fields of `os.stat` that change with a file's content."""

    size: int
    inode: int
    modification_time: int
    change_time: int


def read_file_status(path: str | Path) -> FileStatus | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return FileStatus(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return None


def is_valid_cell(text: str) -> bool:
    """Return whether `text` survives a CSV round trip: no control character, no trailing space."""
    return text == to_printable(text).rstrip()


class FileIndex:
    """Tracks files by absolute path. A file is hashed again only if its status has changed."""

    def __init__(self) -> None:
        self.revision = 0  # incremented whenever the content of a tracked path changes
        self.search_directories: Sequence[Path] = ()  # searched recursively for moved files
        self._statuses: dict[str, FileStatus | None] = {}
        self._hashes: dict[str, str] = {}  # by path, of the readable files
        self._paths_by_hash: dict[str, list[str]] = {}
        self._last_locations: dict[str, tuple[str, int]] = {}  # by hash: directory and file size

    def get_hash(self, path: str) -> str | None:
        return self._hashes.get(os.path.abspath(path))

    def get_paths(self, file_hash: str | None) -> list[str]:
        return self._paths_by_hash.get(file_hash or "", [])

    def locate_image(self, image: ImageRef) -> ImageRef | None:
        """Return `image` at a path that has its content, or None if there is none."""
        paths = self.get_paths(image.identity.key)
        if not paths:
            return None
        if os.path.abspath(image.name) in paths:
            return image
        frame = replace(image.frame, name=paths[0])
        frame.set_identity(image.identity)
        return replace(frame, region=image.region._replace(frame=frame)) if image.region else frame

    def update_paths(self, paths: Iterable[str]) -> bool:
        """Track `paths`, and return whether the content of any has changed."""
        statuses = {path: read_file_status(path) for path in map(os.path.abspath, paths)}
        changed_paths = [path for path in statuses if statuses[path] != self._statuses.get(path)]
        self._statuses |= statuses
        if not changed_paths:
            return False
        hashes = dict(self._hashes)
        for path in changed_paths:
            hashes.pop(path, None)
        images = [ImageRef(path) for path in changed_paths if statuses[path]]
        with use_hash_cache(images):
            for image in images:
                with suppress(UTLError):  # an unreadable file counts as missing
                    hashes[image.name] = image.key
        if hashes == self._hashes:
            return False
        paths_by_hash = defaultdict(list)
        for path, file_hash in hashes.items():
            if status := self._statuses[path]:
                self._last_locations[file_hash] = os.path.dirname(path), status.size
            paths_by_hash[file_hash].append(path)
        self._hashes = hashes
        self._paths_by_hash = dict(paths_by_hash)
        self.revision += 1
        return True

    def scan_files(self) -> None:
        """Check all tracked paths, and search for any content that is no longer at one of them."""
        self.update_paths(list(self._statuses))
        lost_hashes = self._last_locations.keys() - self._paths_by_hash.keys()
        if not lost_hashes:
            return
        locations = [self._last_locations[file_hash] for file_hash in lost_hashes]
        candidates: list[str] = []
        for directory in self.search_directories:
            with suppress(UTLError):  # it may have been removed
                candidates += [image.name for image in list_images(directory)]
        for parent in {parent for parent, _ in locations}:
            with suppress(UTLError):
                candidates += [entry.path for entry in list_entries(parent)]
        sizes = {size for _, size in locations}
        self.update_paths(
            path
            for path in candidates
            if (status := read_file_status(path)) and status.size in sizes and is_valid_cell(path)
        )
