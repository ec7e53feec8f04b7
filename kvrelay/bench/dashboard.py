"""Measures the CPU time of all of a server's processes, with and without an open dashboard.

A poller sends the page's requests at the page's rate. No browser runs, since its CPU time is not the server's.
"""

import asyncio
import contextlib
import time
from statistics import mean, stdev
from typing import Annotated

import aiohttp
import psutil
import typer

from kvrelay.api.dashboard.history import ENDED_KEPT
from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, Server, running_server
from kvrelay.tables import print_table

POLL_EVERY_S = 1.0
SETTLING_S = 5.0


async def fill_request_history(session: aiohttp.ClientSession) -> None:
    for number in range(ENDED_KEPT):
        body = {"prompt": f"{number} green bottles. " * 16, "max_tokens": 4, "kvrelay": {"route": "remote"}}
        async with session.post("/v1/completions", json=body) as response:
            await response.read()


async def keep_polling(session: aiohttp.ClientSession) -> None:
    while True:
        async with session.get("/dashboard/snapshot") as response:
            assert len((await response.json())["requests"]) == ENDED_KEPT
        await asyncio.sleep(POLL_EVERY_S)


def cpu_seconds_by_pid(server: Server) -> dict[int, float]:
    times = {}
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            times[process.pid] = sum(process.cpu_times()[:2])
    return times


async def percent_of_a_core(server: Server, session: aiohttp.ClientSession, dashboards: int, round_s: float) -> float:
    before, began_at = cpu_seconds_by_pid(server), time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        pollers = [tasks.create_task(keep_polling(session)) for _ in range(dashboards)]
        await asyncio.sleep(round_s)
        for poller in pollers:
            poller.cancel()
    used_s = sum(seconds - before.get(pid, 0.0) for pid, seconds in cpu_seconds_by_pid(server).items())
    return 100 * used_s / (time.monotonic() - began_at)


async def measure(server: Server, rounds: int, round_s: float, dashboards: int) -> dict[str, list[float]]:
    closed, opened = [], []
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
        await fill_request_history(session)
        await asyncio.sleep(SETTLING_S)
        for _ in range(rounds):
            closed.append(await percent_of_a_core(server, session, 0, round_s))
            opened.append(await percent_of_a_core(server, session, dashboards, round_s))
    differences = [with_it - without for with_it, without in zip(opened, closed, strict=True)]
    return {"no dashboard": closed, f"{dashboards} open": opened, "difference": differences}


def main(
    model: str = SMALL_MODEL,
    rounds: Annotated[int, typer.Option(min=2)] = 6,
    round_s: Annotated[float, typer.Option(min=1)] = 15.0,
    dashboards: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    with running_server(model, [ONE_TOKEN_A_STEP]) as server:
        results = asyncio.run(measure(server, rounds, round_s, dashboards))
    rows = [
        (name, f"{mean(percents):.2f}", f"{stdev(percents) / rounds**0.5:.2f}") for name, percents in results.items()
    ]
    print_table(("idle server", "% of a core", "standard error"), rows)


if __name__ == "__main__":
    typer.run(main)
