"""Work distribution under `torchrun`. Processes share files, and use no process group."""

from __future__ import annotations

import os
from collections.abc import Sequence


def get_rank_and_world_size() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def shard_by_rank[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return every `world_size`-th item, starting at this process's rank."""
    rank, world_size = get_rank_and_world_size()
    return items[rank::world_size]


def rotate_by_rank[Item](items: Sequence[Item]) -> list[Item]:
    """Return all `items`, rotated so that each rank starts filling a shared cache elsewhere."""
    rank, world_size = get_rank_and_world_size()
    start = len(items) * rank // world_size
    return [*items[start:], *items[:start]]
