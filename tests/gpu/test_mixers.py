"""Sinks, gates, windows, MLA and the gated delta rule against the reference, eagerly and with a graph's padding."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_layers import (
    moved,
    random_delta,
    random_latent,
    random_latent_qkv,
    random_norm,
    random_projected,
    random_qkv,
    random_slots,
    scratch_behind_window,
)
from kvrelay.bench.gpu.random_prefix import random_prefix
from kvrelay.kernels.batch import Batch, BatchTables, Rotary, Span
from kvrelay.kernels.fixed_batch import FixedBatch, WindowedStore
from kvrelay.kernels.interface import AttentionSpec
from tests.gpu.conftest import DEVICE, DTYPES, triton_kernels
from tests.support.attention import random_attention
from tests.support.kernels import CPU, EXACT, assert_close

ROTARY, SPARE_ROWS = Rotary((1.0, 0.3, 0.05)), 2
DTYPE_AND_BATCH = pytest.mark.parametrize(("dtype", "is_fixed"), [(torch.float32, False), (DTYPES[-1], True)], ids=str)


def batch_of(spans, is_fixed, scratch_block=0, window=None):
    """With a window, this is the batch that windowed layers read. The other layers' RoPE and scratch block differ."""
    rotary = Rotary() if window else ROTARY
    if not is_fixed:
        return Batch(spans, rotary, DEVICE, ROTARY if window else None).windowed
    tables, memory = BatchTables(spans), torch.empty(2, 4096, dtype=torch.int32, device=DEVICE)
    windowed = window and WindowedStore(ROTARY, memory[1], scratch_block, window)
    sizes = tables.rows + SPARE_ROWS, len(spans), len(tables.prefill_tiles()) + 1
    batch = FixedBatch(*sizes, rotary, memory[0], 0 if window else scratch_block, windowed, is_recurrent=True)
    assert batch.refill(tables)
    batch.compute_rope()
    return batch.windowed


def padded(rows, batch):
    return torch.nn.functional.pad(rows, (0, 0, 0, batch.rows - len(rows)), value=torch.nan).to(DEVICE)


def assert_attends_alike(tested, exact, qkv, batch, host_batch, pages):
    """The last block is the scratch block, and only it may differ."""
    expected_pages = pages.clone() if pages.itemsize == 1 else pages.to(torch.float32, copy=True)
    pages, own_qkv = pages.to(DEVICE), padded(qkv, batch)
    exact.store(qkv.float(), host_batch, expected_pages)
    tested.store(own_qkv, batch, pages)
    # A value that is rounded to the model's dtype first may reach the next FP8 value.
    tolerance = 1 / 8 if pages.itemsize == 1 else 2e-5 if qkv.itemsize == 4 else 2e-2
    found_pages, expected_pages = pages[:-1].cpu().float(), expected_pages[:-1].float()
    torch.testing.assert_close(found_pages, expected_pages, rtol=tolerance, atol=tolerance, equal_nan=True)
    expected = exact.attend(qkv.float(), host_batch, pages.cpu().float())
    assert_close(tested.attend(own_qkv, batch, pages)[: len(qkv)], expected, qkv.dtype)


@DTYPE_AND_BATCH
@pytest.mark.parametrize(("head_dim", "window"), [(256, None), (24, 70)])
def test_sinks_and_gates_apply_once_and_no_block_behind_the_window_is_read(dtype, is_fixed, head_dim, window):
    kernels, norm = triton_kernels(dtype), random_norm(head_dim, torch.float32, centered=False)
    spec = random_attention(3, 1, head_dim, window=window, query_norm=norm, key_norm=norm)
    spec.sinks[0] = -torch.inf
    tables, pages = torch.randperm(30).view(3, 10).tolist(), torch.randn(31, 1, 2, 16, head_dim).to(dtype)
    pages[-1] = torch.nan
    spans = [
        Span([0] * 10, start, end, window_blocks=scratch_behind_window(own, start, window, 30))
        if window
        else Span(own, start, end)
        for own, (start, end) in zip(tables, [(150, 151), (101, 106), (0, 1)], strict=True)
    ]
    batch, host_batch = batch_of(spans, is_fixed, 30, window), Batch(spans, ROTARY, CPU).windowed
    tested, qkv = kernels.attention(moved(spec, DEVICE)), random_qkv(spec, 7, dtype)
    assert_attends_alike(tested, EXACT.attention(spec), qkv, batch, host_batch, pages)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_window_is_cut_into_as_many_key_ranges_however_long_its_context(is_fixed):
    spans = [Span(range(800), end - 1, end) for end in (256, 12_000)]
    ranges = batch_of(spans, is_fixed, window=256).key_ranges_within(256)
    assert [parts for parts in ranges[:, 5].tolist() if parts] == [4] * 8


