"""A thousand requests to four workers that are killed, paused and drained at random.

CHAOS_FAULTS and CHAOS_SEED vary it; `make test-chaos` is the long run.
"""

import asyncio
import contextlib
import os
import random
from collections import Counter

import psutil
import pytest

from kvrelay import InvalidRequestError, UnavailableError
from kvrelay.bench.server import running_server
from kvrelay.engine.engine import Engine
from tests.support import engines, tiny
from tests.support.clusters import SPLIT, assert_clean, until_ready

pytestmark = pytest.mark.slow

REQUESTS, CLIENTS = 1000, 12
FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 9)), int(os.environ.get("CHAOS_SEED", 0))


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = ["--prefill=2", "--decode=2", "--device=cpu", "--dtype=float32", "--pool-tokens=4096"]
    with running_server(str(tiny_folder), flags) as server:
        yield server


async def test_four_workers_on_one_host_are_all_linked_and_all_used(client):
    status = await client.status()
    assert [worker.state for worker in status.workers] == ["ready"] * 4 and len(status.links) == 4
    cores = [core for worker in status.workers for core in worker.cores]
    assert len(cores) == len(set(cores))
    requests = (client.generate(tiny.prompt(900, n), max_tokens=50, **SPLIT) for n in range(48))
    reports = [answer.report for answer in await asyncio.gather(*requests)]
    used = {name for report in reports for name in (report.prefill_worker, report.decode_worker)}
    assert used == {worker.id for worker in status.workers}
    assert len({(result.source, result.target) async for result in client.test_links([1000])}) == 6


def random_request(rng):
    prompt = tiny.prompt(rng.randrange(0, 200), rng.randrange(5)) + tiny.prompt(rng.randrange(1, 200), rng.random())
    sampling = {
        "max_tokens": rng.choice([1, 2, rng.randrange(3, 60), rng.randrange(60, 200)]),
        "temperature": rng.choice([0.0, 1.0]),
        "frequency_penalty": rng.choice([0.0, 0.5]),
        "seed": rng.randrange(1000),
    }
    routing = {
        "route": rng.choice(["auto", "auto", "remote", "remote", "local", "stay"]),
        "restore": rng.choice(["auto", "auto", "kv", "hidden"]),
    }
    return prompt, sampling, routing


def references(folder, requests):
    engine = Engine(engines.load(folder), 16_384)
    events = [engines.submit(engine, prompt, tenant=str(n), **how)[1] for n, (prompt, how, _) in enumerate(requests)]
    engines.finish(engine)
    return list(map(engines.tokens_of, events))


async def inject_fault(client, rng, kind):
    """Kill, pause or drain a random worker. Faults overlap, so sometimes no worker is ready."""
    victims = [worker for worker in (await client.status()).workers if worker.state == "ready"]
    if not victims:
        return
    victim, lasts_s = rng.choice(victims), rng.choice([0.5, 2, 6])
    with contextlib.suppress(psutil.NoSuchProcess, InvalidRequestError, UnavailableError):  # Another fault came first.
        if kind == "kill":
            psutil.Process(victim.pid).kill()
        elif kind == "pause":
            (process := psutil.Process(victim.pid)).suspend()
            await asyncio.sleep(lasts_s)
            process.resume()
        else:
            with contextlib.suppress(UnavailableError):
                await client.drain(victim.id)
            await asyncio.sleep(lasts_s)
            await undrain(client, victim.id)


async def undrain(client, name):
    while True:
        with contextlib.suppress(UnavailableError):
            return await client.drain(name, undo=True)
        await asyncio.sleep(0.5)


@pytest.mark.timeout(300 + 30 * FAULTS)
async def test_no_request_fails_or_differs_from_the_reference(client, tiny_folder):
    rng = random.Random(SEED)
    requests = [random_request(rng) for _ in range(REQUESTS)]
    expected = references(tiny_folder, requests)
    kinds = (["kill", "pause", "drain"] * FAULTS)[:FAULTS]
    faults = dict(zip(rng.sample(range(CLIENTS, REQUESTS), FAULTS), kinds, strict=True))
    queue, seen = iter(enumerate(requests)), Counter()

    async def keep_asking(client, tasks):
        for number, (prompt, sampling, routing) in queue:
            if number in faults:
                tasks.create_task(inject_fault(client, random.Random(f"{SEED}-{number}"), faults[number]))
            chunks = [chunk async for chunk in client.stream(prompt, ignore_eos=True, **sampling, **routing)]
            assert tuple(token for chunk in chunks for token in chunk.token_ids) == expected[number], chunks[-1].report
            seen.update(answers=1, recoveries=chunks[-1].report.recoveries, hand_offs=bool(chunks[-1].report.transport))

    async with asyncio.TaskGroup() as tasks:
        for _ in range(CLIENTS):
            tasks.create_task(keep_asking(client, tasks))
    await until_ready(client)
    await assert_clean(client)
    assert len((await client.status()).workers) == 4
    print(f"Seed {SEED}: {dict(Counter(kinds))}, {dict(seen)}")
    assert seen["answers"] == REQUESTS and seen["recoveries"] and seen["hand_offs"]
