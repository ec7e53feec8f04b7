"""Finds out which dtypes hold a checkpoint's weights exactly, for `--dtype auto`."""

import re
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.weights import SKIPPED_TENSORS

KEPT_IN_FLOAT32 = re.compile(r".*\.(e_score_correction_bias|A_log|dt_bias|linear_attn\.norm\.weight|sinks)")
"""The tuned back end keeps these in float32 under any dtype: a router's bias, sinks, and parts of the delta rule."""
WEIGHT_SCALES = re.compile(r".*(\.scales|\.weight_scale|_scale_inv)")
"""A quantized weight's scales keep their own type under any dtype."""
CHUNK_VALUES = 1 << 22


def is_lossless(folder: Path, dtype: torch.dtype) -> bool:
    """Whether every weight keeps its value in `dtype`. The tensors decide, since config.json's dtype is often stale.

    Only tensors of another dtype are read, and the first value that would be rounded ends the search.
    """
    return all(
        _round_trips(tensor, dtype)
        for name, tensor in Checkpoint(folder, prefix="").floats_other_than(dtype)
        if not any(pattern.fullmatch(name) for pattern in (SKIPPED_TENSORS, KEPT_IN_FLOAT32, WEIGHT_SCALES))
    )


def _round_trips(tensor: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in tensor.flatten().split(CHUNK_VALUES))
