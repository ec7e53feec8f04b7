"""Estimates the memory that a checkpoint will take once it is loaded."""

import math
from itertools import filterfalse
from pathlib import Path

import torch

from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.tensor_file import FLOAT_TYPES
from kvrelay.models.weights import SKIPPED_TENSORS


def loaded_bytes(folder: Path, dtype: torch.dtype, quantization: QuantizationSpec | None) -> int:
    """Count a quantized tensor at its stored size, and any other in `dtype`, or as `--quantization` will leave it."""
    recipe = quantization if quantization and quantization.method == "on load" else None
    checkpoint, total = Checkpoint(folder, prefix=""), 0.0
    for name in filterfalse(SKIPPED_TENSORS.fullmatch, checkpoint.unread()):
        tensor = checkpoint.stored(name)
        if tensor.kind not in FLOAT_TYPES:
            total += tensor.nbytes
        elif recipe and len(tensor.shape) > 1 and (scheme := recipe.scheme_of(name.removesuffix(".weight"))):
            total += math.prod(tensor.shape) * scheme.bytes_per_weight
        else:
            total += math.prod(tensor.shape) * dtype.itemsize
    return int(total)
