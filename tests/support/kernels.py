"""Random layers, and the float32 reference that each set of kernels is held against."""

import torch

from kvrelay.bench.gpu.random_layers import moved, random_norm  # noqa: F401 - Tests take both from here.
from kvrelay.bench.gpu.random_prefix import random_prefix
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import LinearSpec
from kvrelay.kernels.quantized import QuantizedWeight, pack_nibbles
from kvrelay.kernels.select import select_kernels, vector_sets

CPU = torch.device("cpu")
EXACT = select_kernels("cpu", "float32", "reference")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
ROW_ERROR = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 2e-2}
"""With quantized weights, this is the largest norm of a row's error, as a share of the row's norm."""
DTYPES = ("bfloat16", "float16", "float32")
COMPILED = [
    (name, dtype)
    for name in vector_sets()
    for dtype in DTYPES
    if dtype == "bfloat16" or name in ("avx2", "avx512")  # The other sets use avx512's code for the other dtypes.
]


def widened(value):
    return moved(value, torch.float32)


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.float().cpu(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def assert_rows_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) <= ROW_ERROR[dtype] * expected.norm(dim=1)).all()


def random_linear(inputs, outputs, dtype, **fields):
    return LinearSpec((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), **fields)


def random_weight(kind, inputs, outputs, group=None, scale_dtype=torch.float16, zeros=True, ordered=False):
    """MXFP4 has only one layout, so it ignores `group`, `zeros` and `ordered`."""
    if kind == "mxfp4":
        exponents = torch.randint(-3, 0, (outputs, -(-inputs // 32))) - inputs.bit_length() // 2
        values = pack_nibbles(torch.randint(16, (outputs, inputs)))
        return QuantizedWeight(kind, values, (2.0**exponents).to(scale_dtype), None, 32, inputs)
    order = torch.cat([torch.randperm(inputs), torch.zeros(5)]).int() if ordered else None
    columns = inputs if order is None else len(order)
    by_group = (outputs, -(-columns // (group or columns)))
    if kind == "fp8":
        values = (torch.randn(outputs, columns) * 2.0 ** torch.randint(-9, 7, (outputs, columns))).clamp(-448, 448)
        values, zero_points = values.to(torch.float8_e4m3fn), None
    else:
        low, high = (0, 16) if kind == "int4" else (-128, 128)
        values = torch.randint(low, high, (outputs, columns)).to(torch.int8)
        values = pack_nibbles(values) if kind == "int4" else values
        zero_points = torch.randint(low, high, by_group).to(torch.int8) if zeros else None
    scales = torch.randn(by_group) / {"int8": 100, "int4": 6, "fp8": 20}[kind] / inputs**0.5
    return QuantizedWeight(kind, values, scales.to(scale_dtype), zero_points, group or columns, inputs, order)


def random_any_weight(kind, inputs, outputs, dtype):
    """Return an unquantized weight if `kind` is None, and otherwise one with groups and an input order."""
    if kind is None:
        return random_linear(inputs, outputs, dtype).weight
    return random_weight(kind, inputs, outputs, group=32, ordered=True)


def mixed_step(spec, dtype, device=CPU, chunk_tokens=135):
    """Return the spans, QKV and pages of a step with several compacted prefixes, for layer 1 and three KV heads."""
    pool = torch.randn(200, 2, 16, spec.head_dim).to(device, spec.cache_dtype(dtype))
    uneven = random_prefix(3000, [5, 0, 20, 1100, 0, 3], pool)
    other = random_prefix(70, [0, 0, 9, 16, 513, 130], pool.clone())
    other.biases[other.first_entries[3] : other.first_entries[4] + 32] = -torch.inf  # A head, and a range of the next.
    empty = random_prefix(9, [7, 7, 7, 0, 0, 0], pool)
    cuts = [
        (0, 1, uneven),
        (5, 5 + chunk_tokens, uneven),
        (3, 9, None),
        (130, 131, other),
        (17, 18, None),
        (0, 3, empty),
    ]
    spans = [Span(torch.randperm(12).tolist(), start, end, prefix=prefix) for start, end, prefix in cuts]
    spans += [Span(range(12), at, at + 1, prefix=uneven) for at in range(127, 130)]
    spans.append(Span(range(12), 20, 21))
    qkv = torch.randn(sum(span.end - span.start for span in spans), (spec.heads + 6) * spec.head_dim).to(dtype)
    return spans, qkv.to(device), torch.randn(12, 3, *pool.shape[1:]).to(pool)
