"""Measures the TTFT of a question on a long document, for each place where its KV cache can be.

Run it as `python -m benchmarks.context_cache FILE`. Times are taken at a gRPC client.
"""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from kvrelay.api.listeners import listen
from kvrelay.api.request import Prompt
from kvrelay.api.service import Service
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.directory import BareDirectory
from kvrelay.bench.hosts import Host, two_hosts
from kvrelay.bench.pair import two_workers
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cache.files import aligned_bytes
from kvrelay.cli.reading import read_text
from kvrelay.client import AsyncClient
from kvrelay.gateway.gateway import Gateway
from kvrelay.models.hub import locate
from kvrelay.protocol import messages
from kvrelay.results import Completion, Route
from kvrelay.settings import Settings
from kvrelay.tables import print_table
from kvrelay.units import format_rate

DOCUMENT_TOKENS = 3000
ROUNDS = 5
SLOW_ROUNDS = 3  # Cases that compute much of the document get fewer rounds.
DISK_ROUNDS = 9
SEQUENTIAL_READ_BYTES = 8 << 20
CONCURRENT_QUESTIONS = 100
SLOW_LINK_BYTES_PER_S = 2_500_000
QUESTION_NUMBERS = itertools.count(1)


def question() -> str:
    return f"\n\nQuestion {next(QUESTION_NUMBERS)}: Who built the machine, and why?\nAnswer:"


class Asker:
    def __init__(self, client: AsyncClient, gateway: Gateway, context: str) -> None:
        self.client = client
        self.context = context
        self._workers = gateway.workers
        self.kv_bytes_per_token = gateway.workers["decode-0"].info.sizes.kv

    async def reset(self, worker: str, evict: bool = True, link_bytes_per_s: float | None = None) -> None:
        await asyncio.sleep(0.3)  # The last request's blocks must be freed first.
        await self._workers[worker].call(partial(messages.Reset, link_bytes_per_s=link_bytes_per_s, evict=evict), 60)

    async def ask(self, route: Route = "local") -> tuple[float, Completion]:
        started = time.monotonic()
        answer = await self.client.generate(question(), context=self.context, max_tokens=1, route=route)
        return time.monotonic() - started, answer

    async def median_ttft(
        self, count: int, evict: bool, before: Callable[[], None] = lambda: None
    ) -> tuple[float, Completion]:
        """Return the median TTFT of `count` questions, and the last answer."""
        runs = []
        for _ in range(count):
            await self.reset("decode-0", evict)
            before()
            runs.append(await self.ask())
        print(f"{[round(seconds * 1000) for seconds, _ in runs]} ms: {runs[-1][1].report.reason}", file=sys.stderr)
        return median(seconds for seconds, _ in runs), runs[-1][1]


