"""Starts a worker, or one of its followers, as the only job of this process. The process exits when it ends."""

import asyncio
import gc
import hmac
import logging
import os
import threading
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.follower import Follower
from kvrelay.distributed.followers import Followers
from kvrelay.engine.cores import OWN_CORES
from kvrelay.engine.engine import Engine
from kvrelay.kernels.shared_memory import CAN_SHARE
from kvrelay.kernels.shared_weights import SharedWeights
from kvrelay.kernels.threads import use_threads
from kvrelay.models.decoder import Decoder
from kvrelay.models.reading import ProgressWatcher, Reading
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.transport.ucx import open_ucx
from kvrelay.worker.core_lending import CoreLender
from kvrelay.worker.cores import pin
from kvrelay.worker.loading import load_engine, load_shard, shares_pool, spare_bytes
from kvrelay.worker.resources import ResourceShare
from kvrelay.worker.worker import Worker, compute_thread

Result = TypeVar("Result")

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S = 10.0


def start_worker(
    name: str,
    role: Role,
    settings: Settings,
    share: ResourceShare,
    host: str,
    secret: bytes,
    addresses: Sequence[RankAddress] = (),
    spec: ModelSpec | None = None,
    on_progress: ProgressWatcher | None = None,
) -> Worker:
    """Without the model's `spec`, the worker imports transformers to read it."""
    pin(share.pinned_cores)
    required, group = settings.require_transport, _host_group(share, host, secret)
    # Tensor-parallel ranks wait for each other in every layer, so more cores for one of them would gain nothing.
    lender = _open_lender(group, share) if group and share.cores and not addresses else None

    def load(followers: Followers) -> Engine:
        use_threads(share.threads)
        shared_weights = SharedWeights(group) if group else None
        return load_engine(name, settings, share, followers, spec, shared_weights, lender or OWN_CORES, on_progress)

    async def start() -> Worker:
        # UCX opens first, so that an unmet --require-transport fails before the model has to load.
        ucx = open_ucx(host, required) if settings.transport == "auto" else None
        followers = await Followers.connect(addresses, host, secret)
        engine = await asyncio.to_thread(load, followers)
        state, spare = settings.state_folder, partial(spare_bytes, settings, share, engine)
        worker = Worker(
            name,
            role,
            engine,
            secret,
            state,
            share.pinned_cores,
            settings.link_limit,
            required,
            followers,
            spare,
            share.threads,
        )
        await worker.start(host, ucx, shares_pool(settings, share))
        followers.on_drain_request = partial(drain_and_exit, worker)
        worker.stepping.add_done_callback(_exit_with_engine)
        worker.watching.add_done_callback(_exit_with_engine)
        return worker

    worker = run_on_background_loop(start())
    if lender:
        lender.finish_start()
    gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls the streams.
    return worker


def start_follower(
    worker: str,
    ranks: TensorParallelGroup,
    settings: Settings,
    share: ResourceShare,
    host: str,
    secret: bytes,
    spec: ModelSpec | None = None,
) -> tuple[RankAddress, Callable[[], object]]:
    """Return the follower's address and a thread-safe function that drains its worker. The leader starts the load."""
    pin(share.pinned_cores)
    required, group = settings.require_transport, _host_group(share, host, secret)

    def load(*, reading: Reading) -> tuple[Decoder, int]:
        loaded = load_shard(settings, share, ranks, spec, SharedWeights(group) if group else None, reading)
        gc.freeze()
        return loaded

    async def start() -> tuple[RankAddress, Callable[[], object]]:
        ucx = open_ucx(host, required) if settings.transport == "auto" else None
        follower = Follower(worker, ranks, load, compute_thread(share.threads), secret, settings.link_limit, required)
        follower.ended.add_done_callback(lambda _: os._exit(1))
        address = await follower.start(host, ucx, shares_pool(settings, share))
        return address, partial(asyncio.get_running_loop().call_soon_threadsafe, follower.request_drain)

    return run_on_background_loop(start())


def drain_and_exit(worker: Worker) -> None:
    """Exit the process once the worker's requests have moved elsewhere. Any thread may call this."""
    drain = asyncio.wait_for(worker.drain(), DRAIN_TIMEOUT_S)
    asyncio.run_coroutine_threadsafe(drain, worker.stepping.get_loop()).add_done_callback(lambda _: os._exit(1))


def run_on_background_loop(work: Coroutine[Any, Any, Result]) -> Result:
    """Run `work` on a new event loop that keeps running afterwards, on a daemon thread as UCX requires."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        # This thread only copies pages. A torch thread pool of its own would compete with the compute thread's.
        use_threads(1)
        loop.run_forever()

    threading.Thread(target=run, name="worker", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def _host_group(share: ResourceShare, host: str, secret: bytes) -> str | None:
    """Return the name under which this cluster's CPU workers on a host share weights and cores, if they can."""
    if not (CAN_SHARE and share.has_neighbours and share.device == "cpu"):
        return None
    return hmac.digest(secret, b"host group " + host.encode(), "sha256").hex()[:16]


def _open_lender(group: str, share: ResourceShare) -> CoreLender | None:
    try:
        return CoreLender.on_host(group, share)
    except OSError as error:
        log.warning("This worker neither lends nor borrows cores: %s", error)
        return None


def _exit_with_engine(task: "asyncio.Task[None]") -> None:
    """Exit the process, because a worker without an engine would accept jobs and never answer them."""
    log.critical("The engine has stopped or hung", exc_info=task.exception())
    os._exit(1)
