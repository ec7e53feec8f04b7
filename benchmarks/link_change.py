"""Measures how soon restores and routes adapt to a link's rate, what a stall costs, and a routing decision's time."""

import asyncio
import random
import timeit
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median

from kvrelay.bench.hosts import two_hosts
from kvrelay.bench.pair import WorkerPair, running_pair
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.keys import CacheNamespace
from kvrelay.results import Role
from kvrelay.routing.prefixes import PrefixIndex
from kvrelay.routing.reasons import explain
from kvrelay.routing.routes import place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, WorkerView
from kvrelay.tables import print_table
from kvrelay.units import format_rate

MEGABIT = 125_000
REQUESTS = 5


async def follow_changes(pair: WorkerPair) -> None:
    """Time each restore after the link's rate changes. `settled` is the median of three later restores."""
    rows = []
    await pair.limit_link(40 * MEGABIT)
    await pair.restore("kv")
    for rate in (400 * MEGABIT, 40 * MEGABIT):
        await pair.limit_link(rate)
        runs = [await pair.restore("auto") for _ in range(REQUESTS + 3)]
        cells = [
            f"{run.seconds * 1000:.0f} ({run.report.predicted_ms.prefill + run.report.predicted_ms.restore:.0f})"
            for run in runs
        ]
        rows.append(
            (f"now {format_rate(rate)}", *cells[:REQUESTS], f"{median(r.seconds for r in runs[REQUESTS:]) * 1000:.0f}")
        )
    print_table(("restore ms (predicted)", *map(str, range(1, REQUESTS + 1)), "settled"), rows)


@asynccontextmanager
async def background_streams(pair: WorkerPair, count: int) -> AsyncIterator[None]:
    """Keep `count` streams running on the decode worker."""
    streams = [asyncio.create_task(pair.send(pair.new_prompt(8), 3000, "local")) for _ in range(count)]
    await asyncio.sleep(0.5)
    try:
        yield
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)


async def follow_while_avoided(pair: WorkerPair) -> None:
    """Show that routes follow a link that they avoid: on a slow one, new prompts stay on the prefill worker."""
    rows = []
    async with background_streams(pair, 4):
        for rate in (400 * MEGABIT, 40 * MEGABIT, 400 * MEGABIT):
            await pair.limit_link(rate)
            routes = [(await pair.send(pair.new_prompt(512), 8, None)).report.route for _ in range(REQUESTS)]
            rows.append((f"now {format_rate(rate)}", *routes))
    print_table(("route", *map(str, range(1, REQUESTS + 1))), rows)


async def stall(pair: WorkerPair) -> None:
    await pair.limit_link(400 * MEGABIT)
    await pair.restore("kv")
    healthy, recomputed = await pair.restore("auto"), await pair.restore("recompute")
    restoring = asyncio.create_task(pair.restore("auto"))
    await asyncio.sleep(healthy.seconds / 2)
    await pair.limit_link(1.0)
    times = {"healthy link": healthy, "link stalls halfway": await restoring, "recomputing": recomputed}
    print_table(("at 400 Mbit/s", "ms"), [(name, f"{run.seconds * 1000:.0f}") for name, run in times.items()])


def time_a_decision(pair: WorkerPair, workers: int = 64, tokens: int = 32_000) -> None:
    """Time the hardest case: the link is slow, and every worker is busy and caches a different length of the prompt."""
    rng = random.Random(0)
    index = PrefixIndex()
    keys = CacheNamespace("", "").block_keys(range(tokens - 1))
    views = []
    for number in range(workers):
        streams = rng.randrange(3) if number % 2 else 0
        role: Role = "decode" if number % 2 else "prefill"
        views.append(WorkerView(str(number), role, pair.receiver.costs, rng.random(), streams, streams, 900 * streams))
        index.update(str(number), keys[: rng.randrange(len(keys))], [])
    link = LinkView(pair.receiver.link_costs["prefill-0"]._replace(byte_s=1 / (20 * MEGABIT)))
    cluster = ClusterView(views, lambda *_: link, pair.receiver.info.sizes)

    def decide() -> str:
        return explain(place(RoutingRequest(tokens, 256, index.cached_tokens(keys)), cluster), forced=False)

    took_s = median(timeit.repeat(decide, number=1, repeat=500))
    print(f" A decision for {workers} workers and {tokens:,} tokens takes {took_s * 1000:.2f} ms")


async def main() -> None:
    async with running_pair(SMALL_MODEL, 1024, two_hosts(), spare_tokens=16_384) as pair:
        time_a_decision(pair)
        await follow_changes(pair)
        await follow_while_avoided(pair)
        await stall(pair)


if __name__ == "__main__":
    asyncio.run(main())
