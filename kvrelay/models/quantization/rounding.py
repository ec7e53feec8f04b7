"""Quantizes a 16-bit weight for `--quantization`, with no calibration data.

Workers exchange KV cache if their fingerprints are equal, so every machine must get the same bits from a weight.
This code therefore runs on the CPU, uses only operations that IEEE 754 rounds exactly, and sums in a fixed order.
Each row is quantized alone, so a tensor-parallel rank may take its rows first. Changes need a new `RECIPE_VERSION`.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.quantized import VALUE_DTYPES, QuantizedWeight
from kvrelay.models.quantization.spec import Scheme

Floats = NDArray[np.float32]

SLAB_VALUES = 1 << 22
"""A weight is converted to float32 this many values at a time, which bounds the temporary memory."""
CHUNK_VALUES = 1 << 17
"""A thread quantizes this many values at a time in numpy. torch's threads would meet after each small operation."""
LARGEST_VALUES = {"int8": 127.0, "fp8": 448.0}
INT4_STEPS = (15, 16, 17)
"""The search divides a group's range into each of these numbers of steps. Over 15 steps, it clips the extremes."""
TINY = 2.0**-40
"""Divisors are at least this, so that a row or group of zeros stays zero."""


def quantize(weight: Tensor, scheme: Scheme, input_scales: Tensor | None = None) -> QuantizedWeight:
    """Quantize `weight` [outputs, inputs]. `input_scales` [inputs] estimates how large each input tends to be."""
    outputs, inputs = weight.shape
    group = scheme.group or inputs
    groups = -(-inputs // group)
    if scheme.kind == "int4":
        sizes = torch.ones(inputs) if input_scales is None else input_scales.to("cpu", torch.float32)
        quantize_chunk = partial(_by_group, importance=_grouped(np.square(sizes.numpy()[None]) + TINY, group))
        layouts = [(-(-inputs // 2), torch.uint8), (groups, torch.bfloat16), (groups, torch.int8)]
    else:
        quantize_chunk = partial(_by_row, scheme=scheme)
        layouts = [(inputs, VALUE_DTYPES[scheme.kind]), (1, torch.float32)]
    results = [torch.empty(outputs, columns, dtype=dtype) for columns, dtype in layouts]
    slab_rows, chunk_rows = (max(1, count // inputs) for count in (SLAB_VALUES, CHUNK_VALUES))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for start in range(0, outputs, slab_rows):
            slab = weight[start : start + slab_rows].to("cpu", torch.float32)
            chunks = threads.map(quantize_chunk, [chunk.numpy() for chunk in slab.split(chunk_rows)])
            for result, parts in zip(results, zip(*chunks, strict=True), strict=True):
                result[start : start + slab_rows] = torch.from_numpy(np.concatenate(parts))
    values, scales, *zeros = results
    return QuantizedWeight(scheme.kind, values, scales, zeros[0] if zeros else None, group, inputs)


def _by_row(rows: Floats, scheme: Scheme) -> tuple[NDArray[np.generic], ...]:
    """Return values and scales. FP8 values are rounded when torch stores them."""
    scales = np.abs(rows).max(1, keepdims=True, initial=TINY) / LARGEST_VALUES[scheme.kind]
    values = rows / scales
    return np.rint(values).astype(np.int8) if scheme.kind == "int8" else values, scales


def _by_group(rows: Floats, importance: Floats) -> tuple[NDArray[np.generic], ...]:
    """Return packed int4 values, scales and zeros. Each group takes the range with the least weighted squared error."""
    weights = _grouped(rows, len(importance))
    low, high = weights.min(0, initial=0), weights.max(0, initial=0)
    span, middle = np.maximum(high - low, TINY), (high + low) / 2
    best_gain, best_scales, best_zeros = np.full_like(span, -1), span, span
    for steps in INT4_STEPS:
        scales = span / steps
        zeros = np.rint(7.5 - middle / scales).clip(0, 15)
        levels = _levels(weights, scales, zeros)
        weighted = levels * importance
        # For these levels, least squares gives the best scale, and `gain` is the squared error that it removes.
        energy = _sum_halves(np.multiply(levels, weighted, out=levels))
        correlation = _sum_halves(np.multiply(weighted, weights, out=weighted))
        fitted = correlation / np.maximum(energy, TINY)
        gain = fitted * correlation
        worse = gain <= best_gain
        best_gain = np.where(worse, best_gain, gain)
        best_scales, best_zeros = np.where(worse, best_scales, fitted), np.where(worse, best_zeros, zeros)
    scales = torch.from_numpy(np.maximum(best_scales, TINY)).bfloat16().float().numpy()
    values = (_levels(weights, scales, best_zeros) + best_zeros).astype(np.uint8)
    packed = (values[0::2] | values[1::2] << 4).transpose(1, 2, 0).reshape(len(rows), -1)
    return packed[:, : -(-rows.shape[1] // 2)], scales, best_zeros


def _grouped(rows: Floats, group: int) -> Floats:
    """Return [group, rows, groups], padded with zeros, so that a sum over a group adds contiguous arrays."""
    if missing := -rows.shape[1] % group:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return np.ascontiguousarray(rows.reshape(len(rows), -1, group).transpose(2, 0, 1))


def _levels(weights: Floats, scales: Floats, zeros: Floats) -> Floats:
    """Return the nearest int4 values, less their zeros."""
    levels: Floats = weights / scales
    np.rint(levels, out=levels)
    np.maximum(levels, -zeros, out=levels)
    return np.minimum(levels, 15 - zeros, out=levels)


def _sum_halves(terms: Floats) -> Floats:
    """Sum over the first axis, a power of two, in place. The order of a library's own sum may vary."""
    while half := len(terms) // 2:
        terms = np.add(terms[:half], terms[half:], out=terms[:half])
    return terms.reshape(terms.shape[1:])
