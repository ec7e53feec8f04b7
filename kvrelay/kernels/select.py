"""Picks the device, dtype and kernels that are fastest on this machine."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
VECTOR_NEEDS = (
    "the vector kernels need x86-64 Linux with AVX2 or AVX-512, and g++ 10 or newer when kvrelay is installed"
)


def select_kernels(
    device: str = "cpu",
    dtype: str = "auto",
    name: str = "auto",
    is_lossless: Callable[[torch.dtype], bool] = lambda _: True,
) -> Kernels:
    """Return the kernel set. `dtype` auto is the first fast 16-bit type that `is_lossless`, or else float32."""

    def choose(fast: Iterable[torch.dtype]) -> torch.dtype:
        return DTYPES.get(dtype) or next(filter(is_lossless, fast), torch.float32)

    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError(f"device is cuda, but torch {torch.__version__} finds no GPU; use --device cpu")
    if device == "cuda":
        # cuDNN's attention builds a plan for each new sequence length, which takes far longer than a step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if device == "cuda" and name in ("auto", "triton"):
        if (problem := _triton_problem()) is None:
            from kvrelay.kernels.gpu.layers import TritonKernels

            return TritonKernels(torch.device(device), choose([torch.bfloat16, torch.float16]))
        if name == "triton":
            raise SetupError(f"kernels triton cannot run here: {problem}")
        log.warning("Running on the slower reference kernels: %s", problem)
    elif name == "triton":
        raise SetupError(f"kernels triton need device cuda, and this worker's is {device}")
    candidates = vector_sets() if device == "cpu" else []
    if name == "auto":
        name = candidates[0] if candidates else "reference"
        if device == "cpu" and not candidates:
            log.warning("Running on the slower reference kernels: %s", VECTOR_NEEDS)
    if name == "reference":
        return ReferenceKernels(torch.device(device), choose(_fast_torch_dtypes(device)))
    if name not in candidates:
        reason = f"this processor runs {', '.join(candidates)}" if candidates else VECTOR_NEEDS
        raise SetupError(f"kernels {name} cannot run here with device {device}: {reason}")

    from kvrelay.kernels.vector import VectorKernels

    # Decode is memory-bound, so bfloat16 is faster even on processors that must convert it to float32.
    return VectorKernels(name, choose([torch.bfloat16]))


def vector_sets() -> list[str]:
    """Return the names of the compiled CPU kernel sets that can run here, in order of preference."""
    try:
        from kvrelay.kernels.vector import runnable
    except ImportError:
        return []
    return runnable()


def _triton_problem() -> str | None:
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        return f"Triton needs a GPU of compute capability 8.0 or more, and this has {'.'.join(map(str, capability))}"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # This makes Triton compile its driver module.
    except Exception as error:
        return f"Triton needs to be installed, with a C compiler and Python's headers: {error!r}"
    return None


def _fast_torch_dtypes(device: str) -> Iterator[torch.dtype]:
    if device == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            yield torch.bfloat16
        yield torch.float16
    elif getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)():
        yield torch.bfloat16
