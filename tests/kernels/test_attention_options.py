"""Sinks, output gates and sliding windows in each compiled set, at the head sizes that have their own code."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_layers import random_qkv, scratch_behind_window
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec
from tests.support.attention import random_attention
from tests.support.kernels import CPU, EXACT, assert_close, widened

SCRATCH = 30


def batch_of(*spans):
    return Batch(spans, Rotary(), CPU)


def random_pages(spec, dtype):
    pages = torch.randn(SCRATCH + 1, spec.kv_heads, 2, 16, spec.head_dim)
    pages[SCRATCH] = torch.nan
    return pages.to(spec.cache_dtype(dtype))


def assert_equals_the_reference(kernels, spec, qkv, batch, pages):
    expected = EXACT.attention(widened(spec)).attend(qkv.float(), batch, pages)
    assert_close(kernels.attention(spec).attend(qkv, batch, pages), expected, kernels.dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "fields"),
    [
        (16, 2, 64, {"gated": False}),
        (8, 1, 256, {"sinks": None}),
        (7, 1, 128, {"fp8_cache": True}),
        (6, 2, 256, {"fp8_cache": True}),
        (3, 3, 22, {}),
    ],
)
def test_sinks_and_gates_equal_the_reference(kernels, heads, kv_heads, head_dim, fields):
    spec = random_attention(heads, kv_heads, head_dim, **fields)
    sharing = [Span([*range(16), own], 256, 257) for own in range(16, 24)]
    spans = [Span(range(20), 0, 1), Span(range(20), 0, 20), Span(range(5, 25), 120, 150), *sharing]
    batch = Batch(spans, Rotary((1.0, 0.3, 0.1)), CPU)
    qkv, pages = random_qkv(spec, batch.rows, kernels.dtype), random_pages(spec, kernels.dtype)
    assert_equals_the_reference(kernels, spec, qkv, batch, pages)


def test_a_sink_far_from_the_scores_takes_all_of_the_weight_or_none(kernels):
    spec = AttentionSpec(2, 1, 64, 0.125)
    qkv, pages, batch = random_qkv(spec, 5, kernels.dtype), random_pages(spec, kernels.dtype), batch_of(Span([0], 0, 5))
    plain = kernels.attention(spec).attend(qkv, batch, pages)
    sunk = kernels.attention(replace(spec, sinks=torch.tensor([-torch.inf, 1e4]))).attend(qkv, batch, pages)
    assert torch.equal(sunk[:, :64], plain[:, :64])
    assert not sunk[:, 64:].any()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "fp8_cache"),
    [(2, 2, 256, 100, False), (16, 2, 64, 128, False), (3, 1, 128, 33, True), (2, 1, 22, 1, False)],
)
def test_blocks_behind_the_window_are_never_read(kernels, heads, kv_heads, head_dim, window, fp8_cache):
    spec = random_attention(heads, kv_heads, head_dim, window=window, fp8_cache=fp8_cache)
    cuts = [(at, at + 1) for at in range(250, 400, 7)] + [(200, 202), (175, 320), (0, 40)]
    batch = batch_of(*(Span(scratch_behind_window(range(25), cut[0], window, SCRATCH), *cut) for cut in cuts))
    qkv, pages = random_qkv(spec, batch.rows, kernels.dtype), random_pages(spec, kernels.dtype)
    assert_equals_the_reference(kernels, spec, qkv, batch, pages)


@pytest.mark.parametrize(("heads", "head_dim", "window"), [(8, 64, 50), (5, 128, None), (1, 256, 70), (8, 256, None)])
def test_decoding_a_token_gives_the_bits_of_prefilling_it(kernels, heads, head_dim, window):
    spec = random_attention(heads, 1, head_dim, window=window)
    attention, pages = kernels.attention(spec), random_pages(spec, kernels.dtype)
    qkv = random_qkv(spec, 100, kernels.dtype)
    prefilled = attention.attend(qkv, batch_of(Span(range(13), 100, 200)), pages)
    for at in (100, 127, 128, 139, 177, 199):
        decoded = attention.attend(qkv[at - 100][None], batch_of(Span(range(13), at, at + 1)), pages)
        assert torch.equal(decoded[0], prefilled[at - 100])


def test_missing_gates_or_sinks_never_reach_the_compiled_code(kernels):
    spec = random_attention(4, 1, 64)
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        kernels.attention(replace(spec, sinks=torch.zeros(3)))
    ungated = random_qkv(replace(spec, gated=False), 1, kernels.dtype)
    with pytest.raises(ValueError, match=r"shape \(1, 512\)"):
        kernels.attention(spec).attend(ungated, batch_of(Span([0], 0, 1)), random_pages(spec, kernels.dtype))
