"""The stage that checks and times the kernels for quantized weights and for an FP8 KV cache, one layer at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.bench.gpu.checks import ERROR_RATIO, rms
from kvrelay.bench.gpu.random_models import SERVED_FORMATS, WeightFormat
from kvrelay.bench.gpu.speeds import call_s, memory_rate
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec, Kernels, LinearSpec
from kvrelay.kernels.reference import ReferenceKernels

OTHER_FORMATS = {
    "fp8 in blocks": WeightFormat("fp8", 128),
    "int8 with zeros": WeightFormat("int8", 64, has_zeros=True),
    "int4 in activation order": WeightFormat("int4", 32, is_reordered=True),
}
"""The check tries these formats on one weight shape only, because Triton compiles each shape and format apart."""


def check_quantized_kernels(workload: Workload, report: Report) -> None:
    torch.manual_seed(0)
    kernels, bytes_per_s = workload.kernels(), memory_rate(workload)
    _check_fp8_cache(workload, kernels, bytes_per_s, report)
    for index, (layer, (outputs, inputs, gated)) in enumerate(workload.linear_layers.items()):
        for name, weight_format in (SERVED_FORMATS if index else SERVED_FORMATS | OTHER_FORMATS).items():
            weight = weight_format.random(outputs, inputs, kernels.device)
            spec = LinearSpec(weight, activation="silu" if gated else "none", gated=gated)
            x = torch.randn(max(workload.linear_rows), inputs, device=kernels.device).to(kernels.dtype)
            report(f"{name} {layer}", **_accuracy(kernels, spec, x, workload.linear_rows))
            dense = weight.dequantized(kernels.dtype)
            weight_bytes = weight.values.nbytes + weight.scales.numel() * kernels.dtype.itemsize
            # The copies together are far larger than L2, so each call reads its weights from memory as a model's do.
            copies = range(1 + workload.uncached_bytes // weight_bytes)
            packed = [kernels.linear(spec) for _ in copies]
            plain = [kernels.linear(replace(spec, weight=dense.clone())) for _ in copies]
            for rows in workload.linear_rows:
                seconds, plain_s = (
                    call_s(workload, kernels, [partial(one, x[:rows]) for one in layers]) for layers in (packed, plain)
                )
                report(f"{name} {layer}, {rows} rows", **_speed(seconds, plain_s, weight_bytes / bytes_per_s))


def _accuracy(kernels: Kernels, spec: LinearSpec, x: Tensor, row_counts: Sequence[int]) -> dict[str, object]:
    """Compare with float32, and the last rows of `x` alone with the same rows among all of them."""
    exact, plain = (ReferenceKernels(x.device, dtype).linear(spec)(x.to(dtype)) for dtype in (torch.float32, x.dtype))
    layer = kernels.linear(spec)
    found = layer(x)
    error, allowed = float(rms(found - exact)), ERROR_RATIO * float(rms(plain - exact))
    invariant = all(torch.equal(layer(x[-rows:].clone()), found[-rows:]) for rows in row_counts)
    is_right = error <= allowed and (invariant or kernels.name == "reference")
    return {"ok": is_right, "rms_error": error, "allowed": allowed, "batch_invariant": invariant}


def _check_fp8_cache(workload: Workload, kernels: Kernels, bytes_per_s: float, report: Report) -> None:
    heads, kv_heads, head_dim = workload.attention_shape
    plain_spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5)
    spec, device, dtype = replace(plain_spec, fp8_cache=True), kernels.device, kernels.dtype
    attention, reference = kernels.attention(spec), ReferenceKernels(device, dtype).attention(spec)
    tokens, streams = workload.context_tokens, max(workload.stepped_streams)
    tables = torch.randperm(streams * blocks_for(tokens)).view(streams, -1).tolist()
    shape = (streams * blocks_for(tokens), kv_heads, 2, BLOCK_TOKENS, head_dim)
    pages = torch.randn(shape, device=device).to(spec.cache_dtype(dtype))
    steps = {f"{count} streams": [Span(own, tokens - 1, tokens) for own in tables[:count]] for count in (1, streams)}
    steps["a prefill"] = [Span(tables[0], 0, tokens)]
    for name, spans in steps.items():
        batch = Batch(spans, Rotary(), device)  # Without RoPE, the stored bytes must be the reference's exactly.
        qkv = torch.randn(batch.rows, (heads + 2 * kv_heads) * head_dim, device=device).to(dtype)
        expected_pages, same_bytes = pages.clone(), True
        for stored in (qkv * 300, qkv):  # The first has values beyond FP8's range.
            reference.store(stored, batch, expected_pages)
            attention.store(stored, batch, pages)
            same_bytes &= torch.equal(pages.view(torch.uint8), expected_pages.view(torch.uint8))
        exact, plain = reference.attend(qkv.float(), batch, pages), reference.attend(qkv, batch, pages)
        error = float(rms(attention.attend(qkv, batch, pages) - exact))
        allowed = ERROR_RATIO * float(rms(plain - exact))
        seconds, plain_s = (
            call_s(workload, kernels, [partial(kernels.attention(own).attend, qkv, batch, own_pages)] * workload.tries)
            for own, own_pages in ((spec, pages), (plain_spec, pages.to(dtype)))
        )
        floor_s = len(spans) * tokens * 2 * kv_heads * head_dim / bytes_per_s
        figures = {"same_bytes": same_bytes, "rms_error": error, "allowed": allowed} | _speed(seconds, plain_s, floor_s)
        report(f"fp8 cache, {name}", ok=same_bytes and error <= allowed, **figures)


def _speed(seconds: float, plain_s: float, floor_s: float) -> dict[str, float]:
    return {"us": 1e6 * seconds, "times_16_bit": seconds / plain_s, "times_the_floor": seconds / floor_s}
