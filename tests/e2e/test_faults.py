"""Requests survive signals to real workers, which Ray then restarts."""

import asyncio
import os
import signal

import psutil
import pytest

from kvrelay import AsyncClient
from kvrelay.bench.server import ONE_TOKEN_A_STEP, running_server
from tests.support import tiny
from tests.support.clusters import SPLIT, assert_clean, eventually, rest_of, until_ready
from tests.support.engines import reference

pytestmark = pytest.mark.slow

ANSWER_TOKENS = 500
SAMPLED = {"temperature": 1.0, "seed": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a model deep enough that a stream, or a KV transfer at the link's limit, can be interrupted."""
    return tiny.save(tiny.random_model(num_hidden_layers=24), tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def server(folder):
    with running_server(
        str(folder), ["--device=cpu", "--dtype=float32", "--link-limit=10Mbit", ONE_TOKEN_A_STEP]
    ) as server:
        yield server


@pytest.fixture
async def client(server):
    async with AsyncClient(server.address) as client:
        await until_ready(client)
        yield client
        await until_ready(client)
        await assert_clean(client)
        report = (await client.generate(tiny.prompt(20, os.urandom(8)), max_tokens=2, **SPLIT)).report
        assert report.tokens.kv == 20 and report.transport.startswith("ucx/")


async def interrupted(client, folder, name, moment, number):
    """Signal a worker during a request, and check the tokens. Return the worker's process and the report."""
    prompt = tiny.prompt(400 if moment == "transfer" else 20, (name, moment, number))
    [worker] = [psutil.Process(worker.pid) for worker in (await client.status()).workers if worker.id == name]
    route = "stay" if (name, moment) == ("prefill-0", "stream") else "remote"
    chunks = client.stream(prompt, max_tokens=ANSWER_TOKENS, **SPLIT | SAMPLED | {"route": route})
    early = (await anext(chunks)).token_ids if moment == "stream" else ()
    chunk = await anext(chunks)
    worker.send_signal(number)
    late, report = await rest_of(chunks, chunk)
    assert early + late == await asyncio.to_thread(reference, folder, prompt, max_tokens=ANSWER_TOKENS, **SAMPLED)
    assert report.decode_worker != name
    assert report.recoveries == ((name, moment) != ("prefill-0", "transfer"))
    return worker, report


@pytest.mark.parametrize("moment", ["transfer", "stream"])
@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_killed_worker_loses_no_token_and_is_restarted(client, folder, name, moment):
    before = {worker.id: worker.pid for worker in (await client.status()).workers}
    _, report = await interrupted(client, folder, name, moment, signal.SIGKILL)
    assert report.recoveries or report.tokens.computed
    await until_ready(client)
    assert [worker.id for worker in (await client.status()).workers if worker.pid != before[worker.id]] == [name]


@pytest.mark.parametrize("moment", ["transfer", "stream"])
@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_paused_worker_loses_no_token_and_rejoins_when_it_wakes(client, folder, name, moment):
    worker, report = await interrupted(client, folder, name, moment, signal.SIGSTOP)
    worker.resume()
    assert f"{name} stopped answering" in report.reason
    await until_ready(client)
    assert worker.pid in [worker.pid for worker in (await client.status()).workers]


async def test_sigterm_moves_a_workers_requests_before_it_goes(client, folder):
    worker, report = await interrupted(client, folder, "decode-0", "stream", signal.SIGTERM)
    assert "decode-0 was drained" in report.reason
    await eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, "it ended")
