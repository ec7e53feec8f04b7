"""Runs a weight update: one worker receives and checks the weights, the others copy them, and new requests switch."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from kvrelay.errors import UnavailableError, invalid
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.gateway import QUERY_TIMEOUT_S, Gateway
from kvrelay.gateway.weights.deployed import record_update
from kvrelay.gateway.weights.versions import WEIGHTS_TIMEOUT_S
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.models.lora.files import is_adapter
from kvrelay.protocol import messages
from kvrelay.protocol.messages import CheckpointChunk, QueryResult, WeightsRelease, WeightTransferStats, short_version
from kvrelay.results import WeightsUpdate

Release = TypeVar("Release")

CHUNK_TIMEOUT_S = 300.0


class Distributed(NamedTuple):
    version: str
    size_bytes: int
    transfers: list[WeightTransferStats]


async def update_weights(
    gateway: Gateway, chunks: AsyncIterator[CheckpointChunk], store: StoreClient | None
) -> WeightsUpdate:
    """Run an update. A failure or cancellation before the switch changes nothing. A detached service has a `store`."""
    registry = gateway.registry
    began_at = time.monotonic()
    async with distributed(gateway, secrets.token_hex(8), chunks, "the weights were not updated") as loaded:
        version, size, transfers = loaded
        if version != registry.release.version:
            registry.switch_to(WeightsRelease(registry.release.number + 1, version))
            gateway.versions.send_needed_versions()
    await asyncio.shield(persist(gateway, store, record_update, registry.release))
    slowest = min(transfers, key=lambda transfer: transfer.bytes_per_s, default=None)
    return WeightsUpdate(
        weights_version=short_version(version),
        size_bytes=size,
        seconds=time.monotonic() - began_at,
        workers=tuple(
            worker.id for worker in gateway.workers.values() if worker.healthy and worker.has_loaded(version)
        ),
        transport=slowest.transport if slowest else None,
        bytes_per_s=slowest.bytes_per_s if slowest else None,
    )


def first_worker(gateway: Gateway) -> WorkerClient:
    """Every gateway picks the same worker, so that concurrent changes queue there."""
    first = next((worker for worker in gateway.workers.values() if worker.available), None)
    if first is None:
        raise UnavailableError("no worker is in service")
    return first


@asynccontextmanager
async def distributed(
    gateway: Gateway, upload: str, chunks: AsyncIterator[CheckpointChunk], failure: str
) -> AsyncIterator[Distributed]:
    """Load an upload on every worker that is up, and keep it there until the block ends. `failure` starts an error."""
    first, field = first_worker(gateway), "adapter" if is_adapter(upload) else "weights"
    try:
        size = await _upload(first, upload, chunks, field)
        version = (await _call(first, partial(messages.LoadUpload, upload=upload), field)).version
        with gateway.versions.pinned(version):
            transfers = await _load_everywhere(gateway, version)
            if not gateway.registry.serving(version):
                raise UnavailableError(f"every worker that had the new {field} was lost")
            yield Distributed(version, size, transfers)
    except UnavailableError as error:
        raise UnavailableError(f"{failure}: {error}") from None
    finally:
        first.send(messages.Free(upload))


async def persist(
    gateway: Gateway, store: StoreClient | None, record: Callable[[ContextStore, str, Release], None], release: Release
) -> None:
    """Return once the workers, and a detached service's store, have recorded a switch."""
    # Commands are handled in order, so a worker that replies has recorded the switch and told the other gateways.
    workers = [worker for worker in gateway.workers.values() if worker.available]
    await asyncio.gather(*(worker.query(messages.GetStatus, QUERY_TIMEOUT_S) for worker in workers))
    if store and (first := gateway.registry.first):
        try:
            await store.call(record, first.identity.weights, release)
        except UnavailableError as error:
            problem = "the change is in force, but a restart would not go on with it"
            raise UnavailableError(f"{problem}; repeat the call: {error}") from None


async def _upload(first: WorkerClient, upload: str, chunks: AsyncIterator[CheckpointChunk], field: str) -> int:
    size = 0
    while True:
        try:
            chunk = await asyncio.wait_for(anext(chunks, None), CHUNK_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"the caller sent nothing for {CHUNK_TIMEOUT_S:g} s") from None
        if chunk is None:
            raise invalid("last", "was never set, so the upload may be incomplete")
        await _call(first, partial(messages.PutWeights, upload=upload, chunk=chunk), field)
        size += len(chunk.data)
        if chunk.last:
            return size


async def _call(worker: WorkerClient, make_query: Callable[[str], messages.ToWorker], field: str) -> QueryResult:
    reply = await worker.query(make_query, WEIGHTS_TIMEOUT_S)
    if reply and reply.refused:
        raise invalid(field, str(reply.problem))
    return worker.checked(reply)


async def _load_everywhere(gateway: Gateway, version: str) -> list[WeightTransferStats]:
    """Load a version on every worker. A lost worker catches up later, but a healthy one's failure ends the update."""

    async def load_on(worker: WorkerClient) -> WeightTransferStats | None:
        try:
            return await gateway.versions.load_on(worker, version)
        except UnavailableError:
            if worker.healthy:
                raise
            return None

    tasks = [asyncio.create_task(load_on(worker)) for worker in gateway.workers.values() if worker.healthy]
    try:
        return list(filter(None, await asyncio.gather(*tasks)))
    finally:
        for task in tasks:
            task.cancel()
