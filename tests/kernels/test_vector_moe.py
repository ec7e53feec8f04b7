"""The compiled mixture of experts (MoE) against the torch reference."""

import weakref
from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_layers import exactly_normalized
from kvrelay.kernels.select import select_kernels, vector_sets
from tests.support.experts import random_expert, random_moe
from tests.support.kernels import EXACT, assert_rows_close, widened

KINDS = [None, "int8", "int4", "fp8", "mxfp4"]
HIDDEN = 70


@pytest.fixture
def float_kernels(use_threads):
    """The router and the sort are the same code in every set."""
    if not vector_sets():
        pytest.skip("needs the compiled kernels")
    torch.manual_seed(0)
    use_threads(2)
    return select_kernels("cpu", "float32")


def assert_matches_reference(kernels, spec, row_counts, with_residual=True):
    layer, exact = kernels.moe(spec), EXACT.moe(widened(spec))
    for rows in row_counts:
        x = exactly_normalized(rows, HIDDEN, kernels.dtype)
        residual = torch.randn(rows, HIDDEN).to(kernels.dtype) if with_residual else None
        assert_rows_close(layer(x, residual), exact(x.float(), widened(residual)), kernels.dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_of_any_format_with_biases_and_an_unlike_shared_expert(kernels, kind):
    spec = random_moe(kernels.dtype, kind=kind, activation="clamped_swiglu", biased=True)
    spec = replace(spec, shared=random_expert(HIDDEN, 100, kernels.dtype), shared_gate=torch.randn(HIDDEN) / 8)
    assert_matches_reference(kernels, spec, (0, 1, 7, 50))


@pytest.mark.parametrize("kind", [None, "int4"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(kernels, kind, use_threads):
    spec = random_moe(kernels.dtype, experts=3, kind=kind)
    layer = kernels.moe(replace(spec, shared=random_expert(HIDDEN, 33, kernels.dtype, kind)))
    x = torch.randn(400, HIDDEN).to(kernels.dtype)  # Each expert gets more rows than one product takes.
    together = layer(x, x)
    for rows in (1, 2, 9, 60):
        use_threads(1 + rows % 3)
        assert torch.equal(layer(x[-rows:], x[-rows:]), together[-rows:])


def test_experts_that_are_cut_into_many_tasks(float_kernels):
    assert_matches_reference(float_kernels, random_moe(torch.float32, inner=1500, experts=5), (1, 300))


@pytest.mark.parametrize(
    "options",
    [
        {"active": 1},
        {"active": 36, "normalized": False},
        {"bias": torch.linspace(-2, 2, 36), "normalized": False, "scale": 2.5},
        {"groups": 4, "active_groups": 2},
        {"scoring": "sigmoid", "choice_bias": torch.linspace(-0.5, -0.2, 36), "scale": 2.5},
        {"scoring": "sigmoid", "choice_bias": -torch.ones(36), "groups": 6, "active_groups": 2, "scores_per_group": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_option_of_the_router(float_kernels, options):
    spec = random_moe(torch.float32, inner=5, experts=36, active=5)
    spec = replace(spec, router=replace(spec.router, **options), shared=spec.experts[0])
    assert_matches_reference(float_kernels, spec, [40], with_residual=False)
    assert_matches_reference(float_kernels, replace(spec, shared_gate=torch.randn(HIDDEN)), [3])


@pytest.mark.parametrize("held", [range(2), range(2, 3), range(3, 6), range(6, 6)])
def test_a_rank_adds_only_the_experts_that_it_holds(float_kernels, held):
    spec = random_moe(torch.float32)
    spec = replace(spec, held=held, experts=spec.experts[held.start : held.stop])
    assert_matches_reference(float_kernels, spec, (1, 30), with_residual=False)


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 3, "active_groups": 1}])
def test_an_input_that_is_not_finite_spoils_only_its_row(float_kernels, options):
    spec = random_moe(torch.float32)
    layer, x = float_kernels.moe(replace(spec, router=replace(spec.router, **options))), torch.randn(4, HIDDEN)
    expected = layer(x)
    x[1, 3], x[2, 69] = torch.nan, torch.inf
    assert torch.equal(layer(x)[[0, 3]], expected[[0, 3]])
    assert layer(x)[1:3].isnan().all()


def test_the_experts_that_were_read_are_freed_as_they_are_packed(float_kernels):
    read = []

    def experts():
        for _ in range(6):
            assert sum(weight() is not None for weight in read) <= 2
            expert = random_expert(HIDDEN, 41, torch.float32)
            read.append(weakref.ref(expert.up.weight))
            yield expert

    layer = float_kernels.moe(replace(random_moe(torch.float32), experts=experts()))
    assert [weight() for weight in read] == [None] * 6
    assert layer(torch.randn(9, HIDDEN)).isfinite().all()


@pytest.mark.parametrize(
    ("router", "change", "message"),
    [
        ({"active": 7}, {}, "cannot pick 7 of 6"),
        ({"groups": 4}, {}, "cannot divide 6 experts into 4 groups"),
        ({"groups": 3, "scores_per_group": 3}, {}, "by their 3 highest"),
        ({"choice_bias": torch.zeros(5)}, {}, r"choice bias of shape \(6,\)"),
        ({}, {"held": range(1, 7)}, "not a run of the router's 6"),
        ({}, {"shared": random_expert(64, 8, torch.float32)}, "does not fit a hidden size of 70"),
        ({}, {"experts": [random_expert(HIDDEN, 8 + i % 2, torch.float32) for i in range(6)]}, "one size"),
    ],
)
def test_a_layer_whose_parts_do_not_fit_never_reaches_the_compiled_code(float_kernels, router, change, message):
    spec = random_moe(torch.float32)
    with pytest.raises(ValueError, match=message):
        float_kernels.moe(replace(spec, router=replace(spec.router, **router), **change))
