"""Runs a weight update: one worker receives and checks the weights, the others copy them, and new requests switch."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from kvrelay.errors import UnavailableError, invalid
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.gateway import QUERY_TIMEOUT_S, Gateway
from kvrelay.gateway.weights.deployed import record_update
from kvrelay.gateway.weights.versions import WEIGHTS_TIMEOUT_S
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.messages import CheckpointChunk, QueryResult, WeightsRelease, WeightTransferStats, short_version
from kvrelay.results import WeightsUpdate

CHUNK_TIMEOUT_S = 300.0


async def update_weights(
    gateway: Gateway, chunks: AsyncIterator[CheckpointChunk], store: StoreClient | None
) -> WeightsUpdate:
    """Run an update. A failure or cancellation before the switch changes nothing. A detached service has a `store`."""
    registry = gateway.registry
    upload = secrets.token_hex(8)
    began_at = time.monotonic()
    # Every gateway picks the same worker, so that concurrent updates queue there.
    first = next((worker for worker in gateway.workers.values() if worker.available), None)
    if first is None:
        raise UnavailableError("no worker is in service")
    try:
        size = await _upload(first, upload, chunks)
        version = (await _call(first, partial(messages.LoadUpload, upload=upload))).version
        with gateway.versions.pinned(version):
            transfers = await _load_everywhere(gateway, version)
            if not (workers := registry.serving(version)):
                raise UnavailableError("every worker that had the new weights was lost")
            if version != registry.release.version:
                registry.switch_to(WeightsRelease(registry.release.number + 1, version))
                gateway.versions.send_needed_versions()
    except UnavailableError as error:
        raise UnavailableError(f"the weights were not updated: {error}") from None
    finally:
        first.send(messages.Free(upload))
    await asyncio.shield(_persist(gateway, workers, store))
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


async def _persist(gateway: Gateway, workers: list[WorkerClient], store: StoreClient | None) -> None:
    # Commands are handled in order, so a worker that replies has recorded the switch and told the other gateways.
    await asyncio.gather(*(worker.query(messages.GetStatus, QUERY_TIMEOUT_S) for worker in workers))
    if store and (first := gateway.registry.first):
        try:
            await store.call(record_update, first.identity.weights, gateway.registry.release)
        except UnavailableError as error:
            problem = "the new weights are being served, but a restart would not go on with them"
            raise UnavailableError(f"{problem}; repeat the update: {error}") from None


async def _upload(first: WorkerClient, upload: str, chunks: AsyncIterator[CheckpointChunk]) -> int:
    size = 0
    while True:
        try:
            chunk = await asyncio.wait_for(anext(chunks, None), CHUNK_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"the caller sent nothing for {CHUNK_TIMEOUT_S:g} s") from None
        if chunk is None:
            raise invalid("last", "was never set, so the checkpoint may be incomplete")
        await _call(first, partial(messages.PutWeights, upload=upload, chunk=chunk))
        size += len(chunk.data)
        if chunk.last:
            return size


async def _call(worker: WorkerClient, make_query: Callable[[str], messages.ToWorker]) -> QueryResult:
    reply = await worker.query(make_query, WEIGHTS_TIMEOUT_S)
    if reply and reply.refused:
        raise invalid("weights", str(reply.problem))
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
