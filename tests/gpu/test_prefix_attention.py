"""The Triton kernels for compacted prefixes, against the torch reference."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_prefix import random_prefix
from kvrelay.kernels import prefix_tables
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec
from tests.gpu.conftest import DEVICE, DTYPES, triton_kernels
from tests.support.kernels import EXACT, assert_close, mixed_step, moved, random_norm, widened


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "heads", "fp8_cache", "chunk_tokens", "programs"),
    [(torch.float32, 9, False, 22, 8), (DTYPES[-1], 3, True, 2, 1)],
)
def test_a_mixed_step_equals_the_reference(monkeypatch, dtype, heads, fp8_cache, chunk_tokens, programs):
    monkeypatch.setattr(prefix_tables, "PROGRAMS", programs)
    monkeypatch.setattr(prefix_tables, "TILE_TOKENS", 24)
    kernels, norm = triton_kernels(dtype), random_norm(24, dtype, centered=False)
    spec = moved(AttentionSpec(heads, 3, 24, 0.2, query_norm=norm, fp8_cache=fp8_cache, layer=1), DEVICE)
    spans, qkv, pages = mixed_step(spec, dtype, DEVICE, chunk_tokens)
    batch = Batch(spans, Rotary((1.0, 0.3)), DEVICE)
    expected = EXACT.attention(widened(spec)).attend(qkv.float(), batch, pages)
    assert_close(kernels.attention(spec).attend(qkv, batch, pages), expected.cpu(), dtype)


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("pool", lambda pool: pool.double(), "float64"),
        ("biases", lambda biases: biases.T, "contiguous"),
        ("first_entries", lambda first: first[:-1], "no layer 1"),
    ],
)
def test_a_prefix_of_the_wrong_kind_never_reaches_the_kernel(field, spoil, message):
    attention = triton_kernels(torch.float32).attention(AttentionSpec(1, 1, 8, 1.0, layer=1))
    pages = torch.zeros(2, 1, 2, 16, 8, device=DEVICE)
    prefix = random_prefix(40, [3, 4], pages[:, 0])
    batch = Batch([Span([0], 0, 1, prefix=replace(prefix, **{field: spoil(getattr(prefix, field))}))], Rotary(), DEVICE)
    with pytest.raises(ValueError, match=message):
        attention.attend(pages.new_zeros(1, 24), batch, pages)
