"""The arguments that the compiled CPU kernels share. They take raw addresses, so each tensor is checked first."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.interface import Norm

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Target(NamedTuple):
    instruction_set: int
    lanes: int
    dtype: int

    @property
    def fields(self) -> tuple[int, int, int, int]:
        """A call runs on as many threads as torch's own operations would on the calling thread."""
        return (*self, torch.get_num_threads())


def checked_address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not (tensor.is_contiguous() and tensor.is_cpu):
        raise ValueError(
            f"expected a contiguous {dtype} tensor of shape {shape} on the CPU, got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


def optional_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def in_float32(norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    return replace(norm, weight=norm.weight.float(), bias=None if norm.bias is None else norm.bias.float())


def norm_fields(norm: Norm | None) -> tuple[int, int, float, bool]:
    if norm is None:
        return (0, 0, 0.0, False)
    return (norm.weight.data_ptr(), optional_address(norm.bias), norm.eps, norm.centered)
