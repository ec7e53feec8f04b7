"""Estimates the memory that a checkpoint will take once it is loaded."""

from itertools import filterfalse
from pathlib import Path

import torch

from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.weights import SKIPPED_TENSORS


def loaded_bytes(folder: Path, dtype: torch.dtype, quantization: QuantizationSpec | None) -> int:
    """Count a quantized tensor at its stored size, and any other in `dtype`, or as `--quantization` will leave it."""
    recipe = quantization if quantization and quantization.method == "on load" else None
    checkpoint, total = Checkpoint(folder, prefix=""), 0.0
    for name in filterfalse(SKIPPED_TENSORS.fullmatch, checkpoint.unread()):
        tensor = checkpoint.peek(name)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            total += tensor.nbytes
        elif recipe and tensor.ndim > 1 and (scheme := recipe.scheme_of(name.removesuffix(".weight"))):
            total += tensor.numel() * scheme.bytes_per_weight
        else:
            total += tensor.numel() * dtype.itemsize
    return int(total)
