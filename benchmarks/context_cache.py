"""How soon a question about a long document gets its first token, from wherever the document's state is.

Run as `python -m benchmarks.context_cache FILE`. It is timed at a gRPC client, with a worker on each half of the cores.
"""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.fake_worker import BareDirectory
from kvrelay.api.listeners import listen
from kvrelay.api.request import Prompt
from kvrelay.api.service import Service
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.hosts import two_hosts
from kvrelay.bench.pair import two_workers
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.client import AsyncClient
from kvrelay.gateway.gateway import Gateway
from kvrelay.models.hub import locate
from kvrelay.protocol import messages
from kvrelay.results import Completion, Route
from kvrelay.settings import Settings
from kvrelay.tables import print_table

TOKENS, ROUNDS, QUESTIONS = 6000, 5, 100
SLOW_BYTES_PER_S = (2_500_000, 250_000)
NUMBERS = itertools.count(1)


def question() -> str:
    return f"\n\nQuestion {next(NUMBERS)}: Who built the machine, and why?\nAnswer:"


class Reader:
    context = ""

    def __init__(self, client: AsyncClient, gateway: Gateway) -> None:
        self.client = client
        self._workers = gateway.workers

    async def reset(self, worker: str, evict: bool = True, link_bytes_per_s: float | None = None) -> None:
        await asyncio.sleep(0.3)  # for the last request's blocks to be let go
        await self._workers[worker].call(partial(messages.Reset, link_bytes_per_s=link_bytes_per_s, evict=evict), 60)

    async def ask(self, route: Route = "local") -> tuple[float, Completion]:
        started = time.monotonic()
        answer = await self.client.generate(question(), context=self.context, max_tokens=1, route=route)
        return time.monotonic() - started, answer

    async def rounds(
        self, count: int, evict: bool, before: Callable[[], None] = lambda: None
    ) -> tuple[float, Completion]:
        """The median."""
        runs = []
        for _ in range(count):
            await self.reset("decode-0", evict)
            before()
            runs.append(await self.ask())
        print(f"{[round(seconds * 1000) for seconds, _ in runs]} ms: {runs[-1][1].report.reason}", file=sys.stderr)
        return median(seconds for seconds, _ in runs), runs[-1][1]


@asynccontextmanager
async def reading(tokenizer: Tokenizer, state: Path, **tiers: object) -> AsyncIterator[Reader]:
    """Only the decode worker has the tiers."""
    common = {"model": str(locate(SMALL_MODEL)), "pool_tokens": 16_384, "state_dir": str(state)}
    async with two_workers(two_hosts(), common, tiers) as gateway:
        service = Service(Settings(model="m", grpc_port=0, http_port=0), tokenizer, gateway, BareDirectory(state))
        async with listen(service) as addresses, AsyncClient(addresses.grpc) as client:
            await client.generate("Hello", max_tokens=2)
            yield Reader(client, gateway)


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("cache/*/??/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def many_questions(reader: Reader, cold_s: float) -> None:
    for worker in ("prefill-0", "decode-0"):
        await reader.reset(worker)
    started = time.monotonic()
    asked = (reader.client.generate(question(), context=reader.context, max_tokens=8) for _ in range(QUESTIONS))
    answers = await asyncio.gather(*asked)
    computed = [answer.report.tokens.computed for answer in answers]
    # A report gives the decoding worker's share. One that was sent its state had another compute what was not cached.
    from_scratch = sum(
        a.report.ms.prefill > cold_s * 1000 / 2 or count > TOKENS / 2
        for a, count in zip(answers, computed, strict=True)
    )
    print(
        f"{QUESTIONS} questions at once, with nothing cached: {time.monotonic() - started:.1f} s. {from_scratch} "
        f"computed the document, and the most that any other computed was {sorted(computed)[-2]} tokens"
    )


async def main(book: Path, state: Path) -> None:
    tokenizer, rows = Tokenizer(locate(SMALL_MODEL)), {}
    tokens = tokenizer.encode(Prompt("book", book.read_text("utf-8-sig")), 1 << 30)[:TOKENS]
    async with reading(tokenizer, state) as reader:
        Reader.context = (await reader.client.create_context(tokens)).id
        rows["cold"] = await reader.rounds(3, evict=True)
        rows["pool"] = await reader.rounds(ROUNDS, evict=False)
        await reader.ask(route="stay")
        rows["a peer"] = await reader.rounds(ROUNDS, evict=True)
        for rate in SLOW_BYTES_PER_S:
            await reader.reset("prefill-0", evict=False, link_bytes_per_s=rate)
            rows[f"a peer at {rate * 8 / 1e6:g} Mbit/s"] = await reader.rounds(2, evict=True)
        await many_questions(reader, rows["cold"][0])
    async with reading(tokenizer, state, host_cache=1 << 30, disk_cache=1 << 30) as reader:
        await reader.ask()
        rows["host memory"] = await reader.rounds(ROUNDS, evict=True)
    async with reading(tokenizer, state, disk_cache=1 << 30) as reader:
        rows["disk, first after a restart"] = await reader.rounds(1, True, partial(drop_from_page_cache, state))
        rows["disk"] = await reader.rounds(ROUNDS, True, partial(drop_from_page_cache, state))
    for rate in SLOW_BYTES_PER_S:
        async with reading(tokenizer, state, disk_cache=1 << 30, simulated_disk_bytes_per_s=rate) as reader:
            rows[f"disk at {rate / 1e6:g} MB/s (simulated)"] = await reader.rounds(2, evict=True)
    print_table(
        ("state from", "first token, ms", "sooner than cold", "tokens computed"),
        (
            (name, f"{s * 1000:,.0f}", f"{rows['cold'][0] / s:.2f}", str(a.report.tokens.computed))
            for name, (s, a) in rows.items()
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be memory
        asyncio.run(main(Path(sys.argv[1]), Path(folder)))
