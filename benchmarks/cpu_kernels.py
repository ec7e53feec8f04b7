"""`python -m benchmarks.cpu_kernels`: times one core's linear layers on every kernel set that the processor has.

The `reference` rows are torch's own products, which use oneDNN or MKL. The layers are the MLPs of SmolLM2-1.7B.
Quantized rows use the recipes of `--quantization`. AWQ and GPTQ checkpoints run as int4 in float32.
"""

import os
from functools import cache, partial
from statistics import median
from timeit import timeit
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from benchmarks.machine_limits import on_cores
from kvrelay.kernels.interface import Linear, LinearSpec
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.select import DTYPES, select_kernels, vector_sets
from kvrelay.models.quantization.rounding import quantize
from kvrelay.models.quantization.spec import on_load
from kvrelay.results import Quantization

HIDDEN, INNER = 2048, 8192
MLP_WEIGHTS = 3 * HIDDEN * INNER
MLPS = 4  # Together they are too large for a processor's caches.
ROWS = (1, 4, 16, 512)
ROUNDS = 9

Mlp = tuple[Linear, Linear]


class Case(NamedTuple):
    kernels: str
    dtype: str
    quantization: Quantization | None = None


@cache
def random_weight(outputs: int, inputs: int, quantization: Quantization | None) -> Tensor | QuantizedWeight:
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return weight if quantization is None else quantize(weight, on_load(quantization).schemes[0])


def mlps_of(case: Case) -> list[Mlp]:
    kernels = select_kernels("cpu", case.dtype, case.kernels)

    def own_weight(outputs: int, inputs: int) -> Tensor | QuantizedWeight:
        """The reference keeps the tensor that it is given, so each layer needs a copy."""
        weight = random_weight(outputs, inputs, case.quantization)
        return weight.to(kernels.dtype, copy=True) if isinstance(weight, Tensor) else weight

    return [
        (
            kernels.linear(LinearSpec(own_weight(2 * INNER, HIDDEN), activation="silu", gated=True)),
            kernels.linear(LinearSpec(own_weight(HIDDEN, INNER))),
        )
        for _ in range(MLPS)
    ]


def apply(mlps: list[Mlp], x: Tensor) -> None:
    for up, down in mlps:
        down(up(x))


def mlp_s(mlps: list[Mlp], rows: int, dtype: str) -> float:
    """Return the time of one MLP. A prefill is compute-bound, so it needs only one."""
    used = mlps[:1] if rows == ROWS[-1] else mlps
    work = partial(apply, used, torch.randn(rows, HIDDEN).to(DTYPES[dtype]))
    return timeit(work, number=1) / len(used)


def main() -> None:
    cases = [Case(name, "bfloat16") for name in vector_sets()]
    for best in vector_sets()[:1]:
        cases += [Case(best, "bfloat16", kind) for kind in get_args(Quantization)] + [Case(best, "float32", "int4")]
    cases += [Case("reference", "bfloat16"), Case("reference", "float32")]
    models = {case: mlps_of(case) for case in cases}
    runs = [(case, rows) for case in cases for rows in ROWS]
    with on_cores([min(os.sched_getaffinity(0))]):
        # The cases take turns, so that a noisy host slows them alike.
        rounds = [[mlp_s(models[case], rows, case.dtype) for case, rows in runs] for _ in range(ROUNDS)]
    times = dict(zip(runs, map(median, zip(*rounds, strict=True)), strict=True))
    print("| Kernels |", " | ".join(f"Batch of {rows}, ms" for rows in ROWS), f"| GFLOP/s at {ROWS[-1]} |")
    print("|---" * (len(ROWS) + 2) + "|")
    for case in cases:
        cells = " | ".join(f"{times[case, rows] * 1e3:,.1f}" for rows in ROWS)
        flops_per_s = 2 * MLP_WEIGHTS * ROWS[-1] / times[case, ROWS[-1]]
        weights = f"{case.quantization} weights in {case.dtype}" if case.quantization else case.dtype
        print(f"| `{case.kernels}`, {weights} | {cells} | {flops_per_s / 1e9:.0f} |")


if __name__ == "__main__":
    main()
