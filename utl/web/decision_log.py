"""The last decision that a review saved for each image, to detect those that an editor dropped.

A spreadsheet saves the whole file as it was when it was opened. The log is in the cache directory,
so that such a loss is also detected after a restart. It never overrides the annotation file.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from utl.common.files import write_atomically


class LogEntry(NamedTuple):
    label: str | None  # None if the decision was withdrawn
    earlier_labels: list[str | None]


class DecisionLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, LogEntry] = {}

    def read_entries(self, labels: Mapping[str, str]) -> None:
        """Read the log, and adopt those of the file's `labels` that no older version had."""
        try:
            stored = json.loads(self._path.read_bytes())
        except (OSError, ValueError):  # the cache may be deleted at any time
            stored = {}
        self._entries = {key: LogEntry(*entry) for key, entry in stored.items()}
        edited_labels = {
            key: labels[key]
            for key, entry in self._entries.items()
            if labels.get(key) not in (None, entry.label, *entry.earlier_labels)
        }
        if edited_labels:
            self.record_changes({key: (None, label) for key, label in edited_labels.items()})

    def record_changes(self, changes: Mapping[str, tuple[str | None, str | None]]) -> None:
        """Record the previous and the new label of each key."""
        for key, (previous_label, label) in changes.items():
            entry = self._entries.get(key, LogEntry(None, []))
            earlier_labels = dict.fromkeys([*entry.earlier_labels, entry.label, previous_label])
            self._entries[key] = LogEntry(label, list(earlier_labels))
        self._write_entries()

    def discard_entries(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._entries.pop(key, None)
        self._write_entries()

    def find_lost_labels(self, labels: Mapping[str, str]) -> dict[str, str | None]:
        """Return the logged label of each key for which the file's `labels` have another."""
        entries = self._entries.items()
        return {key: entry.label for key, entry in entries if labels.get(key) != entry.label}

    def _write_entries(self) -> None:
        write_atomically(self._path, json.dumps(self._entries).encode())
