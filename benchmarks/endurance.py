"""What the processes hold over thousands of hand-offs, and what comes of ten times more requests than fit."""

import asyncio
import random
import time
from statistics import median

import psutil

from kvrelay.bench.server import Server, running_server
from kvrelay.client import AsyncClient
from kvrelay.errors import OverloadedError
from kvrelay.results import RestoreMethod
from kvrelay.tables import print_table

MODEL = "distilbert/distilgpt2"
BATCHES, BATCH, CLIENTS = 6, 1000, 8
MAX_REQUESTS, OVERLOAD, OVERLOAD_S = 32, 10, 20
WAYS: tuple[RestoreMethod, ...] = ("kv", "hidden")


class Load:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._random = random.Random(0)

    async def hand_off(self) -> None:
        chance = self._random
        prompt, way = chance.choices(range(9999), k=chance.randrange(8, 64)), chance.choice(WAYS)
        answer = await self._client.generate(prompt, max_tokens=4, ignore_eos=True, route="remote", restore=way)
        assert answer.report.wire_bytes and answer.usage.completion_tokens == 4, answer

    async def batch(self) -> float:
        """Its requests a second."""
        left, started = iter(range(BATCH)), time.monotonic()

        async def keep_asking() -> None:
            for _ in left:
                await self.hand_off()

        await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
        return BATCH / (time.monotonic() - started)

    async def overload(self, capacity: float) -> None:
        """Arrivals keep to their schedule, whatever the server does. Any error but a refusal ends the run."""
        waits: dict[bool, list[float]] = {True: [], False: []}

        async def ask() -> None:
            accepted, sent_at = True, time.monotonic()
            try:
                await self.hand_off()
            except OverloadedError:
                accepted = False
            waits[accepted].append(time.monotonic() - sent_at)

        rate, started = OVERLOAD * capacity, time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for number in range(round(rate * OVERLOAD_S)):
                await asyncio.sleep(started + number / rate - time.monotonic())
                requests.create_task(ask())
        rows = [
            ("finished" if accepted else "refused", str(len(s)), f"{median(s) * 1e3:.0f}", f"{max(s) * 1e3:.0f}")
            for accepted, s in waits.items()
        ]
        print_table((f"{rate:.0f} a second, against {capacity:.0f} served", "requests", "median ms", "longest"), rows)


def holdings(process: psutil.Process) -> str:
    return f"{process.memory_info().rss >> 20} / {process.num_fds()} / {process.num_threads()}"


async def measure(server: Server) -> None:
    async with AsyncClient(server.address) as client:
        processes = {"gateway": server.process.pid} | {w.id: w.pid for w in (await client.status()).workers}
        load, rows, rates = Load(client), [], []
        for number in range(1, BATCHES + 1):
            rates.append(await load.batch())
            rows.append((f"{number * BATCH:,}", *(holdings(psutil.Process(pid)) for pid in processes.values())))
        print_table(("MiB / files and sockets / threads, after", *processes), rows)
        await load.overload(median(rates))


if __name__ == "__main__":
    flags = ["--device=cpu", "--dtype=bfloat16", "--pool-tokens=4096", f"--max-requests={MAX_REQUESTS}"]
    with running_server(MODEL, flags) as running:
        asyncio.run(measure(running))
