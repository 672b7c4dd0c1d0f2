"""Progress on standard error: a bar in a terminal, and a periodic plain line in a log."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

BAR_DELAY_SECONDS = 1
LOG_INTERVAL_SECONDS = 30


class _LineProgress(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # tqdm passes an empty message to erase a bar
            print(self, file=self.fp, flush=True)
        return False


def track_progress(
    iterable: Iterable[Any] | None = None,
    description: str = "",
    total: int | None = None,
    unit: str = "it",
    **options: Any,
) -> tqdm:
    """Return a tqdm bar to iterate over or `update`. It prints nothing until a delay has passed.

    `options` are passed to tqdm, such as `initial` and `disable`.
    """
    options = {"desc": description, "total": total, "unit": unit, "leave": False, **options}
    if sys.stderr and sys.stderr.isatty():
        return tqdm(iterable, delay=BAR_DELAY_SECONDS, **options)
    interval = LOG_INTERVAL_SECONDS
    return _LineProgress(iterable, delay=interval, mininterval=interval, ncols=0, **options)
