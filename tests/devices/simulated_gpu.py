"""A GPU simulated on the CPU, to check the device placement of tensors.

Storages are tagged as `cuda:0`, and each PyTorch call is checked against CUDA's constraints: no
mixed devices, no NumPy view, no CPU generator, and no nondeterministic backward pass. As `mps:0`,
float64 is a violation too. All arithmetic runs on the CPU.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Functions that accept tensors on different devices. Indexing is checked separately.
CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "expand_as", "view_as", "reshape_as", "tensor_split", "backward", "grad"),
    *("__set__", "__deepcopy__", "_has_compatible_shallow_copy_type"),
}
SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "nonzero", "unique", "bincount", "__bool__", "__float__", "__int__"),
}


def is_on_gpu(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)


def find_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def mark_storages(result, on_gpu):
    """Tag the storage of each tensor in `result`, and return `result`."""
    for tensor in find_tensors(result):
        if not tensor.is_mkldnn and not tensor.is_meta:
            tensor.untyped_storage().on_gpu = on_gpu
    return result


class SimulatedGPU(TorchFunctionMode):
    """Record how the intercepted PyTorch calls would behave on a GPU.

    `violations` holds a message, with its source line, for each call that breaks a constraint.
    `synchronization_count` counts the calls that would block until the GPU is idle.
    """

    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type, 0)
        self.violations = set()
        self.gpu_call_count = 0
        self.synchronization_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        kwargs = dict(kwargs or {})
        if name == "__get__" and is_on_gpu(args[0]):
            overrides = {"device": self.device, f"is_{self.device.type}": True, "is_cpu": False}
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in overrides:
                return overrides[attribute]
            return mark_storages(func(*args), True)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move_tensor(name, *args, **kwargs)
        inputs = find_tensors(args, kwargs)
        device = kwargs.get("device")
        on_gpu = any(map(is_on_gpu, inputs))
        if device is not None and name != "_parse_to":
            on_gpu = torch.device(device).type == self.device.type
            kwargs["device"] = "cpu" if on_gpu else device
        elif on_gpu:
            self._check_call(name, args, inputs)
            if name in CROSS_DEVICE_FUNCTIONS and isinstance(args[0], Tensor):
                on_gpu = is_on_gpu(args[0])
        if on_gpu and kwargs.get("generator") is not None:
            self._record_violation(f"{name} samples on the GPU from a CPU generator")
        self.gpu_call_count += on_gpu
        result = func(*args, **kwargs)
        is_input_returned = any(result is tensor for tensor in inputs)  # as by as_tensor
        if device is not None and is_input_returned and is_on_gpu(result) != on_gpu:
            result = result.clone()
        return self._mark_result(result, True) if on_gpu else result

    def _move_tensor(self, name, tensor, *args, copy=False, **kwargs):
        if name == "type_as" or (args and isinstance(args[0], Tensor)):
            on_gpu = is_on_gpu(args[0])
            dtype = args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            on_gpu = is_on_gpu(tensor) if device is None else device.type == self.device.type
        else:
            on_gpu = name == "cuda"
            dtype = None
        is_transfer = on_gpu != is_on_gpu(tensor)
        self.synchronization_count += is_transfer and not kwargs.get("non_blocking")
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or is_transfer,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return self._mark_result(result, on_gpu)

    def _mark_result(self, result, on_gpu):
        has_float64 = any(tensor.dtype == torch.float64 for tensor in find_tensors(result))
        if on_gpu and has_float64 and self.device.type == "mps":
            self._record_violation("mps does not support float64")
        return mark_storages(result, on_gpu)

    def _check_call(self, name, args, inputs):
        """Check a call with at least one input on the GPU. A 0-dim CPU tensor is a scalar."""
        self.synchronization_count += name in SYNCHRONIZING_FUNCTIONS
        if torch.is_grad_enabled() and inputs[0].requires_grad:
            has_duplicates = name == "index_select" and len(inputs[1].unique()) < len(inputs[1])
            is_fused = name == "scaled_dot_product_attention" and inputs[0].ndim == 4
            if has_duplicates or is_fused:
                self._record_violation(f"the gradient of {name} is nondeterministic")
        if name in ("numpy", "__array__"):
            self._record_violation("a GPU tensor is converted to NumPy")
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in find_tensors(args[1]) if index.ndim]
            self.synchronization_count += any(
                not is_on_gpu(index) or index.dtype == torch.bool for index in indices
            )
            if not is_on_gpu(args[0]) and any(map(is_on_gpu, indices)):
                self._record_violation("a CPU tensor is indexed by a GPU tensor")
            is_advanced_indexing = indices or isinstance(args[1], list)
            inputs = [args[0], *find_tensors(args[2:])] if is_advanced_indexing else []
        placements = {is_on_gpu(tensor) for tensor in inputs if tensor.ndim}
        if name not in CROSS_DEVICE_FUNCTIONS and len(placements) > 1:
            self._record_violation(f"{name} mixes devices")

    def _record_violation(self, message):
        caller = next(
            frame
            for frame in reversed(traceback.extract_stack())
            if frame.filename != __file__ and "site-packages" not in Path(frame.filename).parts
        )
        self.violations.add(f"{caller.filename}:{caller.lineno}: {message}")


@contextmanager
def simulate_gpu(device_type="cuda"):
    """Make the device `cuda` or `mps` available by name, and yield its `SimulatedGPU`."""
    return_values = {
        "device_count": 1,
        "get_device_properties": mock.Mock(total_memory=4 * 2**30),
        "get_device_capability": (7, 5),
    }
    functions = {name: mock.Mock(return_value=value) for name, value in return_values.items()}
    with mock.patch.multiple(torch.cuda, **functions), SimulatedGPU(device_type) as mode:
        yield mode
