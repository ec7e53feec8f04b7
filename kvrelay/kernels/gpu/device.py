"""What the kernels' launches depend on besides their shapes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SMALLEST_SHARED_BYTES = 99 << 10


class Gpu(NamedTuple):
    """The defaults describe the least that a supported GPU has, and suit Triton's interpreter too."""

    shared_bytes: int = SMALLEST_SHARED_BYTES
    """The most shared memory that one program may use."""
    has_dependent_launch: bool = False
    """From Hopper on, programmatic dependent launch (PDL) lets a kernel start while the previous one ends."""

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls()
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(properties.shared_memory_per_block_optin, properties.major >= 9)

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
