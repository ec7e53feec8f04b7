"""The supervisor restarts a tensor-parallel worker, in real processes, when the forward pass of any rank fails."""

import contextlib
import os
import subprocess
import sys

import pytest

from kvrelay import AsyncClient, KvrelayError
from kvrelay.bench.server import READY
from kvrelay.cluster.runtime import NO_REPORTS, PRIVATE_CLUSTER
from tests.support.clusters import GREEDY, eventually
from tests.support.engines import reference

# This is `kvrelay serve`, except that a rank's forward pass raises once the folder holds a file named after its pid.
BREAKABLE_SERVER = """
import os
from kvrelay.cli.app import main
from kvrelay.cluster import worker_group

class Breakable(worker_group.WorkerActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        from kvrelay.models.decoder import Decoder
        forward = Decoder.forward

        def checked(*arguments):
            if str(os.getpid()) in os.listdir(os.environ["BROKEN_RANKS"]):
                raise RuntimeError("the device has failed")
            return forward(*arguments)

        Decoder.forward = checked

worker_group.WorkerActor = Breakable
main()
"""


@pytest.fixture
async def client(multi_head_folder, tmp_path):
    flags = ["--prefill=0", "--decode-tp=2", "--device=cpu", "--dtype=float32", "--grpc-port=0", "--http-port=0"]
    command = [sys.executable, "-c", BREAKABLE_SERVER, "serve", multi_head_folder, *flags]
    # The script imports Ray early, so it needs the private cluster's variables from the start.
    variables = os.environ | NO_REPORTS | PRIVATE_CLUSTER | {"BROKEN_RANKS": str(tmp_path)}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            async with AsyncClient(next(filter(None, map(READY.match, server.stdout)))[1]) as client:
                yield client
        finally:
            server.terminate()


@pytest.mark.slow
async def test_a_worker_is_restarted_whole_when_its_leader_or_a_follower_fails(client, multi_head_folder, tmp_path):
    async def ready_ranks():
        return [
            rank.pid for worker in (await client.status()).workers if worker.state == "ready" for rank in worker.ranks
        ]

    async def restarted():
        ranks = await ready_ranks()
        return len(ranks) == 2 and not set(ranks) & set(before)

    for rank in (0, 1):
        before = await ready_ranks()
        (tmp_path / str(before[rank])).touch()
        with contextlib.suppress(KvrelayError):  # There is no other worker for this request to move to.
            await client.generate([1, 2], max_tokens=2, timeout=5)
        await eventually(restarted, "both ranks had been replaced", 120)
    answer = await client.generate([1, 2], max_tokens=4, **GREEDY)
    assert answer.choices[0].token_ids == reference(multi_head_folder, [1, 2], max_tokens=4)
