"""Makes each Triton launch compile its kernel for a GPU that is not there, and not run it.

This needs a process of its own, in which Triton is not interpreting.
"""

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
