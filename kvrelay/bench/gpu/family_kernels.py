"""The stage that checks and times experts, sinks and gates, MLA, the gated delta rule and LoRA, one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvrelay.bench.gpu import random_layers
from kvrelay.bench.gpu.checks import ERROR_RATIO, rms
from kvrelay.bench.gpu.family_shapes import AttentionShape, ExpertsShape, LatentShape
from kvrelay.bench.gpu.random_layers import moved
from kvrelay.bench.gpu.random_models import SERVED_FORMATS, WeightFormat
from kvrelay.bench.gpu.speeds import call_s, matrix_rate, memory_rate
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import Attention, AttentionSpec, LinearSpec, MlpSpec, MoEKernelSpec, RouterSpec
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.kernels.reference_experts import route
from kvrelay.kernels.reference_steps import normalize


class LayerBench:
    """Runs a layer on the tested kernels, in plain torch, and in float32. It times the first against its roofline."""

    def __init__(self, workload: Workload, report: Report) -> None:
        self.workload, self._report, self.kernels = workload, report, workload.kernels()
        self.device, self.dtype = self.kernels.device, self.kernels.dtype
        self.sets = (self.kernels, *(ReferenceKernels(self.device, dtype) for dtype in (self.dtype, torch.float32)))
        self._bytes_per_s, self._flops_per_s = memory_rate(workload), matrix_rate(workload, self.dtype)
        self._evict_l2 = torch.zeros(workload.uncached_bytes // 4, device=self.device).sum
        self._eviction_s = call_s(workload, self.kernels, [self._evict_l2] * workload.tries)

    def build(self, method: str, spec: object) -> list[Any]:
        """Return what this method of `Kernels` makes of the spec in each set."""
        return [getattr(kernels, method)(moved(spec, kernels.dtype)) for kernels in self.sets]

    def check(
        self, name: str, layers: Sequence[Callable[..., Tensor]], inputs: Sequence[object], read: float, flops: float
    ) -> None:
        """The roofline is the longer of the times to read `read` bytes and to do `flops`. Each layer gets a copy."""
        calls = [
            partial(layer, *(moved(one.clone(), kernels.dtype) if isinstance(one, Tensor) else one for one in inputs))
            for layer, kernels in zip(layers, self.sets, strict=True)
        ]
        found, plain, exact = (call() for call in calls)
        error, allowed = float(rms(found - exact)), ERROR_RATIO * float(rms(plain - exact))
        # A model's layer finds nothing of its own in L2, so the cache is emptied before each call.
        seconds = 2 * call_s(self.workload, self.kernels, [self._evict_l2, calls[0]] * self.workload.tries)
        seconds -= self._eviction_s
        roofline_s = max(read / self._bytes_per_s, flops / self._flops_per_s)
        speed = {"us": 1e6 * seconds, "times_the_roofline": seconds / roofline_s}
        self._report(name, ok=error <= allowed, rms_error=error, allowed=allowed, **speed)

    @property
    def blocks(self) -> int:
        """The steps use this many blocks, and the block after them is the scratch block."""
        return max(self.workload.stepped_streams) * blocks_for(self.workload.context_tokens)

    def steps(self) -> Iterator[tuple[str, list[Span]]]:
        tokens, streams = self.workload.context_tokens, max(self.workload.stepped_streams)
        tables = torch.randperm(self.blocks).view(streams, -1).tolist()
        for count in self.workload.stepped_streams:
            yield f"{count} streams", [Span(own, tokens - 1, tokens, slot) for slot, own in enumerate(tables[:count])]
        yield "a prefill", [Span(tables[0], 1, tokens)]


def check_family_kernels(workload: Workload, report: Report) -> None:
    torch.manual_seed(0)
    bench, shapes = LayerBench(workload, report), workload.family_shapes
    for name, attention in shapes.attention.items():
        _check_attention(bench, f"{name} attention", attention)
    for name, latent in shapes.latent.items():
        _check_latent(bench, f"MLA of {name}", latent)
    _check_delta(bench)
    _check_lora(bench, "LoRA", None)
    _check_lora(bench, "LoRA on int4", SERVED_FORMATS["int4"])
    for name, experts in shapes.experts.items():
        _check_experts(bench, f"experts of {name}", experts)


def _stored_and_attended(layer: Attention, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
    layer.store(qkv, batch, pages)
    return layer.attend(qkv, batch, pages)


def _rotary(pairs: int) -> Rotary:
    return Rotary(tuple(10_000 ** (-pair / pairs) for pair in range(pairs)))


def _keys_and_scores(spans: Sequence[Span], window: int | None) -> tuple[int, int]:
    """Return the tokens whose KV cache a step reads, and the scores that each head computes."""
    reach = window or max(span.end for span in spans)
    keys = sum(min(span.end, span.end - span.start + reach - 1) for span in spans)
    return keys, sum(min(position + 1, reach) for span in spans for position in range(span.start, span.end))


def _check_attention(bench: LayerBench, name: str, shape: AttentionShape) -> None:
    heads, kv_heads, head_dim, window = shape
    with bench.device:
        norm, sinks = random_layers.random_norm(head_dim, torch.float32, False), torch.randn(heads) + 3
        pages = torch.randn(bench.blocks + 1, kv_heads, 2, BLOCK_TOKENS, head_dim).to(bench.dtype)
    pages[-1] = torch.nan
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window)
    spec = replace(spec, sinks=sinks) if window else replace(spec, gated=True, query_norm=norm, key_norm=norm)
    layers = [partial(_stored_and_attended, layer) for layer in bench.build("attention", spec)]
    for step, spans in bench.steps():
        if window:
            tables = (random_layers.scratch_behind_window(own.blocks, own.start, window, bench.blocks) for own in spans)
            spans = [Span(table, span.start, span.end) for table, span in zip(tables, spans, strict=True)]
        batch, (keys, scores) = Batch(spans, _rotary(head_dim // 4), bench.device), _keys_and_scores(spans, window)
        qkv = random_layers.random_qkv(spec, batch.rows, bench.dtype).to(bench.device)
        read = keys * pages[0].nbytes / BLOCK_TOKENS
        bench.check(f"{name}, {step}", layers, (qkv, batch, pages), read, 4 * scores * heads * head_dim)


def _check_latent(bench: LayerBench, name: str, shape: LatentShape) -> None:
    heads, fp8_cache, nope_dim, rope_dim, latent_dim, value_dim = shape
    with bench.device:
        spec = random_layers.random_latent(heads, nope_dim, rope_dim, latent_dim, value_dim, bench.dtype, fp8_cache)
        pages = torch.randn(bench.blocks, 1, 1, BLOCK_TOKENS, latent_dim + rope_dim)
    pages = pages.to(spec.attention.cache_dtype(bench.dtype))
    layers = [partial(_stored_and_attended, layer) for layer in bench.build("latent_attention", spec)]
    weights = spec.keys.numel() + spec.values.numel()
    for step, spans in bench.steps():
        batch, (keys, scores) = Batch(spans, _rotary(rope_dim // 2), bench.device), _keys_and_scores(spans, None)
        qkv = random_layers.random_latent_qkv(spec, batch.rows, bench.dtype).to(bench.device)
        absorbed = batch.rows * weights + scores * heads * (2 * latent_dim + rope_dim)
        expanded = keys * weights + scores * heads * (nope_dim + rope_dim + value_dim)
        read = keys * pages[0].nbytes / BLOCK_TOKENS + weights * bench.dtype.itemsize
        bench.check(f"{name}, {step}", layers, (qkv, batch, pages), read, 2 * min(absorbed, expanded))


def _check_delta(bench: LayerBench) -> None:
    def twice(layer: Callable[..., Tensor], *inputs: object) -> Tensor:
        """The second call's result depends on the state that the first one stored."""
        return torch.cat((layer(*inputs), layer(*inputs)))

    with bench.device:
        spec = random_layers.random_delta(*bench.workload.family_shapes.delta)
        slots = random_layers.random_slots(spec, max(bench.workload.stepped_streams))
    layers = [partial(twice, layer) for layer in bench.build("gated_delta", spec)]
    drafts = [Span([0], at, at + 1, is_draft=at > 3) for at in range(3, 6)]
    for step, spans in (*bench.steps(), ("a draft", drafts)):
        batch = Batch(spans, Rotary(), bench.device)
        projected = random_layers.random_projected(spec, batch.rows, bench.dtype).to(bench.device)
        moved_bytes = projected.nbytes + 2 * len(batch.recurrences) * slots[0].nbytes
        flops = 6 * batch.rows * spec.value_heads * spec.key_dim * spec.value_dim
        bench.check(f"gated delta, {step} twice", layers, (projected, batch, slots), 2 * moved_bytes, 2 * flops)


