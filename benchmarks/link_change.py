"""How soon the scheduler follows a link that changes, what a stall costs, and how long a decision takes."""

import asyncio
import random
import timeit
from statistics import median

from kvrelay.bench.hosts import two_hosts
from kvrelay.bench.pair import WorkerPair, running_pair
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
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
    """With the prompt on the prefill worker, each restore after a change; `settled` is once it is long past."""
    rows = []
    await pair.limit(40 * MEGABIT)
    await pair.restore("kv")
    for rate in (400 * MEGABIT, 40 * MEGABIT):
        await pair.limit(rate)
        runs = [await pair.restore("auto") for _ in range(REQUESTS + 3)]
        cells = [
            f"{run.seconds * 1000:.0f} ({run.report.predicted_ms.prefill + run.report.predicted_ms.restore:.0f})"
            for run in runs
        ]
        rows.append(
            (f"now {format_rate(rate)}", *cells[:REQUESTS], f"{median(r.seconds for r in runs[REQUESTS:]) * 1000:.0f}")
        )
    print_table(("restore ms (predicted)", *map(str, range(1, REQUESTS + 1)), "settled"), rows)


async def follow_while_avoided(pair: WorkerPair) -> None:
    """Beside streams, a slow link makes new prompts stay on the prefill worker, so they do not cross it."""
    rows = []
    async with pair.streams(4):
        for rate in (400 * MEGABIT, 40 * MEGABIT, 400 * MEGABIT):
            await pair.limit(rate)
            routes = [(await pair.send(pair.new_prompt(512), 8, None)).report.route for _ in range(REQUESTS)]
            rows.append((f"now {format_rate(rate)}", *routes))
    print_table(("route", *map(str, range(1, REQUESTS + 1))), rows)


async def stall(pair: WorkerPair) -> None:
    await pair.limit(400 * MEGABIT)
    await pair.restore("kv")
    healthy, recomputed = await pair.restore("auto"), await pair.restore("recompute")
    restoring = asyncio.create_task(pair.restore("auto"))
    await asyncio.sleep(healthy.seconds / 2)
    await pair.limit(1.0)
    times = {"healthy link": healthy, "link stalls halfway": await restoring, "recomputing": recomputed}
    print_table(("at 400 Mbit/s", "ms"), [(name, f"{run.seconds * 1000:.0f}") for name, run in times.items()])


def time_a_decision(pair: WorkerPair, workers: int = 64, tokens: int = 32_000) -> None:
    """At its hardest: every worker busy and holding a different length of the prompt, on a slow link."""
    chance, index = random.Random(0), PrefixIndex()
    keys = KeyChain("", "").keys(range(tokens), 0, tokens // BLOCK_TOKENS - 1)
    views = []
    for number in range(workers):
        streams = number % 2 * chance.randrange(3)
        role: Role = "decode" if number % 2 else "prefill"
        views.append(
            WorkerView(str(number), role, pair.receiver.costs, chance.random(), streams, streams, 900 * streams)
        )
        index.update(str(number), keys[: chance.randrange(len(keys))], [])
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
