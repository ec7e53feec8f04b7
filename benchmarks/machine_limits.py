"""What the machine can do at best, and what transformers does, to hold kvrelay's figures against."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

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
    """Each limit is the better of a library's code and kvrelay's own, and the best of several tries."""

    def __init__(self, weight_bytes: int) -> None:
        kernels = select_kernels(dtype="bfloat16")
        self._row = torch.randn(1, MATRIX_SIZE)
        self._square = torch.randn(MATRIX_SIZE, MATRIX_SIZE).bfloat16()
        self._square_layer = kernels.linear(LinearSpec(self._square))
        self._words = HugePageArena().zeros((weight_bytes // 4,), torch.int32).fill_(1).numpy()
        # In float32, whose weights the kernels store at their full size.
        tall = LinearSpec(self._row.repeat(weight_bytes // 4 // MATRIX_SIZE, 1))
        self._tall_layer = select_kernels(dtype="float32").linear(tall)

    def stream_s(self) -> float:
        """The time to read as many bytes as the weights have, from huge pages."""
        ways = (lambda: np.max(self._words), lambda: self._tall_layer(self._row))
        return min(best_s(way, tries=5) for way in ways)

    def flops_per_s(self) -> float:
        ways = (lambda: self._square @ self._square.T, lambda: self._square_layer(self._square))
        return 2 * MATRIX_SIZE**3 / min(best_s(way, tries=3) for way in ways)


class Transformers:
    def __init__(self, folder: Path) -> None:
        loader: Any = AutoModelForCausalLM
        self._model = loader.from_pretrained(folder, dtype=torch.bfloat16)
        weights = sum(parameter.numel() for parameter in self._model.parameters())
        self.weight_bytes: int = 2 * weights
        self._layer_weights: int = weights - self._model.get_input_embeddings().weight.numel()

    def prefill_flops(self, tokens: int) -> int:
        """Two for each weight outside the embedding and each token, plus causal attention."""
        config = self._model.config
        attention: int = 2 * tokens**2 * config.hidden_size * config.num_hidden_layers
        return 2 * self._layer_weights * tokens + attention

    def step_s(self, prompt: list[int], tokens: int) -> float:
        """The mean time from one token of `generate` to the next."""
        times = []

        def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        ids = torch.tensor([prompt])
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            logits_processor=[note_time],
        )
        return (times[-1] - times[0]) / (len(times) - 1)
