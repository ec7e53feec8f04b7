"""Two-rank workers in Ray placement groups, linked by UCX, survive real signals to their ranks."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from kvrelay import AsyncClient
from kvrelay.bench.server import ONE_TOKEN_A_STEP, running_server
from tests.support import tiny
from tests.support.clusters import SPLIT, assert_clean, eventually, rest_of, until_ready
from tests.support.engines import reference

pytestmark = pytest.mark.slow

ANSWER_TOKENS = 300


@pytest.fixture(scope="module")
def server(multi_head_folder):
    flags = ["--device=cpu", "--dtype=float32", "--prefill-tp=2", "--decode-tp=2", "--link-limit=2Mbit"]
    with running_server(str(multi_head_folder), [*flags, ONE_TOKEN_A_STEP]) as server:
        yield server


async def pids(client):
    return {worker.id: [rank.pid for rank in worker.ranks] for worker in (await client.status()).workers}


@pytest.mark.parametrize(
    ("name", "rank", "number"),
    [("decode-0", 1, signal.SIGKILL), ("prefill-0", 0, signal.SIGKILL), ("decode-0", 1, signal.SIGTERM)],
)
async def test_a_lost_rank_loses_no_token_and_its_whole_worker_restarts(client, multi_head_folder, name, rank, number):
    before, prompt = await pids(client), tiny.prompt(400, (name, rank, number))
    chunks = client.stream(prompt, max_tokens=ANSWER_TOKENS, **SPLIT)
    # After the first token the KV cache is still in transit, and after the second the decode worker has it.
    early = (await anext(chunks)).token_ids if name == "decode-0" else ()
    chunk = await anext(chunks)
    psutil.Process(before[name][rank]).send_signal(number)
    late, report = await rest_of(chunks, chunk)
    assert early + late == await asyncio.to_thread(reference, multi_head_folder, prompt, max_tokens=ANSWER_TOKENS)
    assert report.decode_worker != name and report.recoveries == (name == "decode-0")

    await eventually(lambda: not any(map(psutil.pid_exists, before[name])), "both ranks had ended", 60)
    await until_ready(client)
    after = await pids(client)
    assert [worker for worker in before if before[worker] != after[worker]] == [name]
    await assert_clean(client)
    for method in ("kv", "hidden"):
        prompt = tiny.prompt(20, (method, name, number))
        answer = await client.generate(prompt, max_tokens=4, **SPLIT | {"restore": method})
        assert answer.choices[0].token_ids == reference(multi_head_folder, prompt, max_tokens=4)
        assert getattr(answer.report.tokens, method) == 20 and answer.report.transport.startswith("ucx/")


@pytest.fixture
async def client(server):
    async with AsyncClient(server.address) as client:
        await until_ready(client)
        yield client


def test_a_degree_that_does_not_fit_is_refused_before_ray_starts(tiny_folder):
    command = [
        sys.executable,
        "-m",
        "kvrelay",
        "serve",
        str(tiny_folder),
        "--prefill-tp=3",
        "--grpc-port=0",
        "--http-port=0",
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "these do: 1, 2, 4" in ended.stderr and "Starting Ray" not in ended.stderr
