"""Measures `codec=progressive` beside exact K and V, when a cached document crosses a slow link.

Run it as `python -m benchmarks.progressive FILE`. Times are taken at a gRPC client.
"""

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.context_cache import DOCUMENT_TOKENS, Asker, question, running_cluster
from kvrelay.api.request import Prompt
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.cli.reading import read_text
from kvrelay.models.hub import locate
from kvrelay.results import Codec, Logprob, Route
from kvrelay.tables import print_table
from kvrelay.units import parse_rate

ROUNDS = 3
CODECS: tuple[Codec, ...] = ("exact", "progressive")


class Run(NamedTuple):
    token_s: float
    """This is the time to the first token that needs the link: the first after a copy, the second after a hand-off."""
    exact_s: float
    """This is the time until the decode worker has cached the exact document."""
    wire_bytes: int
    logprobs: tuple[Logprob, ...]
    """An exact request got these afterwards, from the decode worker's cache."""


async def run(asker: Asker, route: Route, codec: Codec) -> Run:
    client = asker.client
    generate = partial(client.generate, context=asker.context, temperature=0, ignore_eos=True)
    await asker.reset("decode-0")
    sent_before = sum(link.wire_bytes for link in (await client.status()).links)
    started = time.monotonic()
    tokens = 1 if route == "local" else 2
    await generate(question(), max_tokens=tokens, route=route, restore="kv", codec=codec)
    token_s = time.monotonic() - started
    while any(worker.blocks_held for worker in (await client.status()).workers):
        await asyncio.sleep(0.02)
    exact_s = time.monotonic() - started
    later = await generate(" He said", max_tokens=4, logprobs=5, route="local")
    assert not later.report.wire_bytes and later.report.tokens.resident > DOCUMENT_TOKENS - 16, later.report
    wire_bytes = sum(link.wire_bytes for link in (await client.status()).links) - sent_before
    return Run(token_s, exact_s, wire_bytes, later.choices[0].logprobs)


async def main(book: Path, bytes_per_s: float, routes: list[Route], state_dir: Path) -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL))
    document = tokenizer.encode(Prompt("book", read_text(book)), 1 << 30)[:DOCUMENT_TOKENS]
    rows = []
    async with running_cluster(tokenizer, state_dir) as asker:
        asker.context = (await asker.client.create_context(document)).id
        await asker.ask(route="stay")
        await asker.reset("prefill-0", evict=False, link_bytes_per_s=bytes_per_s)
        await run(asker, "remote", "exact")  # The workers and the router learn the link's rate from this.
        for route in routes:
            rounds = [[await run(asker, route, codec) for codec in CODECS] for _ in range(ROUNDS)]
            exact_s = median(exact.token_s for exact, _ in rounds)
            for codec, runs in zip(CODECS, zip(*rounds, strict=True), strict=True):
                token_s, cached_s, wire_bytes = map(median, zip(*(run[:3] for run in runs), strict=True))
                is_same = all(run.logprobs == rounds[0][0].logprobs for run in runs)
                times = f"{token_s * 1000:,.0f}", f"{exact_s / token_s:.2f}", f"{cached_s * 1000:,.0f}"
                rows.append((route, codec, *times, f"{wire_bytes / 1e6:.1f}", str(is_same)))
    print_table(("route", "codec", "token, ms", "speed-up", "exact, ms", "MB sent", "same logprobs after"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rate", type=parse_rate, default="100Mbit")
    parser.add_argument("--routes", nargs="+", choices=["local", "remote"], default=["local", "remote"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(arguments.file, arguments.rate, arguments.routes, Path(folder)))
