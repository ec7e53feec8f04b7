"""`python -m benchmarks.cpu_attention`: times one core's attention, MLA and gated delta rule against the reference.

Every call reads pages or slots that have left the processor's caches, as a layer of a whole model does.
"""

import itertools
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.machine_limits import on_cores
from kvrelay.bench.gpu import random_layers
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec, Kernels
from kvrelay.kernels.memory import huge_page_bytes
from kvrelay.kernels.select import select_kernels
from kvrelay.tables import print_table
from kvrelay.timing import best_s

DTYPE = torch.bfloat16
POOL_BYTES = 512 << 20
ROTARY = Rotary((0.5,) * 32)
STEPS = {"decode of 16 at 2,048 tokens": (16, 2047, 2048), "prefill of 512": (1, 0, 512)}
"""Each step has a number of sequences, and the `start` and `end` of their spans."""

Layer = tuple[Callable[[Tensor, Batch, Tensor], Tensor], Callable[[int], Tensor], Tensor]
"""A layer's kernel, a function that makes that many rows of its input, and its pages or slots."""


def pool_of(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    item = torch.randn(shape).to(dtype)
    count = POOL_BYTES // item.nbytes
    return huge_page_bytes(count * item.nbytes).view(dtype).view(count, *shape).copy_(item)


def attention(heads: int, kv_heads: int, head_dim: int, kernels: Kernels) -> Layer:
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5)
    pages = pool_of((kv_heads, 2, BLOCK_TOKENS, head_dim), DTYPE)
    return kernels.attention(spec).attend, partial(random_layers.random_qkv, spec, dtype=DTYPE), pages


def latent_attention(heads: int, kernels: Kernels) -> Layer:
    spec = random_layers.random_latent(heads, nope_dim=128, rope_dim=64, latent_dim=512, value_dim=128, dtype=DTYPE)
    pages = pool_of((1, 1, BLOCK_TOKENS, spec.latent_dim + spec.rope_dim), DTYPE)
    return kernels.latent_attention(spec).attend, partial(random_layers.random_latent_qkv, spec, dtype=DTYPE), pages


def gated_delta(value_heads: int, kernels: Kernels) -> Layer:
    spec = random_layers.random_delta(16, value_heads, key_dim=128, value_dim=128)
    slots = pool_of((spec.key_heads, spec.state_size), torch.float32)
    return kernels.gated_delta(spec), partial(random_layers.random_projected, spec, dtype=DTYPE), slots


LAYERS = {
    "Gemma 3 1B's full attention": partial(attention, 4, 1, 256),
    "gpt-oss's full attention": partial(attention, 64, 8, 64),
    "Qwen3-Next's attention": partial(attention, 16, 2, 256),
    "Qwen3-Next's gated delta rule": partial(gated_delta, 32),
    "DeepSeek-V2-Lite's MLA": partial(latent_attention, 16),
}


def step_s(layer: Layer, sequences: int, start: int, end: int) -> float:
    kernel, random_rows, pool = layer
    indices, blocks, tries = itertools.cycle(range(len(pool))), end // BLOCK_TOKENS, 3
    slots = itertools.cycle(range(len(pool)))

    def new_batch() -> Batch:
        spans = [Span(list(itertools.islice(indices, blocks)), start, end, next(slots)) for _ in range(sequences)]
        return Batch(spans, ROTARY, pool.device)

    rows = random_rows(sequences * (end - start))
    return min(best_s(partial(kernel, rows, new_batch(), pool), tries=1) for _ in range(tries))


def main() -> None:
    compiled, reference = (select_kernels("cpu", "bfloat16", name) for name in ("auto", "reference"))
    table = []
    with on_cores([min(os.sched_getaffinity(0))]):
        for name, build in LAYERS.items():
            layers = build(compiled), build(reference)
            for step, spans in STEPS.items():
                table.append((name, step, *(f"{1000 * step_s(layer, *spans):.2f}" for layer in layers)))
    print_table(("layer", "step", f"{compiled.name}, ms", "reference, ms"), table)


if __name__ == "__main__":
    main()
