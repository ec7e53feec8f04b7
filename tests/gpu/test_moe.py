"""The router, the sort by expert and the grouped products, against a loop over the experts."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_layers import exactly_normalized, moved
from kvrelay.kernels.gpu import routing
from kvrelay.kernels.gpu.device import Gpu
from kvrelay.kernels.interface import RouterSpec
from kvrelay.kernels.reference_experts import route
from tests.gpu.conftest import DEVICE, DTYPES, triton_kernels
from tests.support.experts import random_expert, random_moe
from tests.support.kernels import EXACT, assert_rows_close, random_weight


def assert_equals_the_reference(kernels, spec, rows):
    x, residual = exactly_normalized(rows, 70, kernels.dtype), torch.randn(rows, 70).to(kernels.dtype) / 10
    expected = EXACT.moe(moved(spec, torch.float32))(x.float(), residual.float())
    layer = kernels.moe(moved(replace(spec, experts=list(spec.experts)), DEVICE))
    assert_rows_close(layer(x.to(DEVICE), residual.to(DEVICE)).float().cpu(), expected, kernels.dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"active": 3},
        {"active": 1, "normalized": False, "scale": 2.5},
        {"active": 4, "groups": 3, "active_groups": 2},
        {"active": 3, "groups": 5, "active_groups": 2, "scores_per_group": 2, "scoring": "sigmoid", "choice_bias": -2},
    ],
    ids=str,
)
def test_the_router_picks_and_weighs_as_the_reference_does_even_beside_a_row_of_nan(options):
    torch.manual_seed(0)
    if "choice_bias" in options:
        options = options | {"choice_bias": torch.randn(15) / 4 + options["choice_bias"]}
    router, logits = RouterSpec(weight=torch.eye(15), **options), torch.randn(6, 15)
    expected, expected_weights = route(logits[1:], router)
    logits[0] = torch.nan
    chosen, weights = routing.route(logits.to(DEVICE), moved(router, DEVICE), range(15), Gpu())
    assert torch.equal(chosen[1:].cpu(), expected.int())
    torch.testing.assert_close(weights[1:].cpu(), expected_weights)
    assert len(set(chosen[0].tolist()) & set(range(15))) == router.active


def test_the_tiles_hold_each_held_pair_once_and_in_order(monkeypatch):
    monkeypatch.setattr(routing, "PAIRS_AT_ONCE", 32)
    chosen = torch.tensor([[4, 0], [-1, 4], [4, 2]], dtype=torch.int32).repeat(16, 1)
    arrivals = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    members, tiles = routing.sort_pairs(chosen.to(DEVICE), 5, 16, arrivals, Gpu())
    found = [(own, members.flatten()[first : first + count].tolist()) for own, first, count in tiles.tolist() if count]
    lists = [(expert, (chosen.flatten() == expert).nonzero()[:, 0]) for expert in (0, 2, 4)]
    assert found == [(expert, tile.tolist()) for expert, pairs in lists for tile in pairs.split(16)]
    assert not arrivals.any()


@pytest.mark.parametrize("kind", [None, "int8", "int4", "fp8", "mxfp4"])
def test_each_format_with_biases_equals_the_reference(kernels, kind):
    spec = random_moe(kernels.dtype, experts=3, kind=kind, activation="clamped_swiglu", biased=True)
    assert_equals_the_reference(kernels, replace(spec, router=replace(spec.router, bias=torch.randn(3))), rows=2)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_rank_adds_only_its_own_experts_to_the_gated_shared_one(kernels, rows):
    spec, shared = random_moe(kernels.dtype, experts=4), random_expert(70, 24, kernels.dtype)
    spec = replace(spec, held=range(1, 3), experts=spec.experts[1:3], shared=shared, shared_gate=torch.randn(70) / 8)
    assert_equals_the_reference(kernels, spec, rows)


def test_experts_in_activation_order_may_have_different_numbers_of_columns():
    kernels = triton_kernels(DTYPES[-1])
    spec = random_moe(kernels.dtype, experts=3, active=3, kind="int4")
    longer = replace(random_weight("int4", 140, 82, 32), inputs=70, input_order=torch.arange(140).int() % 70)
    for index, weight in enumerate((random_weight("int4", 70, 82, 32), longer)):
        spec.experts[index] = spec.experts[index]._replace(up=replace(spec.experts[index].up, weight=weight))
    assert_equals_the_reference(kernels, spec, rows=2)


@pytest.mark.parametrize(("first", "second"), [("int4", "int8"), ("int4", None), (None, "int4")])
def test_experts_of_unlike_formats_are_refused(first, second):
    spec = random_moe(torch.float32, experts=2, kind=first)
    spec.experts[1] = random_expert(70, 41, torch.float32, second)
    with pytest.raises(ValueError, match="in one format"):
        triton_kernels(torch.float32).moe(moved(spec, DEVICE))


def test_a_ranks_experts_in_activation_order_may_be_cut_into_groups_of_different_sizes():
    kernels = triton_kernels(DTYPES[-1])
    spec = random_moe(kernels.dtype, experts=2, kind="int4")
    for index, group in enumerate((64, 32)):
        up = replace(spec.experts[index].up, weight=random_weight("int4", 70, 82, group))
        spec.experts[index] = spec.experts[index]._replace(up=up)
    assert_equals_the_reference(kernels, spec, rows=2)
