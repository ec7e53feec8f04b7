"""Measures a context's bytes, TTFT and TPOT at a gRPC client of two workers, whole and compacted in the same run."""

import asyncio
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.compaction.records import FirstToken, Results, Served, Serving, Subject
from benchmarks.context_cache import Asker, question, running_cluster
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.hosts import Host
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.client import Options
from kvrelay.worker.cores import usable_cores

SETTINGS: dict[str, Options] = {
    "kv": {"restore": "kv"},
    "auto": {"restore": "auto"},
    "progressive": {"restore": "auto", "codec": "progressive"},
}
"""`kv` is first, so that the router has measured the link before it chooses."""
ROUNDS = 3
ANSWER_TOKENS = 33
DISK_SETTLE_S = 1.0


async def measure_serving(
    subject: Subject, tokens: list[int], tokenizer: Tokenizer, ratios: list[int], links: list[float], results: Results
) -> None:
    if any([each.ratio for each in record.contexts[1:]] == ratios for record in results.of(Serving, subject)):
        return
    # Each worker has every core, as it would on a host of its own. The source is idle while the other computes.
    host = Host(tuple(usable_cores()))
    with TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be in memory.
        common = {"pool_tokens": 3 * len(tokens) + 2048, "disk_cache": 8 << 30}
        async with running_cluster(tokenizer, Path(folder), "", (host, host), common, disk_cache=0) as asker:
            await asker.client.drain("decode-0")
            contexts = dict([await _create(asker, Path(folder), tokens, ratio) for ratio in (1, *ratios)])
            await asker.client.drain("decode-0", undo=True)
            for link in (None, *links):
                await _first_tokens(asker, contexts, link)
            await asker.reset("prefill-0", evict=False)
            rounds = [[await _tpot_s(asker, context) for context in contexts] for _ in range(ROUNDS)]
    for served, times in zip(contexts.values(), zip(*rounds, strict=True), strict=True):
        served.tpot_s = median(times)
    results.add(Serving(subject, list(contexts.values())))


async def _create(asker: Asker, state_dir: Path, tokens: list[int], ratio: int) -> tuple[str, Served]:
    """Create a context on the prefill worker, and count what its pool and its disk cache gain."""
    pool_before, disk_before = await _stored_bytes(asker, state_dir)
    started = time.monotonic()
    context = await asker.client.create_context(tokens, compact=None if ratio == 1 else ratio)
    seconds = time.monotonic() - started
    pool, disk = await _stored_bytes(asker, state_dir)
    print(f"Created {ratio}x, which reports {context.state_bytes:,} bytes", file=sys.stderr)
    return context.id, Served(ratio, seconds, pool - pool_before, disk - disk_before)


async def _stored_bytes(asker: Asker, state_dir: Path) -> tuple[int, int]:
    """Return the bytes in the workers' pools and on disk, once the disk cache has stopped growing."""
    before, disk = -1, 0
    while disk != before:
        await asyncio.sleep(DISK_SETTLE_S)
        before, disk = disk, sum(file.stat().st_size for file in state_dir.glob("cache/*/??/*"))
    blocks = sum(worker.blocks_cached + worker.blocks_held for worker in (await asker.client.status()).workers)
    return blocks * BLOCK_TOKENS * asker.kv_bytes_per_token, disk


async def _first_tokens(asker: Asker, contexts: dict[str, Served], link: float | None) -> None:
    """Ask the decode worker, which has nothing cached and must get the context from the prefill worker."""
    await asker.reset("prefill-0", evict=False, link_bytes_per_s=link)
    runs = defaultdict(list)
    for _ in range(ROUNDS):
        for setting, options in SETTINGS.items():
            for context in contexts:
                runs[context, setting].append(await _first_token(asker, options | {"context": context}))
    for (context, setting), timed in runs.items():
        contexts[context].first_tokens.append(FirstToken(link, setting, *sorted(timed)[ROUNDS // 2]))


async def _first_token(asker: Asker, options: Options) -> tuple[float, int]:
    """Return the TTFT, and the bytes on the wire."""
    while any(worker.blocks_held for worker in (await asker.client.status()).workers):
        await asyncio.sleep(0.1)  # The last request's transfer must have left the link.
    await asker.reset("decode-0")
    started = time.monotonic()
    answer = await asker.client.generate(question(), **options | {"max_tokens": 1, "route": "local"})
    return time.monotonic() - started, answer.report.wire_bytes


async def _tpot_s(asker: Asker, context: str) -> float:
    answer = asker.client.stream(
        question(), context=context, max_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0, route="local"
    )
    arrivals = [time.monotonic() async for chunk in answer for _ in chunk.token_ids]
    return (arrivals[-1] - arrivals[0]) / (ANSWER_TOKENS - 1)
