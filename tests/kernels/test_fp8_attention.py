"""Attention over FP8 pages, in the reference and in each compiled set."""

import itertools
from dataclasses import replace

import pytest
import torch

from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec
from tests.support.kernels import COMPILED, CPU, DTYPES, EXACT, assert_close, random_norm, widened

FP8 = torch.float8_e4m3fn
FINITE = torch.arange(127, dtype=torch.uint8).view(FP8).double()
"""Every value from 0 to 448. Its index is its encoding."""
with_reference = pytest.mark.parametrize(
    "kernels", [*COMPILED, *(("reference", dtype) for dtype in DTYPES)], ids=str, indirect=True
)


def batch_of(*spans):
    return Batch(spans, Rotary(), CPU)


def nearest_fp8(values):
    """Round by searching the table of values, which does not depend on torch's conversion to FP8."""
    size = values.double().abs().clamp(max=448)
    above = torch.searchsorted(FINITE, size).clamp(1, 126)
    middle = (FINITE[above - 1] + FINITE[above]) / 2
    index = torch.where(size == middle, above - above % 2, above - (size < middle).long())
    return FINITE[index].copysign(values).where(~values.isnan(), torch.nan)


@with_reference
def test_every_value_is_stored_as_the_nearest_and_saturates(kernels):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = values.view(torch.bfloat16 if kernels.dtype == torch.bfloat16 else torch.float16).to(kernels.dtype)
    if kernels.dtype == torch.float32:  # These differ from a tie only in the last bit.
        values = torch.cat((values, values.nextafter(values * 2), values.nextafter(values / 2)))
    rows = values.view(-1, 64)
    pages = torch.zeros(len(rows) // 16, 1, 2, 16, 64, dtype=FP8)
    attention = kernels.attention(AttentionSpec(1, 1, 64, 1.0, fp8_cache=True))
    attention.store(rows.repeat(1, 3), batch_of(Span(range(len(pages)), 0, len(rows))), pages)
    for stored in pages.double().unbind(2):
        torch.testing.assert_close(stored.flatten(), nearest_fp8(values), rtol=0, atol=0, equal_nan=True)


@with_reference
@pytest.mark.parametrize("head_dim", [64, 40])
def test_every_stored_value_is_read_exactly(kernels, head_dim):
    stored = torch.arange(320).byte().view(FP8).view(-1, head_dim)
    pages = torch.zeros(len(stored), 1, 2, 16, head_dim, dtype=FP8)
    pages[:, 0, 1, 0] = stored
    attention = kernels.attention(AttentionSpec(1, 1, head_dim, 1.0, fp8_cache=True))
    qkv = torch.ones(len(stored), 3 * head_dim, dtype=kernels.dtype)
    attended = attention.attend(qkv, batch_of(*(Span([block], 0, 1) for block in range(len(stored)))), pages)
    torch.testing.assert_close(attended, stored.to(kernels.dtype), rtol=0, atol=0, equal_nan=True)


def test_a_key_that_is_nan_is_not_read_as_a_number(kernels):
    pages = torch.ones(1, 1, 2, 16, 64).to(FP8)
    pages[0, 0, 0, 3, 37] = torch.nan
    attention = kernels.attention(AttentionSpec(1, 1, 64, 1.0, fp8_cache=True))
    assert attention.attend(torch.ones(1, 192, dtype=kernels.dtype), batch_of(Span([0], 8, 9)), pages).isnan().all()


@with_reference
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "window", "normed"),
    [
        (9, 3, 64, 32, None, False),
        (2, 2, 128, 64, 150, True),
        (14, 1, 80, 10, 5, False),
        (3, 3, 6, 0, None, True),
        (2, 1, 42, 21, None, False),
    ],
)
def test_fp8_pages_are_the_usual_pages_rounded(kernels, heads, kv_heads, head_dim, pairs, window, normed):
    dtype = kernels.dtype
    norms = [random_norm(head_dim, dtype, centered=False) if normed else None for _ in "qk"]
    spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *norms)
    usual, attention = kernels.attention(spec), kernels.attention(replace(spec, fp8_cache=True))
    exact = EXACT.attention(widened(spec))
    rotary = Rotary(tuple(0.7**pair for pair in range(pairs)), scale=1.1)
    blocks = torch.randperm(60).view(3, 20).tolist()
    # Slots that were never written must not reach a result, whatever is in them.
    usual_pages = torch.full((60, kv_heads, 2, 16, head_dim), torch.nan, dtype=dtype)
    pages = usual_pages.to(FP8)
    for cuts in [((0, 290), (0, 1), (0, 127)), ((290, 291), (1, 40), (127, 128)), ((291, 300), (40, 41), (128, 129))]:
        batch = Batch([Span(own, *cut) for own, cut in zip(blocks, cuts, strict=True)], rotary, CPU)
        qkv = torch.randn(batch.rows, (heads + 2 * kv_heads) * head_dim).to(dtype)
        usual.store(qkv, batch, usual_pages)
        attention.store(qkv, batch, pages)
        assert torch.equal(pages.view(torch.uint8), usual_pages.to(FP8).view(torch.uint8))
        assert_close(attention.attend(qkv, batch, pages), exact.attend(qkv.float(), batch, pages.float()), dtype)


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 64), (2, 128), (3, 64), (4, 128)])
def test_decoding_a_token_gives_the_bits_of_prefilling_it(kernels, heads, head_dim):
    attention, blocks = kernels.attention(AttentionSpec(heads, 1, head_dim, 0.1, fp8_cache=True)), range(9)
    pages = torch.randn(9, 1, 2, 16, head_dim).to(FP8)
    qkv = torch.randn(140, (heads + 2) * head_dim).to(kernels.dtype)
    prefilled = attention.attend(qkv, batch_of(Span(blocks, 0, 140)), pages)
    for at in (0, 1, 16, 70, 127, 128, 139):
        decoded = attention.attend(qkv[at : at + 1], batch_of(Span(blocks, at, at + 1)), pages)
        assert torch.equal(decoded[0], prefilled[at])


def test_decoding_on_a_shared_prefix_gives_the_bits_of_decoding_alone(kernels):
    attention = kernels.attention(AttentionSpec(6, 2, 64, 0.125, fp8_cache=True))
    pages, own = torch.randn(40, 2, 2, 16, 64).to(FP8), iter(range(20, 40))
    spans = [Span([*range(20), *itertools.islice(own, 2)], at, at + 1) for at in range(320, 350, 3)]
    qkv = torch.randn(len(spans), 10 * 64).to(kernels.dtype)
    alone = [attention.attend(qkv[i : i + 1], batch_of(span), pages) for i, span in enumerate(spans)]
    assert torch.equal(attention.attend(qkv, batch_of(*spans), pages), torch.cat(alone))


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_pages_of_the_other_dtype_never_reach_the_compiled_code(kernels, fp8_cache):
    attention = kernels.attention(AttentionSpec(1, 1, 64, 1.0, fp8_cache=fp8_cache))
    pages = torch.zeros(1, 1, 2, 16, 64, dtype=kernels.dtype if fp8_cache else FP8)
    for call in (attention.store, attention.attend):
        with pytest.raises(ValueError, match="float8"):
            call(torch.ones(1, 192, dtype=kernels.dtype), batch_of(Span([0], 0, 1)), pages)
