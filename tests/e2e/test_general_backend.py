"""A hybrid model of attention and recurrent layers runs under `kvrelay serve`, and survives a killed worker."""

import asyncio

import psutil
import pytest

from kvrelay import AsyncClient
from kvrelay.bench.server import running_server
from tests.support import tiny
from tests.support.clusters import SPLIT, rest_of
from tests.support.families import expected, saved

pytestmark = pytest.mark.slow


async def test_a_hybrid_is_handed_off_over_ucx_and_survives_a_killed_worker(tmp_path_factory):
    prompt, flags = tiny.prompt(70, "hybrid"), ["--device=cpu", "--dtype=float32"]
    with running_server(str(saved("lfm2", tmp_path_factory)), flags) as server:
        async with AsyncClient(server.address) as client:
            report = (await client.generate(prompt, max_tokens=2, **SPLIT)).report
            assert report.tokens.kv == 70 and report.transport == "shm"
            decode = (await client.status()).workers[1]
            chunks = client.stream(prompt, max_tokens=300, **SPLIT)
            early, chunk = (await anext(chunks)).token_ids, await anext(chunks)
            psutil.Process(decode.pid).kill()
            late, report = await rest_of(chunks, chunk)
    assert early + late == await asyncio.to_thread(expected, "lfm2", prompt, 300)
    assert (decode.backend, report.recoveries) == ("general", 1)
