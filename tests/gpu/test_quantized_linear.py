"""The quantized linear layer. In float32 it unpacks with bfloat16's bit patterns, so the interpreter tests those."""

from dataclasses import replace

import pytest
import torch

from kvrelay.bench.gpu.random_models import WeightFormat
from kvrelay.kernels.gpu import quantized_linear
from kvrelay.kernels.interface import LinearSpec
from kvrelay.kernels.quantized import QuantizedWeight
from tests.gpu.conftest import DEVICE, DTYPES, triton_kernels
from tests.support.kernels import CPU, EXACT, assert_close, moved, random_norm, widened


def layer_of(kernels, spec):
    weight = replace(spec.weight, **{name: moved(field, DEVICE) for name, field in vars(spec.weight).items()})
    return kernels.linear(replace(moved(spec, DEVICE), weight=weight))


@pytest.mark.parametrize(
    ("weight_format", "inputs", "options"),
    [
        (WeightFormat("int4", 32, has_zeros=True), 600, {"gated": True, "activation": "silu"}),
        (WeightFormat("int4", 96, is_reordered=True), 201, {"float_output": True}),
        (WeightFormat("int4", has_zeros=True), 40, {}),
        (WeightFormat("int8"), 150, {"activation": "gelu"}),
        (WeightFormat("int8", 256, has_zeros=True), 300, {}),
        (WeightFormat("fp8"), 128, {"gated": True, "activation": "relu"}),
        (WeightFormat("fp8", 64), 150, {}),
        (WeightFormat("mxfp4", 32), 160, {}),
        (WeightFormat("mxfp4", 32), 64, {"gated": True, "activation": "clamped_swiglu"}),
    ],
    ids=str,
)
def test_each_format_equals_its_dequantized_weight(kernels, weight_format, inputs, options):
    dtype, weight = kernels.dtype, weight_format.random(70, inputs, CPU)
    spec = LinearSpec(weight, torch.randn(70).to(dtype), random_norm(inputs, dtype, centered=False), **options)
    x, residual = torch.randn(3, inputs).to(dtype), torch.randn(3, 35 if spec.gated else 70).to(dtype)
    expected = EXACT.linear(widened(replace(spec, weight=weight.dequantized(torch.float32))))(x.float(), residual)
    layer = layer_of(kernels, spec)
    found = layer(x.to(DEVICE), residual.to(DEVICE))
    assert found.dtype == (torch.float32 if spec.float_output else dtype)
    assert_close(found / 4, expected / 4, dtype)
    if not spec.gated:
        rows = torch.tensor([69, 0, 9, 9], dtype=torch.int32)
        assert_close(layer.weight_rows(rows.to(DEVICE)) * 10, weight[rows].dequantized(torch.float32) * 10, dtype)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_every_value_is_unpacked_exactly_under_scales_beyond_float16(kernels, kind):
    values = torch.arange(256).byte().view(torch.int8 if kind == "int8" else torch.float8_e4m3fn)
    weight = QuantizedWeight(kind, values[:, None].repeat(1, 64), torch.full((256, 2), 2.0**-30), None, 32, 64)
    found = layer_of(kernels, LinearSpec(weight, float_output=True))(torch.eye(1, 64).to(DEVICE, kernels.dtype))
    torch.testing.assert_close(found[0].cpu(), values.float() * 2.0**-30, rtol=0, atol=0, equal_nan=True)


def test_the_last_outputs_have_the_bits_of_the_whole_layer(kernels):
    spec = LinearSpec(
        WeightFormat("int4", 64, has_zeros=True).random(150, 128, CPU), torch.randn(150).to(kernels.dtype)
    )
    layer, x = layer_of(kernels, spec), torch.randn(2, 128).to(DEVICE, kernels.dtype)
    last = layer.last_outputs(20)(x)
    assert 20 <= last.shape[1] < 150 and torch.equal(last[:, -20:], layer(x)[:, -20:])


def test_a_row_has_the_same_bits_in_every_tile_whether_or_not_its_columns_are_split(monkeypatch):
    """Each step's product is exact here, so this tests the order of the kernel's sums and not that of numpy's."""
    monkeypatch.setattr(quantized_linear, "MIN_PART_STEPS", 2)
    monkeypatch.setattr(quantized_linear, "ENOUGH_WARPS", 24)  # 257 rows are then too many to be split.
    kernels = triton_kernels(DTYPES[-1])
    weight = replace(WeightFormat("int8").random(64, 768, CPU), scales=torch.ones(64, 1))
    sizes = 2.0 ** torch.randint(-12, 6, (257, 6)).repeat_interleave(128, dim=1)
    x = (torch.randint(-127, 128, (257, 768)) * sizes).to(kernels.dtype)
    steps = torch.einsum("rsc,osc->sro", x.float().view(257, 6, 128), weight.values.float().view(64, 6, 128))
    in_parts = (steps[0] + steps[1]) + (steps[2] + steps[3]) + (steps[4] + steps[5])
    assert not torch.equal(in_parts[0], sum(steps)[0])

    layer = layer_of(kernels, LinearSpec(weight, float_output=True))
    whole = layer(x.to(DEVICE))
    assert DEVICE.type == "cuda" or torch.equal(whole, in_parts)  # Tensor cores round their sums in their own way.
    for rows in (slice(0, 1), slice(5, 22), slice(0, 33), slice(100, 229)):
        assert torch.equal(layer(x[rows].to(DEVICE)), whole[rows])
    assert not layer.arrivals.any()
