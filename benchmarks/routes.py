"""Compares `route=auto` with each forced route, through the whole stack, on a fast link and a slow one."""

import asyncio
import random
import sys
from statistics import mean, median

import numpy as np

from kvrelay.bench.load.driver import Driver, Run
from kvrelay.bench.load.scenarios import FIXED_SCENARIOS, LoadOptions, Scenario
from kvrelay.bench.load.targets import GrpcTarget
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import AsyncClient
from kvrelay.errors import KvrelayError
from kvrelay.results import Report, RouteOption
from kvrelay.tables import print_table

LINKS = {"unlimited": [], "50 Mbit/s": ["--link-limit=50Mbit"]}
ROUTES: tuple[RouteOption, ...] = ("auto", "remote", "local", "stay")
ROUNDS = {"single": 7, "burst": 3, "interference": 3}
"""In `single` the routes differ by less than a shared machine's noise, so it gets more rounds."""


async def compare(link: str, address: str) -> None:
    figures: dict[str, dict[str, list[float]]] = {}
    auto_reports: list[Report] = []
    order = random.Random(0)
    async with AsyncClient(address) as client:
        for scenario in FIXED_SCENARIOS:
            print(f"{link}: {scenario}", file=sys.stderr)
            routes = ROUTES[:2] if scenario == "interference" else ROUTES
            for route in (route for _ in range(ROUNDS[scenario]) for route in order.sample(routes, len(routes))):
                run = await Scenario(scenario, LoadOptions()).run_once(Driver(GrpcTarget(client, route)))
                for name, value in _figures(run).items():
                    figures.setdefault(f"{scenario}: {name}", {}).setdefault(route, []).append(value)
                auto_reports += (result.report for result in run.results if result.report and route == "auto")
    rows = [(name, *(f"{median(by[r]):.2f}" if r in by else "" for r in ROUTES)) for name, by in figures.items()]
    print_table((link, *ROUTES), rows)
    _print_predictions(auto_reports)


def _figures(run: Run) -> dict[str, float]:
    if run.errors:
        raise KvrelayError(run.errors[0])
    figures = {"finished, s": run.seconds}
    if run.stream_itls_s:
        figures["p99 ITL, ms"] = 1000 * float(np.percentile(run.stream_itls_s, 99))
        figures["a long prompt's mean time, s"] = mean(result.seconds for result in run.results)
    return figures


def _print_predictions(reports: list[Report]) -> None:
    def error(report: Report, *parts: str) -> float:
        predicted, actual = (sum(getattr(times, part) for part in parts) for times in (report.predicted_ms, report.ms))
        return float(abs(predicted / actual - 1))

    routes = [report.route for report in reports]
    print(" auto chose", ", ".join(f"{route} {routes.count(route)} times" for route in sorted(set(routes))))
    for parts in (("prefill", "restore"), ("queue", "prefill", "restore")):
        print(f" median error of {' + '.join(parts)}: {median(error(report, *parts) for report in reports):.1%}")


def main() -> None:
    for link, flags in LINKS.items():
        with running_server(SMALL_MODEL, [*flags, ONE_TOKEN_A_STEP]) as server:
            asyncio.run(compare(link, server.address))


if __name__ == "__main__":
    main()
