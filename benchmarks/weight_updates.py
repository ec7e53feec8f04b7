"""Measures how a weight update slows running streams, and how fast the weights move between workers."""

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

from kvrelay.bench.server import ONE_TOKEN_A_STEP, SMALL_MODEL, running_server
from kvrelay.client import AsyncClient
from kvrelay.models.hub import SINGLE_FILE, locate
from kvrelay.tables import print_table

ROUNDS = 3
STREAMS = 4
PROMPT_TOKENS = 32
ANSWER_TOKENS = 128
SETTLING_S = 4.0


class Load:
    """Runs streams back to back, and records each ITL and TTFT as (when it ended, how long it took)."""

    def __init__(self, client: AsyncClient) -> None:
        self.itls: list[tuple[float, float]] = []
        self.ttfts: list[tuple[float, float]] = []
        self._client = client

    async def keep_streaming(self, seed: int) -> None:
        rng = random.Random(seed)
        while True:
            prompt = rng.choices(range(9999), k=PROMPT_TOKENS)
            length = rng.randint(ANSWER_TOKENS // 2, ANSWER_TOKENS)
            samples = self.ttfts
            last_at = time.monotonic()
            async for _ in self._client.stream(prompt, max_tokens=length, ignore_eos=True, route="remote"):
                now = time.monotonic()
                samples.append((now, now - last_at))
                samples = self.itls
                last_at = now

    def between(self, start: float, end: float) -> tuple[float, float, float]:
        """Return the median ITL, the longest ITL and the longest TTFT in this interval."""
        itls, ttfts = ([s for at, s in samples if start <= at <= end] for samples in (self.itls, self.ttfts))
        return median(itls), max(itls), max(ttfts, default=0.0)


def write_changed_checkpoint(source: Path, folder: Path, number: int) -> Path:
    tensors = load_file(source / SINGLE_FILE)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (1 + number / 64)
    save_file(tensors, folder / "next")
    shutil.move(folder / "next", folder / SINGLE_FILE)
    return folder


async def measure(address: str, scratch: Path) -> None:
    source = locate(SMALL_MODEL)
    numbers = itertools.count(1)

    async def checkpoint() -> Path:
        return await asyncio.to_thread(write_changed_checkpoint, source, scratch, next(numbers))

    async with AsyncClient(address) as client, asyncio.TaskGroup() as tasks:
        workers = [psutil.Process(worker.pid) for worker in (await client.status()).workers]
        before = [worker.memory_info().rss >> 20 for worker in workers]
        idle = [await client.update_weights(await checkpoint()) for _ in range(ROUNDS)]
        load = Load(client)
        loaded, quiet, busy = [], [], []
        streams = [tasks.create_task(load.keep_streaming(seed)) for seed in range(STREAMS)]
        for _ in range(ROUNDS):
            folder = await checkpoint()
            await asyncio.sleep(SETTLING_S)
            quiet_at = time.monotonic()
            await asyncio.sleep(2 * SETTLING_S)
            began_at = time.monotonic()
            quiet.append(load.between(quiet_at, began_at))
            loaded.append(await client.update_weights(folder))
            await asyncio.sleep(SETTLING_S)  # Both versions are decoding now.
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
        ("ms", "median ITL", "longest ITL", "longest TTFT"),
        (
            (name, *(f"{1000 * median(column):.0f}" for column in zip(*runs, strict=True)))
            for name, runs in (("no update", quiet), ("an update", busy))
        ),
    )
    print(f"The workers' memory went from {before} to {after} MiB over {2 * ROUNDS} updates")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(dir=Path.home()) as state,  # /tmp may be in memory.
        running_server(SMALL_MODEL, ["--device=cpu", ONE_TOKEN_A_STEP, f"--state-dir={state}"]) as server,
    ):
        asyncio.run(measure(server.address, Path(state)))
