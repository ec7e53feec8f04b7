"""Makes tensors in host memory follow CUDA's rules about devices, so that code which mixes the two fails with no GPU.

A tensor is on the simulated device if its storage is marked. Most Triton kernels only have their arguments checked.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.gpu.layers import TritonKernels

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def placed(result, on_device):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_device = on_device
    return result


def moved(tensor, *arguments, **keywords):
    """This is `Tensor.to`."""
    was_on_device = on_device = is_on_device(tensor)
    dtype = tensor.dtype
    for target in (*arguments, *keywords.values()):
        if isinstance(target, Tensor):
            on_device, dtype = is_on_device(target), target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, torch.device | str):
            on_device = torch.device(target).type == "cuda"
    return placed(tensor.to(dtype, copy=keywords.get("copy", False) or on_device != was_on_device), on_device)


class DeviceRules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if func == Tensor.device.__get__:
            return CUDA if is_on_device(args[0]) else CPU
        if func in (Tensor.to, Tensor.cpu):
            return moved(*args, **kwargs) if func is Tensor.to else moved(args[0], CPU)
        if func is Tensor.pin_memory:
            assert not is_on_device(args[0]), "only host memory can be pinned"
            return args[0].clone()
        if func is Tensor.copy_:
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            return placed(func(*args, **kwargs | {"device": CPU}), torch.device(kwargs["device"]).type == "cuda")

        operands = tensors_in(args, kwargs)
        on_device = any(map(is_on_device, operands))
        if func in INDEXING and is_on_device(args[0]):  # Indices may be on the host, and a slice is assigned by a copy.
            operands = tensors_in(args[2:]) if tensors_in(args[1]) else []
        elif func is Tensor.__setitem__ and not tensors_in(args[1]):
            operands = []
        if on_device:
            assert func not in (Tensor.numpy, Tensor.__array__), "numpy cannot read the device's memory"
            assert all(is_on_device(one) or not one.ndim for one in operands), f"{func} has operands on two devices"
        result = func(*args, **kwargs)
        return placed(result, True) if on_device else result


def _checking_launcher(kernel, grid, launcher=KernelInterface.__getitem__):
    """The launcher checks its tensors' device, and interprets a kernel only if the host reads that kernel's result."""

    def launch(*arguments, **keywords):
        with torch._C.DisableTorchFunction():
            assert all(map(is_on_device, tensors_in(arguments, keywords))), f"{kernel.fn.__name__} reads host memory"
            if kernel.fn.__name__ == "_sample":
                launcher(kernel, grid)(torch.zeros_like(arguments[0]), *arguments[1:], **keywords)
            elif kernel.fn.__name__ == "_copy":
                launcher(kernel, grid)(*arguments, **keywords)

    return launch


@contextmanager
def simulated_cuda():
    """Yield the Triton kernels in float32. A capture runs its action once, and so does each replay."""
    event = Mock(elapsed_time=lambda _: 1.0)
    runtime = {"Event": lambda **_: event, "Stream": Mock(), "stream": nullcontext, "synchronize": Mock()}
    launches = patch.object(KernelInterface, "__getitem__", _checking_launcher)
    with patch.multiple(torch.cuda, **runtime), launches, DeviceRules():
        kernels = TritonKernels(torch.device("cuda"), torch.float32, Gpu())
        kernels.new_recorder = lambda: lambda action: action() or action
        yield kernels