def _random_weight(
    bench: LayerBench, weight_format: WeightFormat | None, outputs: int, inputs: int
) -> Tensor | QuantizedWeight:
    if weight_format:
        return weight_format.random(outputs, inputs, bench.device)
    return torch.randn(outputs, inputs, device=bench.device).div_(inputs**0.5).to(bench.dtype)


def _weight_bytes(bench: LayerBench, weight: Tensor | QuantizedWeight) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    return weight.values.nbytes + weight.scales.numel() * bench.dtype.itemsize


def _check_lora(bench: LayerBench, name: str, weight_format: WeightFormat | None) -> None:
    """The rows take the adapters and the base model in turn. The roofline is that of the base layer."""
    outputs, inputs, _ = bench.workload.linear_layers["up"]
    weight, ranks = _random_weight(bench, weight_format, outputs, inputs), bench.workload.family_shapes.lora_ranks
    linear = bench.build("linear", LinearSpec(weight, activation="silu", gated=True, site=0))
    adapters, half = [], outputs // 2
    for rank in ranks:
        updates = tuple(random_layers.random_update(inputs, half, rank, first, bench.dtype) for first in (0, half))
        adapters.append(bench.build("adapter", {0: moved(updates, bench.device)}))
    for rows in bench.workload.family_rows:
        own_rows = [torch.arange(rows).int()[first :: len(ranks) + 1].numpy().copy() for first in range(len(ranks))]
        layers = [
            partial(layer, adapters=AdapterRows(dict(zip(own_adapters, own_rows, strict=True))))
            for layer, *own_adapters in zip(linear, *adapters, strict=True)
        ]
        x = torch.randn(rows, inputs, device=bench.device).to(bench.dtype)
        bench.check(f"{name}, {rows} rows", layers, (x,), _weight_bytes(bench, weight), 2 * rows * outputs * inputs)


