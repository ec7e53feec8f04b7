"""Gives a whole process over to one worker."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import torch

from kvrelay.cluster.cores import pin
from kvrelay.cluster.loading import Share, load_engine
from kvrelay.cluster.messages import WorkerInfo
from kvrelay.cluster.worker import Worker, use_threads
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.transport.ucx import open_ucx

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def start_worker(name: str, role: Role, settings: Settings, share: Share, host: str) -> tuple[Worker, WorkerInfo]:
    pin(share.cores)
    torch.set_num_threads(max(1, len(share.cores)))
    worker = Worker(name, role, load_engine(settings, share), share.cores, settings.link_limit)

    async def start() -> WorkerInfo:
        info = await worker.start(host, open_ucx(host) if settings.transport == "auto" else None)
        worker.stepping.add_done_callback(_exit_with_engine)
        return info

    info = run_on_lasting_loop(start())
    gc.freeze()  # or each full collection walks all of torch and transformers, and stalls the streams
    return worker, info


def run_on_lasting_loop(work: Coroutine[Any, Any, Result]) -> Result:
    """Run it on a new event loop, which goes on afterwards. Its thread is a daemon, as UCX needs."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        # This thread only copies pages. With a thread pool of its own, it would fight the compute thread's.
        use_threads(1)
        loop.run_forever()

    threading.Thread(target=run, name="worker", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def _exit_with_engine(stepping: "asyncio.Task[None]") -> None:
    """A worker without an engine would accept jobs and never answer them."""
    log.critical("The engine stopped", exc_info=stepping.exception())
    os._exit(1)
