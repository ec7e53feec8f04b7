"""Measures the hardware's limits and a process's peak memory, which the other benchmarks compare kvrelay with."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from kvrelay.kernels.interface import LinearSpec
from kvrelay.kernels.memory import HugePageArena
from kvrelay.kernels.select import select_kernels
from kvrelay.timing import best_s

MATRIX_SIZE = 2048


@contextmanager
def on_cores(cores: Sequence[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class CoreLimits:
    """Each limit is the best of several tries, with a library's code and with kvrelay's kernels."""

    def __init__(self, weight_bytes: int) -> None:
        kernels = select_kernels(dtype="bfloat16")
        self._row = torch.randn(1, MATRIX_SIZE)
        self._square_float32 = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
        self._square = self._square_float32.bfloat16()
        self._square_layer = kernels.linear(LinearSpec(self._square))
        self._words = HugePageArena().zeros((weight_bytes // 4,), torch.int32).fill_(1).numpy()
        # This layer is in float32, because the kernels compress bfloat16 weights.
        tall = LinearSpec(self._row.repeat(weight_bytes // 4 // MATRIX_SIZE, 1))
        self._tall_layer = select_kernels(dtype="float32").linear(tall)

    def read_weights_s(self) -> float:
        """Return the time to read as many bytes as the weights have, from huge pages."""
        variants = (lambda: np.max(self._words), lambda: self._tall_layer(self._row))
        return min(best_s(variant, tries=5) for variant in variants)

    def flops_per_s(self) -> float:
        """Return the best matrix multiplication rate. Without bfloat16 instructions, torch is faster in float32."""
        variants = (
            lambda: self._square @ self._square.T,
            lambda: self._square_float32 @ self._square_float32.T,
            lambda: self._square_layer(self._square),
        )
        return 2 * MATRIX_SIZE**3 / min(best_s(variant, 3, 1.0) for variant in variants)


def peak_bytes(pid: int) -> int:
    """Return the peak resident memory of a process, on Linux."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
