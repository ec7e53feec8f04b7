"""`kvrelay bench restore`: each way of restoring a prompt, at each of several link rates."""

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

WAYS: tuple[RestoreMethod, ...] = ("kv", "hidden", "recompute", "auto")
PATIENCE_S, MOST_TRIES = 4.0, 7
"""A way is repeated until it has taken this long, in turn with the others."""
TIE_TOLERANCE, TIE_RETRIES = 0.1, 3
"""The tie is sought again while its two fixed ways are further apart than this. `auto`'s time has no say."""


@dataclass(frozen=True)
class RateResult:
    bytes_per_s: float
    """The limit; or without one, the rate that keys and values reached."""
    limited: bool
    tie: bool
    """Whether the rate was chosen for keys and values to take as long as recomputing."""
    seconds: dict[RestoreMethod, float]
    """Medians, by way."""
    bound_s: float
    auto_tokens: TokenSources
    auto_predicted_s: float


async def sweep(
    pair: WorkerPair,
    rates: Sequence[float | None],
    codec: Codec,
    on_point: Callable[[RateResult], None],
    limit: Callable[[float | None], Awaitable[None]] | None = None,
) -> list[RateResult]:
    """The given rates from the fastest down, and then the one where keys and values tie with recomputing."""
    points: list[RateResult] = []
    recompute_s: list[float] = []
    order = random.Random(0)

    async def measure(rate: float | None, tie: bool = False) -> int:
        await (limit or pair.limit)(rate)
        runs: dict[RestoreMethod, list[TimedRequest]] = {way: [] for way in WAYS}
        while due := [w for w in WAYS if len(runs[w]) < MOST_TRIES and sum(r.seconds for r in runs[w]) < PATIENCE_S]:
            # In a new order each time, so that no way always follows the one that empties the processor's caches.
            for way in order.sample(due, len(due)):
                runs[way].append(await pair.restore(way, codec))
        points.append(_point(pair, rate, tie, runs))
        recompute_s.append(points[-1].seconds["recompute"])
        on_point(points[-1])
        return runs["kv"][-1].report.wire_bytes

    wire_bytes = [await measure(rate) for rate in sorted(rates, key=lambda rate: -(rate or np.inf))]
    await measure(wire_bytes[-1] / median(recompute_s), tie=True)
    # A rate that slow may turn compression on, or the processor's speed may have drifted.
    for _ in range(TIE_RETRIES):
        if abs((ratio := points[-1].seconds["kv"] / recompute_s[-1]) - 1) <= TIE_TOLERANCE:
            break
        await measure(points.pop().bytes_per_s * ratio, tie=True)
    return sorted(points, key=lambda point: point.bytes_per_s)


def _point(
    pair: WorkerPair, rate: float | None, tie: bool, runs: dict[RestoreMethod, list[TimedRequest]]
) -> RateResult:
    seconds = {way: median(run.seconds for run in timed) for way, timed in runs.items()}
    kv_bytes, hidden_bytes = (min(run.report.wire_bytes for run in runs[way]) for way in WAYS[:2])
    bytes_per_s = rate or kv_bytes / min(run.seconds for run in runs["kv"])
    first_token_s = median(run.report.ms.prefill for run in runs["recompute"]) / 1000
    bound_s = _two_resource_bound(pair, kv_bytes / bytes_per_s, hidden_bytes / bytes_per_s, seconds["recompute"])
    auto = sorted(runs["auto"], key=lambda run: run.seconds)[len(runs["auto"]) // 2].report
    predicted_s = (auto.predicted_ms.queue + auto.predicted_ms.prefill + auto.predicted_ms.restore) / 1000
    return RateResult(
        bytes_per_s, rate is not None, tie, seconds, max(bound_s, first_token_s), auto.tokens, predicted_s
    )


def _two_resource_bound(pair: WorkerPair, kv_s: float, hidden_s: float, recompute_s: float) -> float:
    """The best of all divisions of the prompt, if link and processor ran side by side with no overhead.

    Each argument is that way's time for the whole prompt. It searches a grid, and so owes nothing to the planner.
    """
    costs, tokens = pair.receiver.costs, len(pair.prompt)
    attention_share = costs.pair_s * tokens**2 / 2 / costs.prefill_s(0, tokens)
    recomputed, of_the_rest = np.meshgrid(np.linspace(0, 1, 1001), np.linspace(0, 1, 201))
    hidden = (1 - recomputed) * of_the_rest
    processor_s = recompute_s * ((1 - attention_share) * recomputed + attention_share * recomputed**2)
    link_s = (1 - recomputed - hidden) * kv_s + hidden * hidden_s
    return float(np.maximum(processor_s + hidden * tokens * costs.project_s, link_s).min())


def plot_restores(points: Sequence[RateResult], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    megabits = [point.bytes_per_s * 8 / 1e6 for point in points]
    draw_restore_methods(axes, megabits, [point.seconds for point in points], marker="o")
    axes.plot(megabits, [point.bound_s for point in points], "--", lw=1.2, c="#d55e00", label="two-resource bound")
    axes.set(title=title, xlabel="link, Mbit/s", ylabel="seconds until the decode worker has the state")
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)
