"""The simulator's predictions against a real cluster, on scaled traces: `python -m benchmarks.simulator_accuracy`."""

import argparse
import asyncio
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from kvrelay.bench.load.driver import Driver
from kvrelay.bench.load.latency import Slo
from kvrelay.bench.load.metrics import ScenarioMetrics, summarise
from kvrelay.bench.load.targets import GrpcTarget
from kvrelay.bench.load.traces import parse_trace
from kvrelay.bench.load.workload import Request, scaled
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.cli.reading import read_text
from kvrelay.client import AsyncClient
from kvrelay.errors import KvrelayError
from kvrelay.models.shape import find_shape
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.replay import Outcome, replay
from kvrelay.planner.simulator.search import full_rate
from kvrelay.planner.simulator.traffic import Traffic, paged
from kvrelay.planner.worker_profile import HardwareOptions, from_cluster
from kvrelay.routing.views import SLOs
from kvrelay.tables import print_table

LOADS = (0.3, 0.6)
"""Shares of the rate at which the workers would never rest."""
REQUESTS, CALIBRATING_REQUESTS = 200, 100
ORDERS = 9
"""Requests that are due at once reach the scheduler in any order, so a prediction is the median over this many."""
MEAN_TOKENS = 300
"""Lengths are divided by a power of two, until a prompt and its answer have about this many."""


async def predicted_and_measured(
    client: AsyncClient, requests: Sequence[Request], load: float
) -> tuple[list[Outcome], ScenarioMetrics]:
    """The prediction is made first, from the calibration that earlier requests left."""
    prices = from_cluster(find_shape(SMALL_MODEL), await client.status(), HardwareOptions()).prices
    cluster = Cluster(worker=prices, workers=2, prefill=1, slos=SLOs(), knows_lengths=True)
    traffic = paged(requests)
    time_scale = traffic.per_s / (load * full_rate(traffic, cluster))
    outcomes = [replay(_in_any_order(traffic, seed), cluster, time_scale) for seed in range(ORDERS)]
    run = await Driver(GrpcTarget(client, None)).replay(scaled(requests, 1, time_scale))
    if run.errors:
        raise KvrelayError(run.errors[0])
    return outcomes, summarise("trace", "", [run], Slo(0, 0, 0), 0)


def _in_any_order(traffic: Traffic, seed: int) -> Traffic:
    shuffled = random.Random(seed).sample(traffic.arrivals, len(traffic.arrivals))
    return replace(traffic, arrivals=sorted(shuffled, key=lambda arrival: arrival.at_s))


def _cells(predicted: list[Outcome], measured: ScenarioMetrics) -> Iterator[str]:
    for figure in ("first_token_ms", "gap_ms"):
        for percentile in ("p50", "p90"):
            truth, *guesses = (getattr(getattr(each, figure), percentile) for each in (measured, *predicted))
            guess = median(guesses)
            yield f"{guess:,.{int(guess < 100)}f} / {truth:,.{int(truth < 100)}f} ({guess / truth - 1:+.0%})"
    yield f"{median(each.routes.get('remote', 0) for each in predicted)} / {measured.routes.get('remote', 0)}"


async def compare(address: str, traces: Sequence[Path]) -> None:
    rows = []
    async with AsyncClient(address) as client:
        for trace in traces:
            whole, divisor = parse_trace(read_text(trace), str(trace), REQUESTS + CALIBRATING_REQUESTS), 1
            while fmean(r.prompt_tokens + r.output_tokens for r in whole) / divisor > 1.4 * MEAN_TOKENS:
                divisor *= 2
            requests = scaled(whole, 1 / divisor, 1)
            later = [replace(r, at_s=r.at_s - requests[REQUESTS].at_s) for r in requests[REQUESTS:]]
            print(f"{trace.name}: calibrating on requests that are not measured", file=sys.stderr)
            await predicted_and_measured(client, later, max(LOADS))
            for load in LOADS:
                predicted, measured = await predicted_and_measured(client, requests[:REQUESTS], load)
                rate = f"{load:.0%}, {measured.requests_per_s:.2f}/s"
                rows.append((f"{trace.name} / {divisor}", rate, *_cells(predicted, measured)))
                print(*rows[-1], sep=" | ", file=sys.stderr)
    heading = ("simulated / measured", "load", "TTFT p50, ms", "p90", "ITL p50, ms", "p90", "remote")
    print_table(heading, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    traces = parser.parse_args().traces
    with running_server(SMALL_MODEL, ["--prefill=1", ONE_TOKEN_A_STEP]) as server:
        asyncio.run(compare(server.address, traces))


if __name__ == "__main__":
    main()
