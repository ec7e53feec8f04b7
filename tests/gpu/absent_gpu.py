"""Makes each Triton launch compile its kernel for a GPU that is not there, and not run it.

This needs a process of its own, in which Triton is not interpreting.
"""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget


def compile_launches(capability):
    """Return a dict that gains each kernel as it is compiled."""
    compiled = {}

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    def compile_only(function, grid):
        def launch(*arguments, **keywords):
            kernel = function.run(*arguments, grid=grid, warmup=True, **keywords)
            compiled[kernel.hash] = kernel

        return launch

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only
    torch.set_flush_denormal(True)  # No kernel runs, so results are uninitialized memory.
    return compiled


def described(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    # The weights are unpacked before the last product. If their layout is wrong, threads exchange them there.
    before_products = kernel.asm["ptx"].rpartition("mma")[0]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "exchanges": len(re.findall(r"st\.shared|stmatrix|shfl", before_products)),
    }
