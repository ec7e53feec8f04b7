"""LoRA adapters on the compiled linear layers, against the torch reference."""

import weakref

import numpy as np
import pytest
import torch

from kvrelay.bench.gpu.random_layers import random_update
from kvrelay.kernels.interface import LinearSpec
from kvrelay.kernels.lora import AdapterRows
from tests.support.kernels import EXACT, assert_rows_close, random_any_weight, random_norm, widened

INPUTS, OUTPUTS, SITE = 75, 150, 2


def random_adapters(dtype):
    """Each adapter maps sites to updates, whose (outputs, rank, first output) end in the middle of vectors."""
    shapes = [
        {SITE: [(75, 16, 0), (75, 16, 75)]},
        {SITE: [(33, 1, 110), (41, 37, 3), (20, 6, 44), (2, 8, 148)], 0: [(9, 4, 0)]},
        {SITE + 1: [(9, 4, 0)]},
        {0: [(9, 4, 0)]},
        {},
    ]
    return [
        {site: tuple(random_update(INPUTS, *shape, dtype) for shape in own) for site, own in sites.items()}
        for sites in shapes
    ]


def rows_of(adapters, choices):
    """Row i uses adapter `choices[i]`, or the base model if there is no such adapter."""
    rows = {adapter: np.flatnonzero(choices == index).astype(np.int32) for index, adapter in enumerate(adapters)}
    return AdapterRows({adapter: own for adapter, own in rows.items() if len(own)})


def random_layer(dtype, kind=None, **fields):
    weight, bias = random_any_weight(kind, INPUTS, OUTPUTS, dtype), torch.randn(OUTPUTS).to(dtype)
    return LinearSpec(weight, bias, random_norm(INPUTS, dtype, centered=True), site=SITE, **fields)


@pytest.mark.parametrize("kind", [None, "int8", "int4", "fp8", "mxfp4"])
@pytest.mark.parametrize("gated", [False, True])
def test_each_row_gets_its_own_adapter_before_the_activation(kernels, kind, gated):
    dtype, updates = kernels.dtype, random_adapters(kernels.dtype)
    spec = random_layer(dtype, kind, activation="silu", gated=gated)
    layer, adapters = kernels.linear(spec), [kernels.adapter(own) for own in updates]
    exact, exact_adapters = EXACT.linear(widened(spec)), [EXACT.adapter(widened(own)) for own in updates]
    for choices in (np.array([1]), np.array([5, 0, 0]), np.arange(60) % 6):
        x, residual = (torch.randn(len(choices), width).to(dtype) for width in (INPUTS, layer.outputs))
        expected = exact(x.float(), residual.float(), rows_of(exact_adapters, choices))
        assert_rows_close(layer(x, residual, rows_of(adapters, choices)), expected, dtype)


def test_a_row_has_the_same_bits_beside_any_adapters_and_on_any_number_of_threads(kernels, use_threads):
    layer = kernels.linear(random_layer(kernels.dtype, float_output=True))
    adapters = [kernels.adapter(updates) for updates in random_adapters(kernels.dtype)]
    x, choices = torch.randn(70, INPUTS).to(kernels.dtype), np.arange(70) // 12
    together = layer(x, None, rows_of(adapters, choices))
    assert torch.equal(together[24:], layer(x[24:]))
    for rows in range(1, 10):
        use_threads(1 + rows % 3)
        own = slice(12 - rows // 2, 12 + rows)
        assert torch.equal(layer(x[own], None, rows_of(adapters, choices[own])), together[own])


@pytest.mark.parametrize("outputs", [10, 100])
def test_the_last_outputs_keep_their_updates(kernels, outputs):
    layer, x = kernels.linear(random_layer(kernels.dtype)), torch.randn(6, INPUTS).to(kernels.dtype)
    rows = rows_of([kernels.adapter(updates) for updates in random_adapters(kernels.dtype)], np.arange(6))
    assert torch.equal(layer.last_outputs(outputs)(x, None, rows)[:, -outputs:], layer(x, None, rows)[:, -outputs:])


def test_an_adapter_keeps_no_unpacked_copy(kernels):
    updates = random_adapters(kernels.dtype)[0]
    adapter, unpacked = kernels.adapter(updates), weakref.ref(updates[SITE][0].a)
    del updates
    assert len(adapter.content) and unpacked() is None


def test_an_adapter_that_does_not_fit_is_refused(kernels):
    dtype = kernels.dtype
    layer, x = kernels.linear(random_layer(dtype)), torch.randn(2, INPUTS).to(dtype)

    def apply(*updates, choices=(0,), made_by=kernels):
        layer(x, None, rows_of([made_by.adapter({SITE: updates})], np.array(choices)))

    good = random_update(INPUTS, 10, 4, 0, dtype)
    with pytest.raises(ValueError, match="from 74 inputs to outputs 0 to 9 does not fit site 2"):
        apply(random_update(74, 10, 4, 0, dtype))
    with pytest.raises(ValueError, match="outputs 141 to 150 does not fit"):
        apply(good._replace(first_output=141))
    with pytest.raises(ValueError, match="overlap at output 9"):
        apply(good._replace(first_output=9), good)
    with pytest.raises(ValueError, match=r"A \(3, 75\) and B \(10, 4\)"):
        apply(good._replace(a=good.a[:3]))
    with pytest.raises(IndexError, match="row 2 is not among the batch's 2"):
        apply(good, choices=(0, 0, 0))
    with pytest.raises(ValueError, match="the same kernels"):
        apply(good, made_by=EXACT)
