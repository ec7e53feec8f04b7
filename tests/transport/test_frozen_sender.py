"""A real UCX sender is stopped in the middle of a write. Blocks are reused once a receive ends, so none may follow."""

import asyncio
import os
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest
import torch

from kvrelay.transport.ucx import Ucx
from tests.support.daemons import run_on_daemon_thread

SIZE, MESSAGES = 256 << 20, 8
COMMAND = [sys.executable, "-m", "tests.transport.test_frozen_sender"]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ucxx"), reason="ucxx is for Linux only")
def test_nothing_is_written_after_a_receive_has_ended():
    child = subprocess.run(COMMAND, env=os.environ | {"UCX_TLS": "tcp"}, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr


async def send(receiver_address):
    ucx = Ucx("127.0.0.1")
    pipes = {tag: await ucx.pipe(bytes.fromhex(receiver_address), tag) for tag in (1, 2)}
    print(ucx.address.hex(), flush=True)
    await pipes[2].send_all(torch.ones(SIZE, dtype=torch.uint8).chunk(MESSAGES))


async def receive():
    ucx = Ucx("127.0.0.1")
    with psutil.Popen([*COMMAND, ucx.address.hex()], stdout=subprocess.PIPE, text=True) as sender:
        try:
            # The two ends open their pipes in opposite orders, so aborting the endpoint does not stop the write.
            address = bytes.fromhex(sender.stdout.readline())
            pipes = {tag: await ucx.pipe(address, tag) for tag in (2, 1)}
            pool = torch.zeros(SIZE, dtype=torch.uint8)
            write = asyncio.create_task(pipes[2].receive_all(pool.chunk(MESSAGES)))
            while not pool[0]:
                await asyncio.sleep(0)
            sender.suspend()
            pipes[2].close()
            await asyncio.wait([write], timeout=0.5)
            if not write.done():
                sender.resume()
                await asyncio.wait([write])
            pool.zero_()
            sender.resume()
            await asyncio.sleep(1)
            assert not pool.any()
        finally:
            sender.kill()


if __name__ == "__main__":
    run_on_daemon_thread(send(*sys.argv[1:]) if sys.argv[1:] else receive())
