"""The Ray actor around a worker. Ray places and watches it; requests and state go around Ray."""

import asyncio
import gc
import logging
import os
import threading
from dataclasses import dataclass

import ray
import torch

from kvrelay.cluster.cores import pin, usable_cores
from kvrelay.cluster.loading import Share, load_engine
from kvrelay.cluster.messages import WorkerInfo
from kvrelay.cluster.worker import Worker
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.transport.ucx import open_ucx

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """Where Ray put an actor."""

    node_id: str
    cores: list[int]
    has_cuda: bool


class WorkerActor:
    def __init__(self, name: str, role: Role, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        logging.basicConfig(format=f"{name}: %(message)s")
        self._name = name
        self._role: Role = role

    def site(self) -> Site:
        return Site(ray.get_runtime_context().get_node_id(), usable_cores(), torch.cuda.is_available())

    def start(self, settings: Settings, share: Share) -> WorkerInfo:
        pin(share.cores)
        torch.set_num_threads(max(1, len(share.cores)))
        self._worker = Worker(self._name, self._role, load_engine(settings, share), share.cores)
        # A loop of our own on a daemon thread, as UCX needs.
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="worker", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(self._serve(settings), loop).result()

    async def _serve(self, settings: Settings) -> WorkerInfo:
        # This thread only copies pages. Left with a thread pool of its own, it would fight the compute thread's.
        torch.get_num_threads()  # makes torch set this thread up now; later, that would undo the next line
        torch.set_num_threads(1)
        host = ray.util.get_node_ip_address()
        info = await self._worker.start(host, open_ucx(host) if settings.transport == "auto" else None)
        self._worker.stepping.add_done_callback(_exit_with_engine)
        gc.freeze()  # or each full collection walks all of torch and transformers, and stalls the streams
        return info


def _exit_with_engine(stepping: "asyncio.Task[None]") -> None:
    """A worker without an engine would accept jobs and never answer them."""
    log.critical("The engine stopped", exc_info=stepping.exception())
    os._exit(1)
