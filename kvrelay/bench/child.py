"""What a benchmark's child processes do. Each prints lines of JSON, and lives until its standard input closes."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

from kvrelay.bench.hosts import PROBLEM
from kvrelay.cache.files import BlockBytes, BlockFiles, BlockLabel
from kvrelay.cache.pages import LayerState
from kvrelay.errors import KvrelayError, LinkError
from kvrelay.results import Requirement, Role
from kvrelay.settings import Settings
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.speedtest import SpeedTest
from kvrelay.transport.ucx import open_ucx
from kvrelay.transport.wire import Peer
from kvrelay.worker.cores import pin
from kvrelay.worker.process import run_on_background_loop, start_worker
from kvrelay.worker.resources import ResourceShare

SMALL_PAGES = [LayerState(heads=3, parts=2, width=64, dtype=torch.bfloat16)] * 30
"""Those of SmolLM2-135M, 12 KiB each. Larger pages are easier."""


def worker(secret: bytes, host: str, cores: list[int], role: Role, settings: dict[str, Any]) -> object:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    share = ResourceShare(device, tuple(cores), psutil.virtual_memory().total // 2, gpu_fraction=0.5)
    if rate := settings.pop("simulated_disk_bytes_per_s", None):
        _slow_the_disk(rate)
    if folder := settings.get("state_dir"):
        settings["state_dir"] = Path(folder)
    running = start_worker(f"{role}-0", role, Settings.model_construct(**settings), share, host, secret)
    _say(running.info)
    return running


def _slow_the_disk(bytes_per_s: float) -> None:
    read = BlockFiles.read

    def slowly(self: BlockFiles, label: BlockLabel, size: int) -> BlockBytes:
        time.sleep(size / bytes_per_s)
        return read(self, label, size)

    BlockFiles.read = slowly  # type: ignore[method-assign]


def link_end(
    secret: bytes,
    host: str,
    cores: list[int],
    sizes: list[int],
    use_ucx: bool,
    required: Requirement | None,
    source: dict[str, Any] | None,
) -> object:
    """The source, or with a `source` the receiver."""
    pin(cores)

    async def run() -> SpeedTest:
        test, ucx = (
            SpeedTest(SMALL_PAGES, max(sizes), RateLimiter(), secret),
            open_ucx(host, required) if use_ucx else None,
        )
        if source is None:
            _say(await test.offer("source", host, ucx))
            return test
        await test.connect("receiver", host, ucx, msgspec.convert(source, Peer))
        for size in sizes:
            for result in await test.measure(size):
                _say(result)
        return test

    return run_on_background_loop(run())


def _say(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    secret = bytes.fromhex(sys.stdin.readline())
    watch = threading.Thread(target=_exit_with_parent)
    watch.start()
    try:
        parts: dict[str, Any] = {"worker": worker, "link_end": link_end}
        kept_alive = parts[sys.argv[1]](secret, **json.loads(sys.argv[2]))
        watch.join()
    except (KvrelayError, LinkError) as error:
        print(PROBLEM + " ".join(str(error).split()), flush=True)
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
