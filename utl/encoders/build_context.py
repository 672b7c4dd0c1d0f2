"""The context in which models are built, isolated from the calling program's global state."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from utl.common.errors import UTLError
from utl.encoders.devices import CPU, disable_gradients

RANDOM_FUNCTIONS = {"rand", "randn", "normal_", "uniform_", "kaiming_uniform_", "trunc_normal_"}
MAX_CAUSE_LENGTH = 300  # characters


class _PrivateGeneratorMode(TorchFunctionMode):
    """Draw this thread's initial weights from a private generator, not from the global one."""

    generator = torch.Generator()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__name__", "") in RANDOM_FUNCTIONS:
            kwargs["generator"] = self.generator
        return func(*args, **kwargs)


@contextmanager
def _suppress_open_clip_logs() -> Iterator[None]:
    """Drop this thread's open_clip log records, which warn of weights that are then replaced."""
    thread_id = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    open_clip_logger = logging.getLogger("open_clip.factory")
    open_clip_logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        open_clip_logger.removeFilter(is_from_another_thread)


@contextmanager
def guard_model_build(name: str, device: torch.device = CPU) -> Iterator[None]:
    """Guard the construction of the model `name`. Any exception is re-raised as a `UTLError`."""
    with CPU, disable_gradients(device), _PrivateGeneratorMode(), _suppress_open_clip_logs():
        try:
            yield
        except UTLError:
            raise
        except Exception as error:  # an invalid model config can raise any exception type
            cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
            raise UTLError(
                f"Cannot build {name} ({type(error).__name__}: {cause}). Check that its weights "
                "match its architecture."
            ) from error
