"""Reading Dassl's checkpoints, which pickle a scheduler and its optimizer, without running code."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from utl.common.errors import UTLError

_ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
}


class _ObjectStub(dict[Any, Any]):
    """Replaces a class or function that a pickle references, so that it is never executed."""

    def __init__(self, *_: object) -> None: ...

    def __call__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED_GLOBALS.get(f"{module}.{name}", _ObjectStub)


def load_without_objects(path: str | Path) -> dict[str, Any]:
    """Read the tensors and plain values of a `torch.save` file onto the CPU.

    Any other object becomes a stub, whereas `weights_only` would reject the whole file.
    """
    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    try:
        return dict(torch.load(path, "cpu", pickle_module, weights_only=False))
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise UTLError(f"Cannot read the checkpoint {path} ({error}).") from error
