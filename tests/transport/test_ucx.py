"""UCX is set up once in a process, from its environment, so each case has a process of its own."""

import asyncio
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kvrelay.errors import LinkError
from kvrelay.transport.buffers import HostBuffer
from kvrelay.transport.pipe import StampedPipe
from kvrelay.transport.ucx import Ucx
from tests.support import tiny
from tests.support.clusters import SPLIT, local_cluster, pages_of
from tests.support.daemons import run_on_daemon_thread
from tests.support.updates import assert_updates_spread
from tests.support.writes import never_pack


@pytest.mark.skipif(not find_spec("ucxx"), reason="ucxx is for Linux only")
@pytest.mark.parametrize(("allowed", "chosen"), [("tcp", "ucx/tcp"), (None, "ucx/posix")])
@pytest.mark.slow_after(1)
def test_ucx_carries_kv_cache_and_weights_names_its_transport_and_lets_the_process_exit(
    tiny_folder, later, allowed, chosen
):
    command = [sys.executable, "-m", "tests.transport.test_ucx", tiny_folder, *later]
    variables = os.environ | ({"UCX_TLS": allowed} if allowed else {})
    child = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stdout.split()) == (0, [chosen] * 3), child.stderr


def test_ucx_refuses_a_thread_on_which_it_would_keep_the_process_alive():
    with pytest.raises(RuntimeError, match="daemon thread"):
        Ucx("127.0.0.1")


async def check_hand_off(ucx, folder, **settings):
    prompt = tiny.prompt(600, "ucx")
    async with local_cluster(folder, dtype="bfloat16", ucx=ucx, **settings) as cluster:
        report = (await cluster.client.generate(prompt, max_tokens=2, **SPLIT)).report
        assert report.tokens.kv == 600
        assert pages_of(cluster.workers["decode-0"], prompt) == pages_of(cluster.workers["prefill-0"], prompt)
        print(report.transport)


async def check_faults(ucx):
    sender, receiver = await ucx.pipe(ucx.address, 7), StampedPipe(await ucx.pipe(ucx.address, 7))
    short = asyncio.create_task(sender.send(torch.ones(50_000, dtype=torch.uint8)))
    with pytest.raises(LinkError, match="arrived short"):
        await receiver.receive(HostBuffer(100_000), 100_000)
    await short

    await sender.send_all([torch.ones(50, dtype=torch.uint8)])
    unanswered = asyncio.create_task(receiver.unstamped.receive_all([torch.zeros(100, dtype=torch.uint8)]))
    await asyncio.sleep(0.05)
    receiver.close()
    with pytest.raises(LinkError):
        await unanswered
    sender.close()


def check_shared_memory_is_private():
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    assert not [mode for _, _, mode, _, creator, *_ in segments if int(creator) == os.getpid() and int(mode, 8) & 0o77]
    files = [file for file in Path("/proc/self/fd").iterdir() if "ucx_shm" in str(file.resolve())]
    assert not [file for file in files if file.stat().st_mode & 0o77]


async def check_all(folder, *later):
    ucx = Ucx("127.0.0.1")
    await check_hand_off(ucx, folder)
    with pytest.MonkeyPatch.context() as monkeypatch:
        never_pack(monkeypatch)
        await check_hand_off(ucx, folder)
        await check_hand_off(ucx, folder, kv_cache_dtype="fp8")
    await assert_updates_spread(folder, later, ucx)
    check_shared_memory_is_private()
    await check_faults(ucx)


if __name__ == "__main__":
    run_on_daemon_thread(check_all(*map(Path, sys.argv[1:])))
