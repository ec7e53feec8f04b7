"""The entry point of a benchmark's child process. It prints lines of JSON, and exits when its stdin closes."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

from kvrelay.bench.hosts import ERROR_PREFIX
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
"""These are SmolLM2-135M's pages, of 12 KiB each. Small pages are the hard case for a paged transfer."""


def worker(secret: bytes, host: str, cores: list[int], role: Role, settings: dict[str, Any], one_host: bool) -> object:
    """Unless it is on `one_host` with the other, a worker stands for a host of its own, and shares nothing."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    resources = ResourceShare(
        device, tuple(cores), psutil.virtual_memory().total // 2, gpu_fraction=0.5, has_neighbours=one_host
    )
    if folder := settings.get("state_dir"):
        settings["state_dir"] = Path(folder)
    settings.setdefault("speculation", "off")  # The benchmarks repeat their requests, and time single steps.
    running = start_worker(f"{role}-0", role, Settings.model_construct(**settings), resources, host, secret)
    _print_json(running.info)
    return running


def link_end(
    secret: bytes,
    host: str,
    cores: list[int],
    sizes: list[int],
    use_ucx: bool,
    shares_pool: bool,
    required: Requirement | None,
    source: dict[str, Any] | None,
) -> object:
    """Run one end of a speed test: the receiver if `source` is given, and otherwise the source."""
    pin(cores)

    async def run() -> SpeedTest:
        test = SpeedTest(SMALL_PAGES, max(sizes), RateLimiter(), secret, shares_pool)
        ucx = open_ucx(host, required) if use_ucx else None
        if source is None:
            _print_json(await test.offer("source", host, ucx))
            return test
        await test.connect("receiver", host, ucx, msgspec.convert(source, Peer))
        for size in sizes:
            _print_json({"results": await test.measure(size)})
        return test

    return run_on_background_loop(run())


def _print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    secret = bytes.fromhex(sys.stdin.readline())
    parent_watcher = threading.Thread(target=_exit_with_parent)
    parent_watcher.start()
    try:
        entry_points: dict[str, Any] = {"worker": worker, "link_end": link_end}
        kept_alive = entry_points[sys.argv[1]](secret, **json.loads(sys.argv[2]))
        parent_watcher.join()
    except (KvrelayError, LinkError) as error:
        print(ERROR_PREFIX + " ".join(str(error).split()), flush=True)
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
