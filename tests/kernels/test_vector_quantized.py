"""The compiled kernels on quantized weights, against the torch reference on the same weights dequantized."""

from dataclasses import replace

import pytest
import torch

from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec, LayerParts, LinearSpec
from kvrelay.kernels.select import select_kernels, vector_sets
from tests.support.kernels import CPU, EXACT, assert_rows_close, random_norm, random_weight, widened

KINDS = ["int8", "int4", "fp8", "mxfp4"]


def cases():
    for name in vector_sets():
        if name not in ("avx2", "avx512"):  # The other sets differ from avx512 only in bfloat16.
            yield name, "bfloat16", select_kernels("cpu", "bfloat16", name).vnni
            continue
        for vnni in {False, select_kernels("cpu", "float32", name).vnni}:
            yield from [(name, "bfloat16", vnni), (name, "float32", vnni)]
        yield name, "float16", False


@pytest.fixture(params=list(cases()), ids=str)
def kernels(request, use_threads):
    torch.manual_seed(0)
    use_threads(1)
    name, dtype, vnni = request.param
    kernels = select_kernels("cpu", dtype, name)
    kernels.vnni = vnni
    return kernels


def assert_matches_dequantized(kernels, spec, x, residual=None):
    expected = EXACT.linear(widened(spec))(x.float(), widened(residual))
    assert_rows_close(kernels.linear(spec)(x, residual), expected, kernels.dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "layout"),
    [
        (1, 40, {}),
        (7, 33, {"zeros": False, "group": 128}),
        (64, 32, {"group": 32, "scale_dtype": torch.bfloat16}),
        (577, 100, {"zeros": False, "scale_dtype": torch.float32}),
        (576, 50, {"group": 128}),
        (300, 40, {"group": 96, "ordered": True}),
        (1100, 47, {"group": 512, "scale_dtype": torch.float32}),
    ],
    ids=str,
)
def test_products_of_any_layout(kernels, kind, inputs, outputs, layout):
    spec = LinearSpec(random_weight(kind, inputs, outputs, **layout))
    for rows in (1, 5, 35):
        assert_matches_dequantized(kernels, spec, torch.randn(rows, inputs).to(kernels.dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(kernels, kind, use_threads):
    weight, norm = random_weight(kind, 600, 170, group=128), random_norm(600, kernels.dtype, centered=False)
    layer, x = kernels.linear(LinearSpec(weight, norm=norm, float_output=True)), torch.randn(200, 600).to(kernels.dtype)
    together = layer(x)
    for rows in (*range(14), 33):
        use_threads(1 + rows % 3)
        assert torch.equal(layer(x[rows : 2 * rows]), together[rows : 2 * rows])
    use_threads(3)
    assert torch.equal(layer(x), together)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("gated", "centered"), [(False, True), (True, False)])
def test_fused_norm_bias_activation_gate_and_residual(kernels, kind, gated, centered):
    dtype, weight = kernels.dtype, random_weight(kind, 70, 90, group=32, ordered=True)
    spec = LinearSpec(weight, torch.randn(90).to(dtype), random_norm(70, dtype, centered), "silu", gated)
    x, residual = (torch.randn(15, 70) + 3).to(dtype), torch.randn(15, 45 if gated else 90).to(dtype)
    assert_matches_dequantized(kernels, spec, x, residual)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [{"zeros": False, "scale_dtype": torch.float32}, {"group": 64, "ordered": True}])
def test_a_layer_returns_its_exact_weight_rows_and_its_last_outputs(kernels, kind, layout):
    weight = random_weight(kind, 133, 100, **layout)
    layer, x = kernels.linear(LinearSpec(weight, torch.randn(100))), torch.randn(3, 133).to(kernels.dtype)
    rows = torch.randperm(100)
    assert torch.equal(layer.weight_rows(rows), weight.dequantized(kernels.dtype)[rows])
    assert torch.equal(layer.last_outputs(30)(x)[:, -30:], layer(x)[:, -30:])


@pytest.mark.parametrize("rows", [1, 9, 40])
def test_a_stack_of_mixed_kinds_gives_the_bits_of_separate_calls(kernels, rows, use_threads):
    use_threads(3)
    shapes = [("int4", 64, 192), ("fp8", 64, 64), ("int8", 64, 700), ("int4", 700, 64)]
    qkv, out, up, down = (kernels.linear(LinearSpec(random_weight(*shape, group=64))) for shape in shapes)
    attention, batch = kernels.attention(AttentionSpec(1, 1, 64, 0.1)), Batch([Span(range(3), 0, rows)], Rotary(), CPU)
    x, pages = torch.randn(rows, 64).to(kernels.dtype), torch.zeros(3, 1, 2, 16, 64, dtype=kernels.dtype)
    stacked = kernels.stack([LayerParts(attention, qkv, out, (up, down))], False)(x, batch, [pages], range(1))
    attended = out(attention.attend(qkv(x), batch, pages), x)
    assert torch.equal(stacked, down(up(attended), attended))


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_reads_the_copy_of_its_weights_that_workers_share(kernels, kind):
    def move(weights):
        shared = weights.clone()
        weights.zero_()
        return shared

    kernels.keep = move
    spec = LinearSpec(random_weight(kind, 100, 50, group=32))
    assert_matches_dequantized(kernels, spec, torch.randn(2, 100).to(kernels.dtype))


