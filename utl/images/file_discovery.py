"""Discovery of the image files in a directory tree."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from utl.common.errors import UTLError
from utl.common.escaping import to_printable
from utl.images.decoding import open_header
from utl.images.image_ref import ImageRef

# A file with one of these suffixes counts as an image, so failing to decode it is an error.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
)
# These may have an image header, but Pillow would decode only a preview or a fragment.
EXCLUDED_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
    *(".thm", ".part", ".partial", ".crdownload"),
)
# Entries that operating systems, network drives and tools create, in lower case.
HIDDEN_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
    *("__macosx", "__pycache__", "@eadir", "system volume information"),
}
SYSTEM_DIRECTORIES = {
    *("$recycle.bin", "#recycle", "@recycle", "network trash folder", "temporary items"),
    *("lost+found", "found.000", "#snapshot", "@recently-snapshot", "@tmp"),
}

logger = logging.getLogger(__name__)


class DirectoryListing(NamedTuple):
    images: list[ImageRef]
    non_image_paths: list[str]  # the paths of the files that are not images


def is_hidden(name: str) -> bool:
    """Return whether an entry of this name is skipped without a warning."""
    return name.startswith(".") or name.lower() in HIDDEN_NAMES


def is_system_directory(name: str) -> bool:
    return name.lower() in SYSTEM_DIRECTORIES


def list_directory(directory: Path) -> DirectoryListing:
    """List `directory` recursively, following symlinks. Skip hidden and system entries."""
    listing = DirectoryListing([], [])
    for entry in sorted(_walk_files(directory), key=lambda entry: entry.path):
        if is_image(entry):
            listing.images.append(ImageRef(entry.path))
        else:
            listing.non_image_paths.append(entry.path)
    return listing


def list_images(directory: Path) -> list[ImageRef]:
    return list_directory(directory).images


def warn_about_non_images(paths: Sequence[str]) -> None:
    """Log a warning that the non-image files `paths` are skipped."""
    if len(paths) == 1:
        logger.warning("Skipping 1 file that is not an image: %s", to_printable(paths[0]))
    elif paths:
        message = "Skipping %d files that are not images, such as %s"
        logger.warning(message, len(paths), to_printable(paths[0]))


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the direct children of `directory` that are not hidden, sorted by name."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [entry for entry in entries if not is_hidden(entry.name)]
    except OSError as error:
        raise UTLError(
            f"Cannot list {directory}: {error.strerror}. Check its permissions."
        ) from error
    return sorted(visible_entries, key=lambda entry: entry.name)


def is_image(entry: os.DirEntry[str]) -> bool:
    """Decide by the suffix, or by the file's header if the suffix is not a known one."""
    name = entry.name.lower()
    if entry.is_symlink() and not os.path.exists(entry):  # decoding reports the broken symlink
        return name.endswith(IMAGE_SUFFIXES)
    if not entry.is_file() or name.endswith(EXCLUDED_SUFFIXES):
        return False
    if name.endswith(IMAGE_SUFFIXES):
        return True
    try:
        with open(entry, "rb") as file, open_header(file):
            return True
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow raises many exception types on an invalid header
        return False


def _walk_files(root: Path) -> Iterator[os.DirEntry[str]]:
    visited = set(root.resolve().parents)  # a symlink to an ancestor would reach other classes
    pending = [str(root)]
    while pending:
        directory = pending.pop()
        real_path = Path(directory).resolve()
        if real_path in visited:
            continue
        visited.add(real_path)
        for entry in reversed(list_entries(directory)):
            is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_directory:
                yield entry
            elif not is_system_directory(entry.name):
                pending.append(entry.path)
