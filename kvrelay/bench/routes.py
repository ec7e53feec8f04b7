"""`route=auto` against each forced route, through the whole stack, on a fast link and a slow one."""

import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.client import AsyncClient
from kvrelay.results import Report
from kvrelay.tables import print_table

LINKS = {"unlimited": [], "50 Mbit/s": ["--link-limit=50Mbit"]}
ROUTES = ("auto", "local", "remote", "stay")
ROUNDS = 3


@dataclass
class Call:
    sent_at: float
    token_times: list[float] = field(default_factory=list)
    report: Report | None = None

    @property
    def seconds(self) -> float:
        return self.token_times[-1] - self.sent_at


class Load:
    def __init__(self, client: AsyncClient) -> None:
        self.auto_reports: list[Report] = []
        self._client = client
        self._random = random.Random(0)

    async def single(self, route: str) -> dict[str, float]:
        return {"single: finished, s": (await self._call(route, 512, 128)).seconds}

    async def burst(self, route: str) -> dict[str, float]:
        calls = await asyncio.gather(*(self._call(route, 256, 64) for _ in range(16)))
        return {"burst: finished, s": max(call.seconds for call in calls)}

    async def interference(self, route: str) -> dict[str, float]:
        """Four streams run while four long prompts arrive 3 s apart."""
        streams = [Call(time.monotonic()) for _ in range(4)]
        running = [asyncio.create_task(self._call(route, 32, 4000, stream)) for stream in streams]
        while not all(len(stream.token_times) > 8 for stream in streams):
            await asyncio.sleep(0.05)
        began = time.monotonic()

        async def arrive(delay_s: float) -> Call:
            await asyncio.sleep(delay_s)
            return await self._call(route, 2048, 16)

        long_calls = await asyncio.gather(*(arrive(3.0 * number) for number in range(4)))
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        gaps = [b - a for stream in streams for a, b in pairwise(stream.token_times) if b > began]
        return {
            "interference: p99 gap, ms": 1000 * float(np.percentile(gaps, 99)),
            "interference: a long prompt's mean time, s": float(np.mean([call.seconds for call in long_calls])),
            "interference: all finished, s": max(call.token_times[-1] for call in long_calls) - began,
        }

    async def _call(self, route: Any, prompt_tokens: int, tokens: int, call: Call | None = None) -> Call:
        call = call or Call(time.monotonic())
        prompt = self._random.choices(range(1000, 40_000), k=prompt_tokens)
        async for chunk in self._client.stream(prompt, max_tokens=tokens, temperature=0, ignore_eos=True, route=route):
            call.token_times.append(time.monotonic())
            call.report = chunk.report
        if call.report and route == "auto":
            self.auto_reports.append(call.report)
        return call


async def compare(link: str, address: str) -> None:
    figures: dict[str, dict[str, list[float]]] = {}
    async with AsyncClient(address) as client:
        load = Load(client)
        plan: list[tuple[Callable[[str], Awaitable[dict[str, float]]], tuple[str, ...]]]
        plan = [(load.single, ROUTES), (load.burst, ROUTES), (load.interference, ("auto", "remote"))]
        for scenario, routes in plan:
            print(f"{link}: {scenario.__name__}", file=sys.stderr)
            for route in routes * ROUNDS:
                for name, value in (await scenario(route)).items():
                    figures.setdefault(name, {}).setdefault(route, []).append(value)
    rows = [(name, *(f"{median(by[r]):.2f}" if r in by else "" for r in ROUTES)) for name, by in figures.items()]
    print_table((link, *ROUTES), rows)
    _print_predictions(load.auto_reports)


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
        with running_server(SMALL_MODEL, flags) as server:
            asyncio.run(compare(link, server.address))


if __name__ == "__main__":
    main()