def test_a_gate_also_applies_to_a_compacted_prefix():
    kernels, spec = triton_kernels(torch.float32), random_attention(2, 1, 16, sinks=None)
    pool, pages, qkv = torch.randn(4, 2, 16, 16), torch.randn(1, 1, 2, 16, 16), random_qkv(spec, 1, torch.float32)
    prefix = random_prefix(40, [20], pool)
    expected = EXACT.attention(spec).attend(qkv, Batch([Span([0], 4, 5, prefix=prefix)], ROTARY, CPU), pages)
    batch = Batch([Span([0], 4, 5, prefix=moved(prefix, DEVICE))], ROTARY, DEVICE)
    found = kernels.attention(moved(spec, DEVICE)).attend(qkv.to(DEVICE), batch, pages.to(DEVICE))
    assert_close(found, expected, torch.float32)


@DTYPE_AND_BATCH
@pytest.mark.parametrize(("heads", "fp8_cache"), [(3, False), (18, True)])
def test_latent_attention_equals_the_reference(dtype, is_fixed, heads, fp8_cache):
    kernels, spec = triton_kernels(dtype), random_latent(heads, 10, 6, 40, 12, dtype, fp8_cache)
    tables, pages = torch.randperm(18).view(3, 6).tolist(), torch.randn(19, 1, 1, 16, 46)
    spans = [Span(own, *cut) for own, cut in zip(tables, [(90, 91), (29, 36), (0, 1)], strict=True)]
    for span in spans:
        pages[span.blocks[span.end // 16], :, :, span.end % 16 :] = torch.nan
    tested, exact = kernels.latent_attention(moved(spec, DEVICE)), EXACT.latent_attention(moved(spec, torch.float32))
    qkv, pages = random_latent_qkv(spec, 9, dtype), pages.to(spec.attention.cache_dtype(dtype))
    assert_attends_alike(tested, exact, qkv, batch_of(spans, is_fixed, 18), Batch(spans, ROTARY, CPU), pages)


def test_latent_attention_refuses_a_window():
    spec = random_latent(1, 2, 2, 2, 2, torch.float32)
    with pytest.raises(ValueError, match="no window"):
        triton_kernels(torch.float32).latent_attention(replace(spec, attention=AttentionSpec(1, 1, 4, 1.0, window=3)))


@DTYPE_AND_BATCH
@pytest.mark.parametrize(
    ("shape", "sequences"),
    [
        ((2, 4, 10, 6), [(0, 1, 0), (7, 1, 2), (0, 2, 1), (5, 10, 1)]),
        ((1, 1, 20, 40, 3), [(3, 133, 0), (0, 9, 0)]),
    ],
    ids=["steps and drafts", "several tiles"],
)
def test_the_delta_rule_equals_the_reference_and_drafts_leave_the_slot_alone(dtype, is_fixed, shape, sequences):
    """A sequence is its start, its rows and its drafts. One that starts at 0 must not read its slot."""
    kernels, spec = triton_kernels(dtype), random_delta(*shape)
    spec.step_bias[0] = -9.0
    spans, expected_slots = [], random_slots(spec, len(sequences) + 1)
    for slot, (start, rows, drafts) in zip(range(len(sequences), 0, -1), sequences, strict=True):
        spans.append(Span([0] * 9, start, start + rows, slot))
        spans += [Span([0] * 9, at, at + 1, slot, is_draft=True) for at in range(start + rows, start + rows + drafts)]
        if not start:
            expected_slots[slot] = torch.nan
    host_batch, batch, slots = (
        Batch(spans, ROTARY, CPU),
        batch_of(spans, is_fixed),
        expected_slots.to(DEVICE, copy=True),
    )
    projected = random_projected(spec, host_batch.rows, dtype)
    expected = EXACT.gated_delta(spec)(projected.float(), host_batch, expected_slots)
    found = kernels.gated_delta(moved(spec, DEVICE))(padded(projected, batch), batch, slots)
    assert_close(found[: len(expected)] / 4, expected / 4, dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(slots.cpu(), expected_slots, rtol=tolerance, atol=tolerance, equal_nan=True)
