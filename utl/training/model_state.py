"""The state of a model in training, including attributes that its state dict omits.

A loss may count its calls in an attribute, keep a running average, or draw from `self.generator`.
A resumed run needs those values to reach the same weights.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from utl.common.errors import UTLError

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
_SCALAR_TYPES = (type(None), bool, int, float, str)
_SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}

type EncodedValue = tuple[str, Any]  # a type tag, and data that loads with `weights_only`
type AttributeState = dict[str, dict[str, EncodedValue]]  # by module name and attribute name


class _UnsupportedValueError(Exception):
    """The value is not made of scalars, tensors and built-in containers."""


def capture_attributes(model: nn.Module) -> AttributeState:
    """Return the buffers and attributes of every submodule, except those of unsupported types."""
    state: AttributeState = {}
    for module_name, module in model.named_modules():
        state[module_name] = {}
        for name, value in (vars(module) | module._buffers).items():
            if name in _MODULE_INTERNALS:
                continue
            if isinstance(value, torch.Generator):
                state[module_name][name] = "generator", value.get_state()
            elif isinstance(value, torch.optim.Optimizer):
                state[module_name][name] = "optimizer", value.state_dict()
            else:
                with suppress(_UnsupportedValueError):
                    state[module_name][name] = _encode_value(value)
    return state


def check_attributes(model: nn.Module, state: AttributeState) -> None:
    """Raise if `state` has a submodule, generator or optimizer that `model` lacks."""
    modules = dict(model.named_modules())
    missing_names = [name for name in state if name not in modules]
    missing_names += [
        name
        for module_name, module in modules.items()
        for name, (tag, _) in state.get(module_name, {}).items()
        if tag in ("generator", "optimizer") and getattr(module, name, None) is None
    ]
    if missing_names:
        raise UTLError(
            f"The method creates {missing_names[0]} during training, and not in its constructor."
        )


def restore_attributes(model: nn.Module, state: AttributeState, device: torch.device) -> None:
    """Set the attributes that differ from `state`. The others keep their identity and aliases."""
    current_state = capture_attributes(model)
    for module_name, module in model.named_modules():
        for name, (tag, data) in state.get(module_name, {}).items():
            if tag == "generator":
                getattr(module, name).set_state(data)
            elif tag == "optimizer":
                getattr(module, name).load_state_dict(data)
            elif not _are_equal(current_state[module_name].get(name), (tag, data)):
                setattr(module, name, _decode_value((tag, data), device))


def _encode_value(value: Any) -> EncodedValue:
    if type(value) in _SCALAR_TYPES:
        return "scalar", value
    if isinstance(value, Tensor) and not value.requires_grad:
        tag = "host tensor" if value.device.type == "cpu" else "device tensor"
        return tag, value.detach().cpu().clone()  # a view would be saved with its whole storage
    if type(value) in _SEQUENCE_TYPES.values():
        return type(value).__name__, [_encode_value(item) for item in value]
    if type(value) is dict:
        return "dict", [_encode_value(item) for item in value.items()]
    raise _UnsupportedValueError


def _decode_value(encoded: EncodedValue, device: torch.device) -> Any:
    tag, data = encoded
    if tag in ("scalar", "host tensor"):
        return data
    if tag == "device tensor":
        return data.to(device)
    container_type = dict if tag == "dict" else _SEQUENCE_TYPES[tag]
    return container_type(_decode_value(item, device) for item in data)


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first == second)
