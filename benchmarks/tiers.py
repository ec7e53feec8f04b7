"""What the lower tiers hold, and what they cost."""

import asyncio
import gc
import random
import secrets
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

from kvrelay.bench.hosts import two_hosts
from kvrelay.bench.pair import WorkerPair, two_workers
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.tree import NO_PARENT, BlockTree
from kvrelay.gateway.gateway import Gateway
from kvrelay.models.hub import locate
from kvrelay.protocol.job import Job, Sampling
from kvrelay.results import Route
from kvrelay.tables import print_table

MULTI_HEAD_MODEL = "openai-community/gpt2"
CHAIN_BLOCKS, ROUNDS, STREAMS = 100, 16, 4


async def capacity(state: str) -> None:
    settings = {"model": str(locate(MULTI_HEAD_MODEL)), "dtype": "bfloat16", "pool_tokens": 1024, "state_dir": state}
    async with two_workers(two_hosts(), settings, {"host_cache": 128 << 20, "disk_cache": 128 << 20}) as gateway:
        pair = WorkerPair(gateway, 9999, 1)
        for _ in range(20):
            await pair.send(pair.new_prompt(512), 32, "local")
        (_, worker), _ = await gateway.inspect()
        as_kv = [tier.capacity_bytes // pair.receiver.info.sizes.kv for tier in worker.tiers]
    rows = (
        (t.name, f"{t.tokens:,}", f"{kv:,}", f"{t.tokens / kv:.2f}") for t, kv in zip(worker.tiers, as_kv, strict=True)
    )
    print_table(("GPT-2, after ten pools' worth", "tokens held", "as K and V", "ratio"), rows)


async def gaps(gateway: Gateway, pair: WorkerPair, route: Route, with_prompts: bool) -> list[float]:
    async def stream() -> list[float]:
        job, arrivals = Job(secrets.token_hex(4), pair.new_prompt(8), Sampling(160)), []
        attempt = gateway.router.place(job, [], route)
        await attempt.run(lambda _: arrivals.append(time.monotonic()) or True)  # type: ignore[func-returns-value]
        attempt.close()
        return [later - earlier for earlier, later in pairwise(arrivals)]

    streams = asyncio.gather(*(stream() for _ in range(STREAMS)))
    for _ in range(3 * with_prompts):
        await asyncio.sleep(0.5)
        await pair.send(pair.new_prompt(512), 1, route)
    return [gap for one in await streams for gap in one]


async def interference(state: str) -> None:
    """The two workers take turns, and in the second half they swap cores, so that neither is favoured."""
    measured: defaultdict[tuple[bool, bool], list[float]] = defaultdict(list)
    for half, hosts in enumerate((two_hosts(), two_hosts()[::-1])):
        settings = {"model": str(locate(SMALL_MODEL)), "pool_tokens": 8192, "state_dir": f"{state}/{half}"}
        async with two_workers(hosts, settings, {"host_cache": 1 << 30, "disk_cache": 1 << 30}) as gateway:
            pair = WorkerPair(gateway, 9999, 1)
            for _ in range(ROUNDS // 2):
                for prompts in (False, True):
                    for writes in (False, True):
                        found = await gaps(gateway, pair, "local" if writes else "stay", prompts)
                        measured[prompts, writes].append(quantiles(found, n=100)[-1] * 1000)
    rows = []
    for name, prompts in (("alone", False), ("beside prompts", True)):
        plain, writing = median(measured[prompts, False]), median(measured[prompts, True])
        rows.append((name, f"{plain:.1f}", f"{writing:.1f}", f"{writing / plain:.2f}"))
    print_table((f"p99 gap of {STREAMS} streams, ms", "no tiers", "both tiers", "ratio"), rows)


def index_times(blocks: int) -> tuple[float, float]:
    """Microseconds a block: to look a chain up, and to add to a full tier, which evicts."""
    chance, tree = random.Random(0), BlockTree(blocks, lambda *_: None)

    def add(chains: list[list[bytes]]) -> float:
        started = time.perf_counter()
        for chain in chains:
            for parent, key in pairwise([NO_PARENT, *chain]):
                tree.add(key, parent, "kv", 1)
        return time.perf_counter() - started

    def new_chains(count: int) -> list[list[bytes]]:
        return [[chance.randbytes(32) for _ in range(CHAIN_BLOCKS)] for _ in range(count)]

    add(held := new_chains(blocks // CHAIN_BLOCKS))
    gc.collect()
    looking, adding = [], []
    for _ in range(15):
        # Keys are hashed anew for every request, so these are copies. Each ends in a question that is not cached.
        asked = [[bytes(bytearray(key)) for key in chance.choice(held)] + new[:2] for new in new_chains(20)]
        started = time.perf_counter()
        assert all(tree.matched_blocks(chain) == CHAIN_BLOCKS for chain in asked)
        looking.append(time.perf_counter() - started)
        adding.append(add(chains := new_chains(20)))
        held = held[20:] + chains
    return median(looking) / 20 / CHAIN_BLOCKS * 1e6, median(adding) / 20 / CHAIN_BLOCKS * 1e6


def index() -> None:
    small, large = index_times(10_000), index_times(1_000_000)
    names = ("look-up", "adding and evicting")
    rows = ((name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.2f}") for name, a, b in zip(names, small, large, strict=True))
    print_table(("µs a block", "10,000 blocks", "1,000,000", "ratio"), rows)


if __name__ == "__main__":
    index()
    for part in (capacity, interference):
        with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be memory
            asyncio.run(part(folder))
