"""Multi-head latent attention in each compiled set, against the reference."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_layers import moved, random_latent, random_latent_qkv
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Batch, Rotary, Span
from tests.support.kernels import CPU, EXACT, assert_close

ROTARY = Rotary((1.0, 0.3, 0.01), scale=1.1)
DEEPSEEK = (2, 128, 64, 512, 128)
"""These are the heads, and the sizes of a key's unrotated part, its RoPE part, a latent and a value."""


def batch_of(*spans):
    return Batch(spans, ROTARY, CPU)


def random_pages(spec, blocks, dtype):
    return torch.randn(blocks, 1, 1, 16, spec.latent_dim + spec.rope_dim).to(spec.attention.cache_dtype(dtype))


def assert_equals_the_reference(kernels, spec, batch, pages):
    qkv = random_latent_qkv(spec, batch.rows, kernels.dtype)
    expected = EXACT.latent_attention(moved(spec, torch.float32)).attend(qkv.float(), batch, pages)
    assert_close(kernels.latent_attention(spec).attend(qkv, batch, pages), expected, kernels.dtype)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("sizes", [DEEPSEEK, (5, 9, 6, 37, 21), (13, 34, 8, 40, 10)], ids=str)
def test_both_forms_equal_the_reference(kernels, sizes, fp8_cache):
    spec = random_latent(*sizes, kernels.dtype, fp8_cache)
    most = spec.max_absorbed_queries
    cuts = [(0, 1), (3, 3 + most), (0, most + 1), (1100, 1101), (509, 514), (120, 125 + most)]
    spans = [Span((70 * index + torch.randperm(70)).tolist(), *cut) for index, cut in enumerate(cuts)]
    pages = random_pages(spec, 70 * len(spans), kernels.dtype)
    for span in spans:  # Slots that were never written must not reach a result, whatever is in them.
        pages[span.blocks[span.end // 16], :, :, span.end % 16 :] = torch.nan
    assert_equals_the_reference(kernels, spec, batch_of(*spans), pages)


def test_a_batch_that_is_absorbed_in_several_parts_equals_the_reference(kernels):
    spec = random_latent(128, 8, 6, 10, 8, kernels.dtype)
    spans = [Span([block % 3], 0, 8) for block in range(10)]
    batch = batch_of(*spans, Span(range(3), 0, spec.max_absorbed_queries + 1))
    assert_equals_the_reference(kernels, spec, batch, random_pages(spec, 3, kernels.dtype))


@pytest.mark.parametrize("sizes", [DEEPSEEK, (5, 9, 6, 37, 21)], ids=str)
def test_stored_latents_equal_the_reference_and_fp8_rounds_them(kernels, sizes):
    spec = random_latent(*sizes, kernels.dtype)
    fp8_spec = replace(spec, attention=replace(spec.attention, fp8_cache=True))
    batch = batch_of(Span([4, 0, 2], 5, 40), Span([1, 3], 16, 17))
    qkv, pages = random_latent_qkv(spec, batch.rows, kernels.dtype), random_pages(spec, 5, kernels.dtype)
    expected, fp8_pages = pages.float().clone(), pages.to(torch.float8_e4m3fn)
    EXACT.latent_attention(moved(spec, torch.float32)).store(qkv.float(), batch, expected)
    kernels.latent_attention(spec).store(qkv, batch, pages)
    kernels.latent_attention(fp8_spec).store(qkv[:, -pages.shape[4] :].contiguous(), batch, fp8_pages)
    assert_close(pages, expected, kernels.dtype)
    assert torch.equal(fp8_pages.view(torch.uint8), pages.to(fp8_pages.dtype).view(torch.uint8))


def test_an_absorbed_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, use_threads):
    spec = random_latent(20, 16, 6, 24, 16, kernels.dtype)
    attention, pages = kernels.latent_attention(spec), random_pages(spec, 70, kernels.dtype)
    positions = [*range(1020, 1028), 40]
    qkv = random_latent_qkv(spec, len(positions), kernels.dtype)
    use_threads(1)
    together = attention.attend(qkv, batch_of(Span(range(70), 1020, 1028), Span(range(70), 40, 41)), pages)
    use_threads(3)
    for row, at in enumerate(positions):
        alone = attention.attend(qkv[row : row + 1], batch_of(Span(range(70), at, at + 1)), pages)
        assert torch.equal(alone[0], together[row])


def test_an_expanded_row_has_the_same_bits_in_any_long_chunk(kernels):
    spec = random_latent(3, 16, 6, 40, 16, kernels.dtype)
    attention, pages = kernels.latent_attention(spec), random_pages(spec, 13, kernels.dtype)
    qkv = random_latent_qkv(spec, 200, kernels.dtype)
    chunked = attention.attend(qkv, batch_of(Span(range(13), 0, 77), Span(range(13), 77, 200)), pages)
    assert torch.equal(chunked, attention.attend(qkv, batch_of(Span(range(13), 0, 200)), pages))


def test_what_the_kernels_cannot_do_is_refused_by_name(kernels):
    spec = random_latent(2, 8, 4, 8, 8, kernels.dtype)
    with pytest.raises(SetupError, match="has 604; use --kernels reference"):
        kernels.latent_attention(random_latent(1, 8, 4, 600, 8, kernels.dtype))
    with pytest.raises(ValueError, match="does not support `window`"):
        kernels.latent_attention(replace(spec, attention=replace(spec.attention, window=5)))
    with pytest.raises(ValueError, match="expected MLA weights of shapes"):
        kernels.latent_attention(replace(spec, values=spec.values[:1]))
    qkv, pages = random_latent_qkv(spec, 1, kernels.dtype), random_pages(spec, 1, kernels.dtype)
    with pytest.raises(ValueError, match="cannot rotate 6 values in a head of 4"):
        kernels.latent_attention(spec).attend(qkv, batch_of(Span([0], 0, 1)), pages)
