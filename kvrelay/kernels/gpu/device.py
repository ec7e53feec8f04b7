"""What the kernels' launches depend on besides their shapes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Triton's interpreter runs no inline assembly."""


class Gpu(NamedTuple):
    """The default suits every supported GPU, and Triton's interpreter too."""

    has_dependent_launch: bool = False
    """From Hopper on, programmatic dependent launch (PDL) lets a kernel start while the previous one ends."""
    has_fp8: bool = False
    """From compute capability 8.9 on, one instruction converts two FP8 values to float16."""
    shared_bytes: int = 99 << 10
    """The shared memory that one program may use."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls()
        capability = torch.cuda.get_device_capability(device)
        properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(capability >= (9, 0), capability >= (8, 9), properties["max_shared_mem"])

    @property
    def launch(self) -> dict[str, object]:
        """The launch options of a kernel that calls `await_previous_kernel`."""
        return {"USE_PDL": True, "launch_pdl": True} if self.has_dependent_launch else {"USE_PDL": False}


@triton.jit
def await_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """A kernel that was launched with PDL must call this before it touches memory that any other kernel writes."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & condition` for a scalar condition. Triton's interpreter gives that expression a wrong type."""
    return tl.where(condition, mask, False)


@triton.jit
def pointer_at(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Load an address from an int64 table."""
    return tl.load(word).to(tl.pointer_type(DTYPE))
