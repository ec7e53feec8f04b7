"""Contexts and the disk cache survive `kill -9` of a real server."""

import asyncio
import contextlib
import itertools
import os
import random

import psutil
import pytest

from kvrelay import AsyncClient, KvrelayError
from kvrelay.bench.server import running_server
from tests.support import tiny
from tests.support.clusters import GREEDY, tokens
from tests.support.engines import reference

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("CACHE_KILLS", "2"))
LOG = tiny.prompt(800, "log")


async def test_no_acknowledged_context_is_lost_and_no_kv_cache_is_wrong(multi_head_folder, tmp_path):
    """Each run also has a different hash seed, and must still find what the previous run wrote."""
    rng = random.Random(0)
    acknowledged = {}
    numbers = itertools.count()
    loaded = 0
    appended = [1]
    flags = ["--device=cpu", "--dtype=float32", "--pool-tokens=1024", "--disk-cache=1GiB", f"--state-dir={tmp_path}"]

    async def keep_creating(client, first):
        with contextlib.suppress(KvrelayError):
            while True:
                content = tiny.prompt(rng.randrange(20, 600), next(numbers))
                acknowledged[(await client.create_context(content)).id] = content
                first.set()

    async def keep_appending(client):
        with contextlib.suppress(KvrelayError):
            while appended[-1] < 50:
                appended.append((await client.append_context("log", LOG[16 * appended[-1] :][:16])).version)

    for run in range(KILLS + 1):
        with running_server(str(multi_head_folder), flags, env=os.environ | {"PYTHONHASHSEED": str(run)}) as server:
            async with AsyncClient(server.address) as client:
                assert {context.id for context in await client.list_contexts()} >= acknowledged.keys()
                log = await (client.get_context("log") if run else client.create_context(LOG[:16], name="log"))
                assert log.version - appended[-1] in (0, 1)
                appended.append(log.version)
                expected = reference(multi_head_folder, [*LOG[: 16 * log.version], 7], max_tokens=4)
                assert await tokens(client, [7], context="log", max_tokens=4) == expected
                names = list(acknowledged)
                for name in names[-12:] + names[:-12][::8]:
                    answer = await client.generate([7], context=name, max_tokens=4, restore="kv", **GREEDY)
                    assert answer.choices[0].token_ids == reference(
                        multi_head_folder, [*acknowledged[name], 7], max_tokens=4
                    )
                    loaded += answer.report.loaded.disk
                if run < KILLS:
                    processes, first = server.processes(), asyncio.Event()
                    creating = asyncio.gather(keep_appending(client), *(keep_creating(client, first) for _ in range(4)))
                    await first.wait()
                    await asyncio.sleep(rng.uniform(0.3, 1.5))
                    for process in processes:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                    await creating
                    psutil.wait_procs(processes, timeout=10)
    assert loaded
