"""Compiles the named layers in bfloat16 at real models' shapes, for the compute capability given. It prints JSON."""

import json
import sys

import torch
from absent_gpu import compile_launches, described

from kvrelay.bench.gpu import random_layers
from kvrelay.bench.gpu.random_models import WeightFormat
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.copying import Region
from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.gpu.layers import TritonKernels
from kvrelay.kernels.interface import AttentionSpec, LinearSpec, MlpSpec, MoEKernelSpec, RouterSpec

CPU, DTYPE = torch.device("cpu"), torch.bfloat16


def batches(adapters=None):
    """The first has every kind of span. The others have sizes that Triton might compile a kernel again for."""
    for lengths in ([2, 1], [1], [16], [1] * 16, [130, 1]):
        spans = [Span(range(9), 0, length, adapter="a" if adapters else "") for length in lengths]
        yield Batch(spans, Rotary((1.0,) * 32), CPU, adapters=adapters)


def attention(layer, width, page):
    for batch in batches():
        for call in (layer.store, layer.attend):
            call(torch.zeros(batch.rows, width, dtype=DTYPE), batch, page)
        yield


def gated_attention():
    norm = random_layers.random_norm(256, torch.float32, centered=False)
    spec = AttentionSpec(16, 2, 256, 0.1, 1024, norm, norm, sinks=torch.zeros(16), gated=True)
    return attention(kernels.attention(spec), 36 * 256, torch.empty(9, 2, 2, 16, 256, dtype=DTYPE))


def latent(heads, fp8_cache=False):
    spec = random_layers.random_latent(heads, 128, 64, 512, 128, DTYPE, fp8_cache)
    page = torch.empty(9, 1, 1, 16, 576, dtype=spec.attention.cache_dtype(DTYPE))
    return attention(kernels.latent_attention(spec), heads * 192 + 576, page)


def delta():
    spec = random_layers.random_delta(16, 32, 128, 128)
    layer, slots = kernels.gated_delta(spec), random_layers.random_slots(spec, 1)
    for batch in batches():
        yield layer(random_layers.random_projected(spec, batch.rows, DTYPE), batch, slots)


def experts(kind, hidden, inner, count, **router):
    def weight(outputs, inputs):
        return (
            WeightFormat(kind, 32).random(outputs, inputs, CPU) if kind else torch.zeros(outputs, inputs, dtype=DTYPE)
        )

    up = LinearSpec(weight(2 * inner, hidden), torch.zeros(2 * inner, dtype=DTYPE), None, "clamped_swiglu", True)
    spec = MoEKernelSpec(
        norm=random_layers.random_norm(hidden, DTYPE, centered=False),
        router=RouterSpec(weight=torch.zeros(count, hidden), **router),
        held=range(1),
        experts=[MlpSpec(up, LinearSpec(weight(hidden, inner)))],
    )
    layer = kernels.moe(spec)
    layer(torch.zeros(1, hidden, dtype=DTYPE))
    for rows in (2, 16, 700):
        yield layer(torch.zeros(rows, hidden, dtype=DTYPE))


def lora():
    layer = kernels.linear(LinearSpec(torch.zeros(512, 1024, dtype=DTYPE), site=1))
    for rank, batch in zip((8, 16, 40, 256, 1), batches({"a": None}), strict=True):
        adapter = kernels.adapter({1: (random_layers.random_update(1024, 512, rank, 0, DTYPE),)})
        batch = Batch(batch.spans, Rotary(), CPU, adapters={"a": adapter})
        yield layer(torch.zeros(batch.rows, 1024, dtype=DTYPE), None, batch.adapters)


def copy_between_pools():
    pages = torch.empty(16, 8, 2, 16, 128, dtype=DTYPE)
    for blocks in (range(2), range(1), range(16)):
        yield kernels.copier([pages]).copy_from_pool([Region(pages.data_ptr(), pages.nbytes)], blocks, blocks)


LAYERS = {
    "gated attention with sinks": gated_attention,
    "MLA of 16 heads in fp8": lambda: latent(16, fp8_cache=True),
    "MLA of 128 heads": lambda: latent(128),
    "gated delta": delta,
    "MXFP4 experts": lambda: experts("mxfp4", 2880, 2880, 128, active=4),
    "grouped experts": lambda: experts(None, 2048, 768, 256, active=8, groups=8, active_groups=4, scores_per_group=2),
    "LoRA": lora,
    "copy between pools": copy_between_pools,
}

capability, shared_bytes = int(sys.argv[1]), int(sys.argv[2])
compiled = compile_launches(capability)
kernels = TritonKernels(CPU, DTYPE, Gpu(capability >= 90, capability >= 89, shared_bytes))
late = 0
for name in sys.argv[3:] or LAYERS:
    counts = [len(compiled) for _ in LAYERS[name]()]
    late += counts[-1] - counts[0]
print(json.dumps({"kernels": list(map(described, compiled.values())), "late": late}))
