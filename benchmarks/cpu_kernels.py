"""`python -m benchmarks.cpu_kernels`: times one core's linear layers on every kernel set that the processor has.

The `reference` rows are torch's own products, which use oneDNN or MKL. The layers are the MLPs of SmolLM2-1.7B.
"""

import os
from functools import partial
from statistics import median
from timeit import timeit

import torch
from torch import Tensor

from benchmarks.machine_limits import on_cores
from kvrelay.kernels.interface import Linear, LinearSpec
from kvrelay.kernels.select import DTYPES, select_kernels, vector_sets

HIDDEN, INNER = 2048, 8192
MLP_WEIGHTS = 3 * HIDDEN * INNER
MLPS = 4  # Together they are too large for a processor's caches.
ROWS = (1, 4, 16, 512)
ROUNDS = 9

Mlp = tuple[Linear, Linear]


def mlps_of(name: str, dtype: str) -> list[Mlp]:
    kernels = select_kernels("cpu", dtype, name)
    up = (torch.randn(2 * INNER, HIDDEN) / HIDDEN**0.5).to(kernels.dtype)
    down = (torch.randn(HIDDEN, INNER) / INNER**0.5).to(kernels.dtype)
    return [
        (
            kernels.linear(LinearSpec(up.clone(), activation="silu", gated=True)),
            kernels.linear(LinearSpec(down.clone())),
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
    cases = [(name, "bfloat16") for name in (*vector_sets(), "reference")] + [("reference", "float32")]
    models = {case: mlps_of(*case) for case in cases}
    runs = [(case, rows) for case in cases for rows in ROWS]
    with on_cores([min(os.sched_getaffinity(0))]):
        # The cases take turns, so that a noisy host slows them alike.
        rounds = [[mlp_s(models[case], rows, case[1]) for case, rows in runs] for _ in range(ROUNDS)]
    times = dict(zip(runs, map(median, zip(*rounds, strict=True)), strict=True))
    print("| Kernels |", " | ".join(f"Batch of {rows}, ms" for rows in ROWS), f"| GFLOP/s at {ROWS[-1]} |")
    print("|---" * (len(ROWS) + 2) + "|")
    for case in cases:
        cells = " | ".join(f"{times[case, rows] * 1e3:,.1f}" for rows in ROWS)
        flops_per_s = 2 * MLP_WEIGHTS * ROWS[-1] / times[case, ROWS[-1]]
        print(f"| `{case[0]}`, {case[1]} | {cells} | {flops_per_s / 1e9:.0f} |")


if __name__ == "__main__":
    main()
