"""Attention to a compacted prefix, in the reference and in each compiled set."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.random_prefix import random_prefix
from kvrelay.bench.gpu.workload import TINY
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.interface import AttentionSpec
from tests.support.kernels import CPU, EXACT, assert_close, mixed_step, random_norm, widened

ROTARY = Rotary((1.0, 0.3, 0.01))


def test_the_reference_counts_a_key_with_a_bias_of_log_2_twice():
    torch.manual_seed(0)
    attention, rotary = EXACT.attention(AttentionSpec(4, 2, 8, 0.3, layer=1)), Rotary((1.0, 0.5))
    pages, qkv = torch.randn(3, 2, 2, 16, 8), torch.randn(5, 64)
    # The whole context repeats block 1. Layer 0 has one entry, which layer 1 must not read.
    first_entries = torch.tensor([0, 1, 1, 2, 3], dtype=torch.int32)
    entries, biases = torch.tensor([0, 2, 3], dtype=torch.int32), torch.full((3, 16), math.log(2))
    prefix = CompactedPrefix(32, pages.flatten(0, 1), entries, biases, first_entries)
    whole = attention.attend(qkv, Batch([Span([1, 1, 2], 35, 40)], rotary, CPU), pages)
    compacted = attention.attend(qkv, Batch([Span([2], 3, 8, prefix=prefix)], rotary, CPU), pages)
    torch.testing.assert_close(compacted, whole)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(("heads", "head_dim", "window"), [(9, 64, None), (3, 128, 4096), (21, 42, None)])
def test_a_mixed_step_equals_the_reference(kernels, heads, head_dim, window, fp8_cache):
    norm = random_norm(head_dim, kernels.dtype, centered=False)
    spec = AttentionSpec(heads, 3, head_dim, head_dim**-0.5, window, norm, fp8_cache=fp8_cache, layer=1)
    spans, qkv, pages = mixed_step(spec, kernels.dtype)
    batch = Batch(spans, ROTARY, CPU)
    expected = EXACT.attention(widened(spec)).attend(qkv.float(), batch, pages)
    assert_close(kernels.attention(spec).attend(qkv, batch, pages), expected, kernels.dtype)


@pytest.mark.parametrize(("heads", "head_dim", "fp8_cache"), [(9, 64, False), (3, 128, True), (6, 42, False)])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, use_threads, heads, head_dim, fp8_cache):
    spec = AttentionSpec(heads, 3, head_dim, head_dim**-0.5, fp8_cache=fp8_cache, layer=1)
    attention, (spans, qkv, pages) = kernels.attention(spec), mixed_step(spec, kernels.dtype)
    rows = [Span(span.blocks, at, at + 1, prefix=span.prefix) for span in spans for at in range(span.start, span.end)]
    together = attention.attend(qkv, Batch(spans, ROTARY, CPU), pages)
    for threads in (1, 3):
        use_threads(threads)
        for first, last in [(0, len(rows)), (0, 1), (70, 71), (100, 102), (142, 143), (140, len(rows))]:
            found = attention.attend(qkv[first:last], Batch(rows[first:last], ROTARY, CPU), pages)
            assert torch.equal(found, together[first:last])


def test_the_fused_layers_each_read_their_own_keys(kernels):
    model = build_decoder({**TINY, "num_hidden_layers": 3}, kernels)
    prefix = random_prefix(40, [3, 0, 30, 5, 1, 18], torch.randn(9, 2, 16, 16).to(kernels.dtype))
    spans = [Span([0], 0, 4, prefix=prefix), Span([1], 0, 1), Span([2], 0, 1, prefix=prefix)]
    forward = partial(model.forward, range(6), spans, model.new_store(model.states, 3, touch=False).layers, range(3))
    together, layer_by_layer = forward(), forward(watcher=lambda *_: None)
    model._stack = None
    assert torch.equal(together, forward()) and torch.equal(layer_by_layer, together)


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("pool", lambda pool: pool.double(), "float64"),
        ("pool", lambda pool: pool[:, :, :8].contiguous(), "shape"),
        ("pages", lambda pages: pages.long(), "int64"),
        ("biases", lambda biases: biases[1:], "shape"),
        ("first_entries", lambda first: first[:-1], "no layer 1"),
    ],
)
def test_a_prefix_of_the_wrong_kind_never_reaches_the_compiled_code(kernels, field, spoil, message):
    pages = torch.zeros(2, 1, 2, 16, 8, dtype=kernels.dtype)
    prefix = random_prefix(40, [3, 4], pages[:, 0])
    batch = Batch([Span([0], 0, 1, prefix=replace(prefix, **{field: spoil(getattr(prefix, field))}))], ROTARY, CPU)
    with pytest.raises(ValueError, match=message):
        kernels.attention(AttentionSpec(1, 1, 8, 1.0, layer=1)).attend(pages.new_zeros(1, 24), batch, pages)
