"""The stage that checks and times attention to compacted prefixes, and compacts a context on the device."""

import random
from functools import partial

import torch
from torch import Tensor

from kvrelay.bench.gpu.checks import ERROR_RATIO, rms
from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.random_prefix import random_prefix, uneven_counts
from kvrelay.bench.gpu.speeds import call_s, median_s
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.compacted import SegmentLayout
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.interface import AttentionSpec, Kernels
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.models.compaction.compactor import SegmentCompactor
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes

RATIO = 8
FIT_SLACK = 0.1
"""Rounding can change which keys a fit keeps. Two fits may differ by this much more, relative to their loss."""


def check_compaction(workload: Workload, report: Report) -> None:
    torch.manual_seed(0)
    kernels = workload.kernels()
    for fp8_cache in (False, True):
        _check_attention(workload, kernels, fp8_cache, report)
    _check_fit(workload, kernels, report)
    _time_decode(workload, kernels, report)


def _uneven_prefix(tokens: int, heads: int, pool: Tensor) -> CompactedPrefix:
    return random_prefix(tokens, uneven_counts(heads, tokens // RATIO, tokens), pool)


def _after_whole(spans: list[Span], tokens: int) -> list[Span]:
    """Return the spans as they would be after `tokens` tokens of ordinary KV cache in the pool's first blocks."""
    context = range(blocks_for(tokens))
    skipped = len(context) * BLOCK_TOKENS
    return [Span([*context, *span.blocks], skipped + span.start, skipped + span.end) for span in spans]


def _check_attention(workload: Workload, kernels: Kernels, fp8_cache: bool, report: Report) -> None:
    """Check and time one layer. The times are a CUDA graph's, so they leave out the host."""
    (heads, kv_heads, head_dim), tokens = workload.attention_shape, workload.long_context_tokens
    spec, device = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, fp8_cache=fp8_cache), kernels.device
    attention, reference = kernels.attention(spec), ReferenceKernels(device, kernels.dtype).attention(spec)
    chunk, streams = workload.replayed_chunk_tokens, workload.stepped_streams[1]
    own = range(blocks_for(tokens), blocks_for(tokens) + blocks_for(chunk))
    pages = torch.randn(own.stop, kv_heads, 2, BLOCK_TOKENS, head_dim, device=device)
    pages = pages.to(spec.cache_dtype(kernels.dtype))
    first, second = (_uneven_prefix(tokens, kv_heads, pages.flatten(0, 1)) for _ in range(2))
    steps = {f"{count} streams": [Span(own, chunk - 1, chunk, prefix=first)] * count for count in (1, streams)}
    steps["a mixed step"] = [Span(own, 0, chunk, prefix=first), Span(own, 0, 1), Span(own, 1, 2, prefix=second)]
    for name, spans in steps.items():
        batch, whole = (Batch(step, Rotary((1.0, 0.1)), device) for step in (spans, _after_whole(spans, tokens)))
        qkv = torch.randn(batch.rows, (heads + 2 * kv_heads) * head_dim, device=device).to(kernels.dtype)
        exact, plain = reference.attend(qkv.float(), batch, pages), reference.attend(qkv, batch, pages)
        error = float(rms(attention.attend(qkv, batch, pages) - exact))
        allowed = ERROR_RATIO * float(rms(plain - exact))
        seconds, whole_s = (
            call_s(workload, kernels, [partial(attention.attend, qkv, step, pages)] * workload.tries)
            for step in (batch, whole)
        )
        figures = {"rms_error": error, "allowed": allowed, "us": 1e6 * seconds, "times_whole": seconds / whole_s}
        report(f"{'fp8' if fp8_cache else '16-bit'} attention, {name}", ok=error <= allowed, **figures)


def _check_fit(workload: Workload, kernels: Kernels, report: Report) -> None:
    """Compact one context with the tested kernels and with the reference, and predict the tokens after it."""
    config, length = workload.shallow(workload.grouped_query), workload.compacted_tokens
    tested, plain, exact = (
        build_decoder(config, own)
        for own in (kernels, *(ReferenceKernels(kernels.device, dtype) for dtype in (kernels.dtype, torch.float32)))
    )
    tokens = random.Random(0).choices(range(tested.spec.vocab_size), k=length + workload.checked_tokens)
    segment = Segment(0, length, blocks_for(length // RATIO))
    recipe, following = Recipe("check", (segment,), tokens[:length]), tokens[length:]

    def compacted_by(model: Decoder) -> CompactedPrefix:
        layout, blocks = SegmentLayout(PageStore(model.states, segment.blocks, kernels.device)), range(segment.blocks)
        SegmentCompactor(model, layout, recipe, 0, blocks, following).run(range(segment.work))
        return layout.prefix(blocks, recipe.segments)

    def logits(model: Decoder, prefix: CompactedPrefix | None) -> Tensor:
        """Each token has a span of its own, so that each is predicted."""
        own, blocks = following if prefix else tokens, range(blocks_for(len(tokens)))
        spans = [Span(blocks, at, at + 1, prefix=prefix) for at in range(len(own))]
        pages = PageStore(model.states, len(blocks), kernels.device).layers
        return model.forward(own, spans, pages, range(len(own) - len(following), len(own)))

    prefix = compacted_by(tested)
    found, expected = logits(tested, prefix), logits(exact, prefix)
    error, allowed = float(rms(found - expected)), ERROR_RATIO * float(rms(logits(plain, prefix) - expected))
    report("logits after a compacted context", ok=error <= allowed, rms_error=error, allowed=allowed)
    expected = logits(exact, compacted_by(exact))
    error, plain_error, loss = (
        float(rms(other - expected)) for other in (found, logits(plain, compacted_by(plain)), logits(exact, None))
    )
    allowed = ERROR_RATIO * plain_error + FIT_SLACK * loss
    report("the fit", ok=error <= allowed, tokens=length, rms_error=error, allowed=allowed)


def _time_decode(workload: Workload, kernels: Kernels, report: Report) -> None:
    """Time whole steps as a worker runs them: a CUDA graph on the whole context, and eagerly on the compacted one."""
    model, tokens = build_decoder(workload.grouped_query, kernels), workload.long_context_tokens
    counts = workload.stepped_streams[:2]
    model.graph_sizes = GraphSizes(decode=counts, mixed=())
    store = model.new_store(model.states, blocks_for(tokens) + max(counts) + 1)
    model.capture_graphs(store.layers)
    prefix = _uneven_prefix(tokens, len(model.states) * model.spec.kv_heads, store.all_pages())
    for count in counts:
        spans = [Span([blocks_for(tokens) + stream], 0, 1, prefix=prefix) for stream in range(count)]
        seconds, whole_s = (
            median_s(workload, partial(model.forward, range(count), step, store.layers, range(count)))
            for step in (spans, _after_whole(spans, tokens))
        )
        report(f"decode, {count} streams", context_tokens=tokens, ms=1000 * seconds, times_whole=seconds / whole_s)
