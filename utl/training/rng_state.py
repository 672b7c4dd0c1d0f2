"""A run's private state of the global random generators, which dropout and user code draw from."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from utl.common.files import hash_json

_rng_lock = threading.RLock()  # runs in two threads would otherwise restore each other's states


@dataclass
class _InactiveState:
    """The state that a global generator is not using now."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    state: Any

    def swap(self) -> None:
        active_state = self.get_state()
        self.set_state(self.state)
        self.state = active_state


class RngState:
    """A context manager in which PyTorch, NumPy and Python draw from a stream seeded by `seed`.

    The caller's states are restored on exit, and the stream continues on the next entry.
    With `seed` None it does nothing.
    """

    def __init__(self, seed: int | None, stream_name: object) -> None:
        self._states: list[_InactiveState] = []
        if seed is None:
            return
        seed = int(hash_json(["global", seed, stream_name], 8), 16)
        numpy_state = np.random.RandomState(seed).get_state()
        self._states = [
            _InactiveState(random.getstate, random.setstate, random.Random(seed).getstate()),
            _InactiveState(np.random.get_state, np.random.set_state, numpy_state),
        ]
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            state = torch.Generator(generator.device).manual_seed(seed).get_state()
            self._states.append(_InactiveState(generator.get_state, generator.set_state, state))

    def __enter__(self) -> None:
        if self._states:
            _rng_lock.acquire()
            self._swap_states()

    def __exit__(self, *exception_info: object) -> None:
        if self._states:
            self._swap_states()
            _rng_lock.release()

    def _swap_states(self) -> None:
        for state in self._states:
            state.swap()
