"""`kvrelay bench restore`: times each method of restoring a prompt's KV cache, at several link rates."""

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from kvrelay.bench.pair import TimedRequest, WorkerPair
from kvrelay.bench.plot import draw_restore_methods
from kvrelay.results import Codec, RestoreMethod, TokenSources

METHODS: tuple[RestoreMethod, ...] = ("kv", "hidden", "recompute", "auto")
# At each rate, a method is repeated until it has reached either of these limits.
MAX_RUNS = 7
MAX_METHOD_S = 4.0
# The tie's rate is adjusted while the times of `kv` and `recompute` differ by more than this fraction.
TIE_TOLERANCE = 0.1
TIE_RETRIES = 3


@dataclass(frozen=True)
class RateResult:
    bytes_per_s: float
    """This is the link's limit, or on an unlimited link the rate that the KV cache reached."""
    limited: bool
    tie: bool
    """This is true if the rate was chosen so that sending the KV cache takes as long as recomputing it."""
    seconds: dict[RestoreMethod, float]
    """Each method's time is the median of its runs."""
    bound_s: float
    auto_tokens: TokenSources
    auto_predicted_s: float


async def sweep(
    pair: WorkerPair,
    rates: Sequence[float | None],
    codec: Codec,
    on_result: Callable[[RateResult], None],
    limit_link: Callable[[float | None], Awaitable[None]] | None = None,
) -> list[RateResult]:
    """Measure the given rates from the fastest down, and then the rate at which `kv` ties with `recompute`."""
    results: list[RateResult] = []
    shuffler = random.Random(0)

    async def measure(rate: float | None, tie: bool = False) -> int:
        """Add the result at this rate, and return the KV cache's size on the wire."""
        await (limit_link or pair.limit_link)(rate)
        runs: dict[RestoreMethod, list[TimedRequest]] = {method: [] for method in METHODS}
        while due := [method for method in METHODS if _needs_another_run(runs[method])]:
            # The order is shuffled, so that no method always follows the one that flushes the CPU's caches.
            for method in shuffler.sample(due, len(due)):
                runs[method].append(await pair.restore(method, codec))
        results.append(_summarise(pair, rate, tie, runs))
        on_result(results[-1])
        return runs["kv"][-1].report.wire_bytes

    wire_bytes = [await measure(rate) for rate in sorted(rates, key=lambda rate: rate or np.inf, reverse=True)]
    await measure(wire_bytes[-1] / median(result.seconds["recompute"] for result in results), tie=True)
    # The first guess can miss, because a slow link turns compression on and the CPU's speed drifts.
    for _ in range(TIE_RETRIES):
        ratio = results[-1].seconds["kv"] / results[-1].seconds["recompute"]
        if abs(ratio - 1) <= TIE_TOLERANCE:
            break
        await measure(results.pop().bytes_per_s * ratio, tie=True)
    return sorted(results, key=lambda result: result.bytes_per_s)


def _needs_another_run(runs: Sequence[TimedRequest]) -> bool:
    return len(runs) < MAX_RUNS and sum(run.seconds for run in runs) < MAX_METHOD_S


def _summarise(
    pair: WorkerPair, rate: float | None, tie: bool, runs: dict[RestoreMethod, list[TimedRequest]]
) -> RateResult:
    seconds = {method: median(run.seconds for run in timed) for method, timed in runs.items()}
    kv_bytes = min(run.report.wire_bytes for run in runs["kv"])
    hidden_bytes = min(run.report.wire_bytes for run in runs["hidden"])
    bytes_per_s = rate or kv_bytes / min(run.seconds for run in runs["kv"])
    source_ttft_s = median(run.report.ms.prefill for run in runs["recompute"]) / 1000
    bound_s = _two_resource_bound(pair, kv_bytes / bytes_per_s, hidden_bytes / bytes_per_s, seconds["recompute"])
    bound_s = max(bound_s, source_ttft_s)
    auto = sorted(runs["auto"], key=lambda run: run.seconds)[len(runs["auto"]) // 2].report
    predicted_s = (auto.predicted_ms.queue + auto.predicted_ms.prefill + auto.predicted_ms.restore) / 1000
    return RateResult(bytes_per_s, rate is not None, tie, seconds, bound_s, auto.tokens, predicted_s)


def _two_resource_bound(pair: WorkerPair, kv_s: float, hidden_s: float, recompute_s: float) -> float:
    """Return the time of the best division of the prompt, if link and CPU worked in parallel with no overhead.

    Each time is one method's for the whole prompt. A grid search keeps the bound independent of the restore planner.
    """
    costs = pair.receiver.costs
    tokens = len(pair.prompt)
    attention = costs.pair_s * tokens**2 / 2 / costs.prefill_s(0, tokens)
    recomputed, hidden_of_rest = np.meshgrid(np.linspace(0, 1, 1001), np.linspace(0, 1, 201))
    hidden = (1 - recomputed) * hidden_of_rest
    compute_s = recompute_s * ((1 - attention) * recomputed + attention * recomputed**2)
    link_s = (1 - recomputed - hidden) * kv_s + hidden * hidden_s
    return float(np.maximum(compute_s + hidden * tokens * costs.project_s, link_s).min())


def plot_restores(results: Sequence[RateResult], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    megabits = [result.bytes_per_s * 8 / 1e6 for result in results]
    draw_restore_methods(axes, megabits, [result.seconds for result in results], marker="o")
    axes.plot(megabits, [result.bound_s for result in results], "--", lw=1.2, c="#d55e00", label="two-resource bound")
    axes.set(title=title, xlabel="link, Mbit/s", ylabel="seconds until the decode worker has the KV cache")
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)