@asynccontextmanager
async def running_cluster(
    tokenizer: Tokenizer,
    state_dir: Path,
    context: str = "",
    hosts: tuple[Host, Host] | None = None,
    settings: Mapping[str, object] | None = None,
    **decode_settings: object,
) -> AsyncIterator[Asker]:
    """Start two workers and a gateway, whose questions use this context."""
    common = {"model": str(tokenizer.folder), "pool_tokens": 16_384, "state_dir": str(state_dir), **(settings or {})}
    async with two_workers(hosts or two_hosts(), common, decode_settings) as gateway:
        service = Service(Settings(model="m", grpc_port=0, http_port=0), tokenizer, gateway, BareDirectory(state_dir))
        async with listen(service) as addresses, AsyncClient(addresses.grpc) as client:
            await client.generate("Hello", max_tokens=2)
            yield Asker(client, gateway, context)


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("cache/*/??/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sequential_bytes_per_s(file: Path) -> float:
    """Return the disk's rate on one large file, in a read past the page cache or through it, whichever is faster."""
    buffer, size = aligned_bytes(SEQUENTIAL_READ_BYTES), file.stat().st_size
    buffer.fill(0)

    def read_s(flags: int) -> float:
        with open(os.open(file, flags), "rb", buffering=0) as opened:  # noqa: PTH123
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            started = time.perf_counter()
            while opened.readinto(buffer.data) == len(buffer):
                pass
            return time.perf_counter() - started

    return size / min(read_s(os.O_RDONLY), read_s(os.O_RDONLY | os.O_DIRECT))


async def disk_rates(asker: Asker, state_dir: Path) -> None:
    """Take turns between a restore from the cold disk, and a sequential read of as many bytes."""
    file = state_dir / "sequential"
    file.write_bytes(b"".join(path.read_bytes() for path in state_dir.glob("cache/*/??/*")))
    rates = []
    for _ in range(DISK_ROUNDS):
        await asker.reset("decode-0")
        drop_from_page_cache(state_dir)
        sequential = sequential_bytes_per_s(file)
        report = (await asker.ask())[1].report
        rates.append((report.loaded.disk * asker.kv_bytes_per_token / (report.ms.queue / 1000), sequential))
    restore, sequential = (median(column) / 1e9 for column in zip(*rates, strict=True))
    share = median(restore / sequential for restore, sequential in rates)
    print(f"A restore from the cold disk: {restore:.2f} GB/s, {share:.0%} of its sequential {sequential:.2f} GB/s")


async def many_questions(asker: Asker, cold_s: float) -> None:
    for worker in ("prefill-0", "decode-0"):
        await asker.reset(worker)
    started = time.monotonic()
    asked = (
        asker.client.generate(question(), context=asker.context, max_tokens=8) for _ in range(CONCURRENT_QUESTIONS)
    )
    answers = await asyncio.gather(*asked)
    computed = [answer.report.tokens.computed for answer in answers]
    # `computed` counts only the decode worker's tokens, so a remote prefill of the document shows only in its time.
    from_scratch = sum(
        a.report.ms.prefill > cold_s * 1000 / 2 or count > DOCUMENT_TOKENS / 2
        for a, count in zip(answers, computed, strict=True)
    )
    print(
        f"{CONCURRENT_QUESTIONS} uncached questions at once: {time.monotonic() - started:.1f} s. {from_scratch} "
        f"computed the document, and the most that any other computed was {sorted(computed)[-2]} tokens"
    )


async def main(book: Path, state_dir: Path) -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL))
    document = tokenizer.encode(Prompt("book", read_text(book)), 1 << 30)[:DOCUMENT_TOKENS]
    cluster = partial(running_cluster, tokenizer, state_dir)
    results = {}
    async with cluster() as asker:
        asker.context = (await asker.client.create_context(document)).id
        results["no cache (cold)"] = await asker.median_ttft(SLOW_ROUNDS, evict=True)
        cold_s, _ = results["no cache (cold)"]
        results["the worker's pool"] = await asker.median_ttft(ROUNDS, evict=False)
        await asker.ask(route="stay")
        results["another worker's pool"] = await asker.median_ttft(ROUNDS, evict=True)
        await asker.reset("prefill-0", evict=False, link_bytes_per_s=SLOW_LINK_BYTES_PER_S)
        results[f"the same at {format_rate(SLOW_LINK_BYTES_PER_S)}"] = await asker.median_ttft(SLOW_ROUNDS, evict=True)
        await many_questions(asker, cold_s)
    async with cluster(asker.context, host_cache=1 << 30, disk_cache=1 << 30) as asker:
        await asker.ask()
        results["host memory"] = await asker.median_ttft(ROUNDS, evict=True)
    async with cluster(asker.context, disk_cache=1 << 30) as asker:
        drop = partial(drop_from_page_cache, state_dir)
        results["disk, first after a restart"] = await asker.median_ttft(1, evict=True, before=drop)
        results["disk, later"] = await asker.median_ttft(ROUNDS, evict=True, before=drop)
        await disk_rates(asker, state_dir)
    rows = [
        (name, f"{ttft_s * 1000:,.0f}", f"{cold_s / ttft_s:.2f}", str(answer.report.tokens.computed))
        for name, (ttft_s, answer) in results.items()
    ]
    print_table(("KV cache in", "TTFT, ms", "speed-up", "tokens computed"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be in memory.
        asyncio.run(main(Path(sys.argv[1]), Path(folder)))
