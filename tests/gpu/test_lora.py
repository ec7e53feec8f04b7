"""Adapters of unlike ranks in one batch, on unquantized and quantized layers."""

import gc
import weakref

import pytest
import torch

from kvrelay.bench.gpu.random_layers import moved, random_norm, random_update
from kvrelay.kernels import adapter_tables, fixed_batch
from kvrelay.kernels.batch import Batch, BatchTables, Rotary, Span
from kvrelay.kernels.gpu import lora
from kvrelay.kernels.interface import LinearSpec
from kvrelay.models.graphs import GraphSizes, StepGraphs
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support.kernels import CPU, EXACT, assert_rows_close, random_any_weight

INPUTS, OUTPUTS, SITE = 150, 300, 2


def adapters_for(kernels):
    """Return the same adapters for `kernels` and for the reference. The last two leave the site alone."""

    def updates(*shapes):
        return tuple(random_update(INPUTS, *shape, kernels.dtype) for shape in shapes)

    contents = {
        "several": {0: updates((9, 3, 0)), SITE: updates((100, 5, 0), (70, 17, 130), (60, 1, 240))},
        "high rank": {SITE: updates((OUTPUTS, 70, 0))},
        "earlier site": {0: updates((9, 3, 0))},
        "later site": {3: updates((9, 3, 0))},
    }
    tested = {name: kernels.adapter(moved(own, DEVICE)) for name, own in contents.items()}
    return tested, {name: EXACT.adapter(moved(own, torch.float32)) for name, own in contents.items()}


def spans_of(*rows):
    return [Span([0, 0], 0, count, adapter=name) for name, count in rows]


def random_spec(kind, dtype, **options):
    weight, norm = random_any_weight(kind, INPUTS, OUTPUTS, dtype), random_norm(INPUTS, dtype, centered=False)
    return LinearSpec(weight, norm=norm, site=SITE, **options)


def test_the_kernels_read_the_columns_that_the_tables_have():
    for fields, last in ((adapter_tables.TileFields, lora.TILE_FIELDS), (adapter_tables.SiteFields, lora.SITE_FIELDS)):
        assert len(fields._fields) == last.value
    assert [getattr(lora, name.upper()).value for name in adapter_tables.UpdateFields._fields] == list(range(5))


@pytest.mark.parametrize("kind", [None, "int4"])
@pytest.mark.parametrize("gated", [False, True])
def test_each_row_gets_its_own_adapter_before_the_activation(kernels, kind, gated):
    dtype, (adapters, exact_adapters) = kernels.dtype, adapters_for(kernels)
    spec = random_spec(kind, dtype, **{"activation": "silu", "gated": True} if gated else {})
    layer, exact = kernels.linear(moved(spec, DEVICE)), EXACT.linear(moved(spec, torch.float32))
    spans = spans_of(("several", 9), ("", 2), ("high rank", 1), ("earlier site", 1), ("later site", 1), ("several", 9))
    batch = Batch(spans, Rotary(), DEVICE, adapters=adapters)
    x, residual = torch.randn(23, INPUTS).to(dtype), torch.randn(23, OUTPUTS // (1 + gated)).to(dtype)
    expected = exact(x.float(), residual.float(), Batch(spans, Rotary(), CPU, adapters=exact_adapters).adapters)
    found = layer(x.to(DEVICE), residual.to(DEVICE), batch.adapters)
    assert_rows_close(found.float().cpu(), expected, dtype)
    assert torch.equal(found[9:11], layer(x.to(DEVICE), residual.to(DEVICE))[9:11])


@pytest.mark.parametrize("kind", [None, "int8"])
def test_the_last_outputs_of_one_row_get_the_part_of_an_update_that_covers_them(kind):
    kernels = triton_kernels(torch.float32)
    (adapters, exact_adapters), spec, x = (
        adapters_for(kernels),
        random_spec(kind, torch.float32),
        torch.randn(1, INPUTS),
    )
    for name in ("several", "high rank"):
        spans = spans_of((name, 1))
        expected = EXACT.linear(spec)(x, None, Batch(spans, Rotary(), CPU, adapters=exact_adapters).adapters)
        last = kernels.linear(moved(spec, DEVICE)).last_outputs(140)
        found = last(x.to(DEVICE), None, Batch(spans, Rotary(), DEVICE, adapters=adapters).adapters)
        assert_rows_close(found[:, -140:].cpu(), expected[:, -140:], torch.float32)


def test_graphs_serve_adapters_that_are_loaded_later_and_keep_none_alive(monkeypatch):
    monkeypatch.setattr(fixed_batch, "MOST_ADAPTERS", 2)
    kernels, spec, x = triton_kernels(torch.float32), random_spec(None, torch.float32), torch.randn(4, INPUTS)
    layer, inputs, seen = kernels.linear(moved(spec, DEVICE)), x.to(DEVICE), []

    def layers(tokens, batch):
        seen.append(batch.adapters is not None)
        return layer(inputs[: batch.rows], None, batch.adapters)

    hidden, sizes = torch.empty(0, OUTPUTS, device=DEVICE), GraphSizes(decode=(4,), mixed=())
    graphs = StepGraphs(
        layers, [hidden.new_empty(1)], hidden, Rotary(), kernels.new_recorder(), sizes, takes_adapters=True
    )
    adapters, exact_adapters = adapters_for(kernels)

    def replay(*names):
        spans = spans_of(*((name, 1) for name in names))
        found = graphs.replay(torch.zeros(len(names), device=DEVICE), BatchTables(spans), adapters)
        rows = Batch(spans, Rotary(), CPU, adapters=exact_adapters).adapters
        return found, EXACT.linear(spec)(x[: len(names)], None, rows)

    for names in (("several", "", "high rank"), ("", "several"), ("", "")):
        found, expected = replay(*names)
        assert_rows_close(found.cpu(), expected, torch.float32)
    assert DEVICE.type == "cuda" or seen == [True, True, False]
    assert replay("several", "high rank", "later site")[0] is None
    replay("several")
    dropped = weakref.ref(adapters.pop("several"))
    gc.collect()
    assert dropped() is None
