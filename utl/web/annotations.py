"""A review's decisions, keyed by content. The CSV file is their only store, and others may edit it.

A row is about the content that its `content hash` cell names. When that content moves, the row's
path is rewritten. A row without the cell is about the content that its path has when it is read.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from utl.common.files import check_writable, get_cache_directory, hash_json, write_atomically
from utl.data.records import UNLABELLED_LABEL
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef, compute_sample_key
from utl.web.annotation_table import Annotation, AnnotationRow, AnnotationTable
from utl.web.decision_log import DecisionLog
from utl.web.file_index import FileIndex, read_file_status

SCAN_INTERVAL_FACTOR = 20  # the time between two periodic scans, in multiples of a scan's duration
MAX_SCAN_INTERVAL_SECONDS = 30


class AnnotationFile:
    """All attributes and methods, except `lock_and_refresh`, require that lock."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self.list_id = hash_json(os.path.realpath(path))
        self.files = FileIndex()
        self.crop: Box | None = None  # the model's box for rows without one
        self.revision = 0  # incremented whenever the rows, their files or the log change
        self.rows_by_key: dict[str, list[AnnotationRow]] = {}
        self._table = AnnotationTable(path)  # reports an invalid file before the model loads
        self._loaded_status: object = NotImplemented  # differs from every `FileStatus` and None
        self._bound_files_revision: int | None = None
        self._next_scan_time = 0.0
        self._log = DecisionLog(get_cache_directory() / "reviews" / f"{self.list_id}.json")
        self._thread_lock = threading.Lock()
        self._file_lock = FileLock(get_cache_directory() / "locks" / self.list_id)

    @contextmanager
    def lock_and_refresh(
        self, images: Iterable[ImageRef] = (), force_scan: bool = False
    ) -> Iterator[None]:
        """Lock the file, and apply the changes that others made to it and to the image files.

        All files are scanned periodically, and also if the files of `images` have changed.
        """
        with self._thread_lock, self._file_lock:
            status = read_file_status(self.path)
            is_stale = status != self._loaded_status
            if is_stale:
                self._table = AnnotationTable(self.path)
            paths = [path for image in images for path in self.files.get_paths(image.identity.key)]
            paths += [row.path for row in self._table.rows] if is_stale else []
            has_changed = self.files.update_paths(paths)
            if has_changed or force_scan or time.monotonic() >= self._next_scan_time:
                self._scan_files()
            self._loaded_status = status
            if is_stale or self._bound_files_revision != self.files.revision:
                self._bind_rows()
                self._log.read_entries(self.get_labels())
            yield

    def _scan_files(self) -> None:
        start_time = time.monotonic()
        self.files.scan_files()
        interval = SCAN_INTERVAL_FACTOR * (time.monotonic() - start_time)
        self._next_scan_time = start_time + min(interval, MAX_SCAN_INTERVAL_SECONDS)

    def _bind_rows(self) -> None:
        """Set each row's key, and rewrite the paths of the rows whose content has moved."""
        needs_write = False
        for row in self._table.rows:
            current_hash = self.files.get_hash(row.path)
            row.file_hash = row.file_hash or current_hash
            row.key = row.file_hash and compute_sample_key(row.file_hash, row.box or self.crop)
            if row.file_hash != current_hash:
                if paths := self.files.get_paths(row.file_hash):
                    self._table.set_path(row, paths[-1])  # the most recently found
                needs_write |= bool(paths or (row.decision and not row.stored_hash))
        self._bound_files_revision = self.files.revision
        self._index_rows()
        if needs_write:
            self._write_table()

    def _index_rows(self) -> None:
        rows_by_key = defaultdict(list)
        for row in self._table.rows:
            if row.key:
                rows_by_key[row.key].append(row)
        self.rows_by_key = dict(rows_by_key)
        self.revision += 1

    def _write_table(self) -> None:
        self._loaded_status = NotImplemented  # forces a reload if the write fails
        write_atomically(self.path, self._table.to_bytes())
        self._loaded_status = read_file_status(self.path)

    def get_decided_rows(self) -> dict[str, AnnotationRow]:
        """Return the last row with a decision of each key. Its file may be missing."""
        return {row.key: row for row in self._table.rows if row.key and row.decision}

    def get_labels(self) -> dict[str, str]:
        return {key: row.label for key, row in self.get_decided_rows().items()}

    def find_missing_rows(self) -> list[AnnotationRow]:
        """Return the rows with a decision whose content is in no known file."""
        rows = self._table.rows
        return [row for row in rows if row.decision and not self.files.get_paths(row.file_hash)]

    def find_lost_labels(self) -> dict[str, str | None]:
        """Return the decisions that a review saved, and that another program has since reverted."""
        return self._log.find_lost_labels(self.get_labels())

    def discard_lost_labels(self, keys: Iterable[str]) -> None:
        self._log.discard_entries(self.find_lost_labels().keys() & keys)
        self.revision += 1

    def get_annotation(self, key: str) -> Annotation | None:
        """Return the cells of the row that decides `key`, or None if it has no row."""
        rows = self.rows_by_key.get(key, [])
        rows = [row for row in rows if row.decision] or rows
        return Annotation(rows[-1].label, rows[-1].is_picked) if rows else None

    def write_annotations(self, annotations: Mapping[ImageRef, Annotation | None]) -> None:
        """Set a row for each copy of each image. None removes the rows that have no user cells."""
        previous_labels = self.get_labels()
        removed_rows = set()
        for image, annotation in annotations.items():
            rows = list(self.rows_by_key.get(image.key, []))
            if annotation is None:
                removed_rows |= {row for row in rows if not row.has_user_cells}
            else:
                rows += self._append_rows(image, rows)
            for row in rows:
                self._table.set_label(row, *(annotation or (UNLABELLED_LABEL, False)))
        self._table.remove_rows(removed_rows)
        self._index_rows()
        self._write_table()
        labels = self.get_labels()
        keys = [image.key for image in annotations]
        self._log.record_changes({key: (previous_labels.get(key), labels.get(key)) for key in keys})

    def _append_rows(self, image: ImageRef, rows: list[AnnotationRow]) -> list[AnnotationRow]:
        """Add a row for each file of `image` that `rows` lack. `utl fit` merges them by path."""
        listed_paths = {os.path.realpath(row.path) for row in rows}
        new_rows = []
        for path in self.files.get_paths(image.identity.key):
            if (real_path := os.path.realpath(path)) not in listed_paths:
                listed_paths.add(real_path)
                row = self._table.append_row(path, None if image.box == self.crop else image.box)
                row.file_hash = image.identity.key
                row.key = image.key
                new_rows.append(row)
        return new_rows