def _check_experts(bench: LayerBench, name: str, shape: ExpertsShape) -> None:
    def linear(outputs: int, inputs: int, **fields: Any) -> LinearSpec:
        bias = torch.randn(outputs).to(bench.dtype) if shape.has_biases else None
        return LinearSpec(_random_weight(bench, shape.weight_format, outputs, inputs), bias, **fields)

    def expert() -> MlpSpec:
        up = linear(2 * shape.width, shape.hidden, activation=shape.activation, gated=True)
        return MlpSpec(up, linear(shape.hidden, shape.width))

    with bench.device:
        held, logits_weight = range(shape.held or shape.count), torch.randn(shape.count + 1, shape.hidden)
        logits_weight /= shape.hidden**0.5
        experts = [expert() for _ in held]
        spec = MoEKernelSpec(
            norm=replace(random_layers.random_norm(shape.hidden, bench.dtype, False), eps=1e-12),
            router=RouterSpec(weight=logits_weight[:-1], **shape.router),
            held=held,
            experts=experts,
            shared=expert() if shape.has_shared else None,
            shared_gate=logits_weight[-1] if shape.has_shared else None,
        )
    layers, expert_bytes = bench.build("moe", spec), sum(_weight_bytes(bench, layer.weight) for layer in experts[0])
    for rows in bench.workload.family_rows:
        x = random_layers.exactly_normalized(rows, shape.hidden, bench.dtype).to(bench.device)
        chosen = route(normalize(x, spec.norm), spec.router)[0]
        chosen = chosen[chosen < len(held)]
        read = spec.router.weight.nbytes + (len(chosen.unique()) + shape.has_shared) * expert_bytes
        flops = 6 * (len(chosen) + rows * shape.has_shared) * shape.hidden * shape.width
        bench.check(f"{name}, {rows} rows", layers, (x,), read, flops)