@pytest.mark.parametrize(
    ("kind", "byte", "zero"), [("int8", -128, 127), ("int8", 127, -128), ("int4", 255, -128), ("int4", 0, 127)]
)
def test_the_largest_integer_sums_do_not_overflow(kernels, kind, byte, zero):
    weight = random_weight(kind, 1024, 3)
    weight.values.fill_(byte)
    weight.zeros.fill_(zero)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 1024).to(kernels.dtype)
    assert_matches_dequantized(kernels, LinearSpec(weight, float_output=True), x)


@pytest.mark.parametrize("byte", [0x77, 0xFF])
def test_the_largest_mxfp4_sums_do_not_overflow(kernels, byte):
    weight = random_weight("mxfp4", 1024, 3)
    weight.values.fill_(byte)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 1024).to(kernels.dtype)
    assert_matches_dequantized(kernels, LinearSpec(weight, float_output=True), x)


def test_mxfp4_keeps_every_exponent_of_a_scale_in_a_byte(kernels):
    scales = (2.0 ** torch.arange(-127, 128, dtype=torch.float64)).float()[:, None]
    weight = replace(random_weight("mxfp4", 32, 255), scales=scales)
    layer = kernels.linear(LinearSpec(weight))
    assert layer.weights.nbytes == 256 * 17
    assert torch.equal(layer.weight_rows(torch.arange(255)), weight.dequantized(kernels.dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_of_zero_give_zero_and_inputs_that_are_not_finite_spoil_only_their_row(kernels, kind):
    x = torch.zeros(4, 100, dtype=kernels.dtype)
    x[1, 3], x[2, 99] = torch.nan, torch.inf
    y = kernels.linear(LinearSpec(random_weight(kind, 100, 20, group=32)))(x)
    assert not y[[0, 3]].any()
    assert not y[1:3].isfinite().any()


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_an_fp8_weight_that_is_nan_spoils_its_output(kernels, nan):
    weight = random_weight("fp8", 100, 20)
    weight.values.view(torch.uint8)[7, 50] = nan
    y = kernels.linear(LinearSpec(weight))(torch.ones(1, 100, dtype=kernels.dtype))
    assert y[0].isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_scale_that_is_the_nan_of_cuda_spoils_its_output(kernels, kind):
    weight = random_weight(kind, 100, 20, group=32, scale_dtype=torch.float32)
    weight.scales.view(torch.int32)[7, 1] = 0x7FFFFFFF
    y = kernels.linear(LinearSpec(weight))(torch.ones(1, 100, dtype=kernels.dtype))
    assert y[0].isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("name", vector_sets())
@pytest.mark.parametrize(("kind", "bits"), [("int8", 8 + 24 / 128), ("int4", 4 + 24 / 128), ("fp8", 8 + 16 / 128)])
def test_weights_stay_packed_and_scales_take_16_bits_where_that_is_exact(name, kind, bits):
    weight = random_weight(kind, 256, 64, group=128)
    layer = select_kernels("cpu", "float32", name).linear(LinearSpec(replace(weight, scales=weight.scales.float())))
    assert layer.weights.nbytes * 8 == 256 * 64 * bits


@pytest.mark.skipif(not vector_sets(), reason="needs the compiled kernels")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": 48}, "multiple of 32 columns, not 48"),
        ({"group": 32}, r"expected scales of torch.float16 \(4, 3\)"),
        ({"inputs": 128}, r"expected values of torch.int8 \(4, 128\)"),
        ({"zeros": torch.zeros(4, 2)}, "expected zeros of torch.int8"),
        ({"kind": "fp8"}, "cannot have zeros"),
        ({"kind": "mxfp4"}, "cannot have zeros"),
        ({"kind": "mxfp4", "zeros": None}, "groups of 32 columns, not 64"),
        ({"input_order": torch.arange(1, 97).int()}, "1 to 96 is not within 96 inputs"),
    ],
)
def test_a_weight_whose_parts_do_not_fit_never_reaches_the_compiled_code(change, message):
    with pytest.raises(ValueError, match=message):
        select_kernels("cpu", "float32").linear(LinearSpec(replace(random_weight("int8", 96, 4, group=64), **change)))
