"""The gated delta rule: the reference against transformers, and each compiled set against the reference."""

import itertools

import pytest
import torch
from transformers import Qwen3NextConfig
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from kvrelay.bench.gpu.random_layers import random_delta, random_projected, random_slots
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import GatedDeltaSpec, Norm
from tests.support.kernels import CPU, EXACT, assert_close


def batch_of(*spans):
    return Batch(spans, Rotary(), CPU)


def span_of(slot, start, end):
    return Span([0], start, end, slot)


def drafts_of(slot, start, end):
    return [Span([0], at, at + 1, slot, is_draft=True) for at in range(start, end)]


@torch.no_grad()
def test_the_reference_equals_transformers_across_chunks():
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    config = Qwen3NextConfig(hidden_size=20, linear_key_head_dim=10, linear_value_head_dim=7, **heads)
    layer, hidden = Qwen3NextGatedDeltaNet(config, 0), torch.randn(1, 80, 20)
    layer.A_log.uniform_(-4, 1)
    layer.dt_bias.normal_()
    layer.norm.weight.normal_()
    spec = GatedDeltaSpec(
        key_heads=2,
        value_heads=6,
        key_dim=10,
        value_dim=7,
        convolution=layer.conv1d.weight[:, 0],
        decay_rate=layer.A_log.exp(),
        step_bias=layer.dt_bias,
        norm=Norm(layer.norm.weight, None, config.rms_norm_eps, centered=False),
    )
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    projected, slots = torch.cat([part[0].flatten(1) for part in parts], dim=1), random_slots(spec, 1)
    outputs = [
        EXACT.gated_delta(spec)(projected[start:end], batch_of(span_of(0, start, end)), slots)
        for start, end in itertools.pairwise([0, 2, 70, 71, 80])
    ]
    assert_close(layer.out_proj(torch.cat(outputs)), layer(hidden)[0], torch.float32)


@pytest.mark.parametrize("sizes", [(1, 2, 128, 128, 4), (3, 9, 10, 7, 4), (2, 2, 33, 70, 1)], ids=str)
def test_outputs_and_states_equal_the_reference(kernels, sizes):
    spec = random_delta(*sizes)
    batch = batch_of(
        span_of(4, 0, 70),
        span_of(0, 9, 10),
        *drafts_of(0, 10, 13),
        span_of(2, 5, 7),
        span_of(5, 0, 1),
        span_of(1, 100, 109),
        *drafts_of(1, 109, 115),
    )
    projected, slots = random_projected(spec, batch.rows, kernels.dtype), random_slots(spec, 6)
    slots[4:].flatten(2)[..., : spec.state_size] = torch.nan  # A sequence that starts at 0 must ignore its slot.
    expected_slots = slots.clone()
    expected = EXACT.gated_delta(spec)(projected.float(), batch, expected_slots)
    assert_close(kernels.gated_delta(spec)(projected, batch, slots), expected, kernels.dtype)
    assert_close(slots, expected_slots, torch.float32)


@pytest.mark.parametrize("sizes", [(2, 4, 16, 128), (3, 3, 10, 7)], ids=str)
def test_the_bits_depend_on_neither_the_chunks_nor_the_threads(kernels, use_threads, sizes):
    spec = random_delta(*sizes)
    layer, projected = kernels.gated_delta(spec), random_projected(spec, 150, kernels.dtype)
    slots = random_slots(spec, 1)
    chunked_slots = slots.clone()
    whole = layer(projected, batch_of(span_of(0, 0, 150)), slots)
    use_threads(3)
    chunks = [
        layer(projected[start:end], batch_of(span_of(0, start, end)), chunked_slots)
        for start, end in itertools.pairwise([0, 1, 3, 80, 81, 85, 150])
    ]
    assert torch.equal(torch.cat(chunks), whole)
    assert torch.equal(chunked_slots, slots)


def test_drafts_get_their_outputs_and_leave_the_state_alone(kernels):
    spec = random_delta(2, 4, 16, 64)
    layer, projected = kernels.gated_delta(spec), random_projected(spec, 70, kernels.dtype)
    slots = random_slots(spec, 1).repeat(3, 1, 1, 1, 1)
    drafted = layer(projected, batch_of(span_of(0, 7, 8), *drafts_of(0, 8, 77)), slots)
    layer(projected[:1], batch_of(span_of(1, 7, 8)), slots)
    assert torch.equal(drafted, layer(projected, batch_of(span_of(2, 7, 77)), slots))
    assert torch.equal(slots[0], slots[1])


def test_steps_and_gates_far_from_zero(kernels):
    spec, batch = random_delta(1, 2, 8, 8), batch_of(span_of(0, 0, 6))
    projected, slots = random_projected(spec, 6, kernels.dtype), random_slots(spec, 1)
    projected[:, -5:] = torch.tensor([0, 3e3, -3e3, 100, -100, 21])[:, None]
    projected[0] = 0
    expected = EXACT.gated_delta(spec)(projected.float(), batch, slots)
    assert_close(kernels.gated_delta(spec)(projected, batch, slots), expected, kernels.dtype)


def test_tensors_that_are_too_small_never_reach_the_compiled_code(kernels):
    spec, batch = random_delta(2, 2, 8, 8), batch_of(span_of(0, 0, 1))
    layer, projected, slots = kernels.gated_delta(spec), random_projected(spec, 1, kernels.dtype), random_slots(spec, 1)
    with pytest.raises(ValueError, match="takes 136 floats, and a slot has only 135"):
        layer(projected, batch, torch.zeros(1, 2, 135))
    for bad in ((projected[:, 1:], batch, slots), (projected, batch, slots[:, :1]), (projected, batch, slots.half())):
        with pytest.raises(ValueError, match="expected a contiguous"):
            layer(*bad)
