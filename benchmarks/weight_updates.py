"""What a weight update costs running streams, and how fast the weights travel."""

import asyncio
import itertools
import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from safetensors.torch import load_file, save_file

from kvrelay.bench.server import SMALL_MODEL, running_server
from kvrelay.client import AsyncClient
from kvrelay.models.hub import SINGLE_FILE, locate
from kvrelay.tables import print_table

ROUNDS, STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = 5, 4, 32, 128
SETTLING_S = 4.0


class Load:
    """Streams that each start again as they end."""

    def __init__(self, client: AsyncClient) -> None:
        self.gaps: list[tuple[float, float]] = []
        """When each ended and how long it took, as for `waits`, which are for first tokens."""
        self.waits: list[tuple[float, float]] = []
        self._client = client

    async def keep_streaming(self, seed: int) -> None:
        chance = random.Random(seed)
        while True:
            last_at, prompt = time.monotonic(), chance.choices(range(9999), k=PROMPT_TOKENS)
            length, kind = chance.randint(ANSWER_TOKENS // 2, ANSWER_TOKENS), self.waits
            async for _ in self._client.stream(prompt, max_tokens=length, ignore_eos=True, route="remote"):
                kind.append((now := time.monotonic(), now - last_at))
                last_at, kind = now, self.gaps

    def between(self, start: float, end: float) -> tuple[float, float, float]:
        """The median and longest gap, and the longest wait for a first token."""
        gaps, waits = ([s for at, s in kind if start <= at <= end] for kind in (self.gaps, self.waits))
        return median(gaps), max(gaps), max(waits, default=0.0)


def nudged(source: Path, folder: Path, number: int) -> Path:
    tensors = load_file(source / SINGLE_FILE)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (1 + number / 64)
    save_file(tensors, folder / "next")
    shutil.move(folder / "next", folder / SINGLE_FILE)
    return folder


async def measure(address: str, scratch: Path) -> None:
    source, numbers = locate(SMALL_MODEL), itertools.count(1)

    async def checkpoint() -> Path:
        return await asyncio.to_thread(nudged, source, scratch, next(numbers))

    async with AsyncClient(address) as client, asyncio.TaskGroup() as tasks:
        workers = [psutil.Process(worker.pid) for worker in (await client.status()).workers]
        before = [worker.memory_info().rss >> 20 for worker in workers]
        idle = [await client.update_weights(await checkpoint()) for _ in range(ROUNDS)]
        load, loaded, quiet, busy = Load(client), [], [], []
        streams = [tasks.create_task(load.keep_streaming(seed)) for seed in range(STREAMS)]
        for _ in range(ROUNDS):
            folder = await checkpoint()
            await asyncio.sleep(SETTLING_S)
            quiet_at = time.monotonic()
            await asyncio.sleep(2 * SETTLING_S)
            quiet.append(load.between(quiet_at, began_at := time.monotonic()))
            loaded.append(await client.update_weights(folder))
            await asyncio.sleep(SETTLING_S)  # both versions are decoding
            busy.append(load.between(began_at, time.monotonic()))
        for stream in streams:
            stream.cancel()
        await asyncio.sleep(SETTLING_S)
        after = [worker.memory_info().rss >> 20 for worker in workers]

    print_table(
        (f"{idle[0].size_bytes / 1e6:.0f} MB", "whole update, s", f"between workers over {idle[0].transport}, GB/s"),
        (
            (name, f"{median(u.seconds for u in runs):.1f}", f"{median(u.bytes_per_s or 0 for u in runs) / 1e9:.2f}")
            for name, runs in (("idle", idle), (f"beside {STREAMS} streams", loaded))
        ),
    )
    print_table(
        ("ms", "median gap", "longest gap", "longest wait for a first token"),
        (
            (name, *(f"{1000 * median(column):.0f}" for column in zip(*runs, strict=True)))
            for name, runs in (("no update", quiet), ("an update", busy))
        ),
    )
    print(f"The workers' memory went from {before} to {after} MiB over {2 * ROUNDS} updates")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(dir=Path.home()) as state,  # /tmp may be memory
        running_server(SMALL_MODEL, ["--device=cpu", f"--state-dir={state}"]) as server,
    ):
        asyncio.run(measure(server.address, Path(state)))
