"""Finds out which dtypes hold a model's activations, and its weights exactly, for `--dtype`."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from kvrelay.errors import SetupError
from kvrelay.kernels.threads import use_threads
from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.families import FAMILIES
from kvrelay.models.hub import read_json
from kvrelay.models.reading import DEFAULT_READING, CopyReaders, Reading, copy_id
from kvrelay.models.tensor_file import FLOAT_TYPES, StoredTensor
from kvrelay.models.weights import SKIPPED_TENSORS

KEPT_IN_FLOAT32 = re.compile(r".*\.e_score_correction_bias")
"""A router's bias stays in float32 under any dtype."""
TUNED_IN_FLOAT32 = re.compile(
    r".*\.(A_log|dt_bias|sinks|(linear_attn\.(norm|conv1d)|gate|router|shared_expert_gate)\.(weight|bias))"
)
"""The tuned back end keeps routers, sinks and parts of the delta rule in float32. transformers would round them."""
WEIGHT_SCALES = re.compile(r".*(\.scales|\.weight_scale|_scale_inv)")
"""A quantized weight's scales keep their own type under any dtype."""


def check_dtype(folder: Path, dtype: str) -> None:
    if dtype == "float16" and _overflows_float16(folder):
        raise SetupError("dtype is float16, which this model's activations overflow; use bfloat16 or float32")


def suits_auto(folder: Path, dtype: torch.dtype, reading: Reading = DEFAULT_READING, is_tuned: bool = True) -> bool:
    """Whether `--dtype auto` may pick `dtype`."""
    return not (dtype == torch.float16 and _overflows_float16(folder)) and is_lossless(folder, dtype, reading, is_tuned)


def is_lossless(folder: Path, dtype: torch.dtype, reading: Reading = DEFAULT_READING, is_tuned: bool = True) -> bool:
    """Whether every weight keeps its value in `dtype`. The tensors decide, since config.json's dtype is often stale.

    Only tensors of another dtype are read, each by one rank. The first value that would be rounded ends its search.
    """
    checkpoint = Checkpoint(folder, prefix="")
    exact = [SKIPPED_TENSORS, KEPT_IN_FLOAT32, WEIGHT_SCALES]
    if is_tuned:
        exact.append(TUNED_IN_FLOAT32)
    doubtful = [
        tensor
        for name, tensor in checkpoint.tensors.items()
        if FLOAT_TYPES.get(tensor.kind, dtype) != dtype and not any(pattern.fullmatch(name) for pattern in exact)
    ]
    is_rounded = threading.Event()

    def check(tensor: StoredTensor) -> None:
        pieces = tensor.pieces()
        while not is_rounded.is_set() and (piece := next(pieces, None)) is not None:
            values = piece.view(tensor.dtype)
            if not torch.equal(values.to(dtype).to(tensor.dtype), values):
                is_rounded.set()

    own = CopyReaders(reading, copy_id(checkpoint.files), doubtful).own_tensors
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=use_threads, initargs=(1,)) as threads:
        list(threads.map(check, own))
    return not any(reading.gather(f"the weights in {dtype}", b"rounded" if is_rounded.is_set() else b""))


def _overflows_float16(folder: Path) -> bool:
    family = FAMILIES.get(str(read_json(folder / "config.json").get("model_type")))
    return family is not None and family.overflows_float16
