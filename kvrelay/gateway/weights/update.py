"""One update: the weights go to one worker, which checks them, and from there to the others. Then requests switch."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial

from kvrelay.errors import UnavailableError, invalid
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.gateway import INSPECTION_S, Gateway
from kvrelay.gateway.weights.deployed import record_update
from kvrelay.gateway.weights.versions import PATIENCE_S
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.messages import CheckpointChunk, QueryResult, WeightsRelease, WeightTransferStats, short_version
from kvrelay.results import WeightsUpdate

NEXT_PIECE_S = 300.0


async def update_weights(
    gateway: Gateway, pieces: AsyncIterator[CheckpointChunk], store: StoreClient | None
) -> WeightsUpdate:
    """Until its last step, failing or being cancelled changes nothing. A detached service records it in `store`."""
    registry, upload, began_at = gateway.registry, secrets.token_hex(8), time.monotonic()
    # Every gateway picks the same one, where a second update waits for the first.
    first = next((worker for worker in gateway.in_order() if worker.available), None)
    if first is None:
        raise UnavailableError("no worker is in service")
    try:
        size = await _upload(first, upload, pieces)
        version = _accepted(first, await first.query(partial(messages.LoadUpload, upload=upload), PATIENCE_S)).version
        with gateway.versions.pinned(version):
            carried = await _spread(gateway, version)
            if not (workers := registry.serving(version)):
                raise UnavailableError("every worker that had the new weights was lost")
            if version != registry.release.version:
                registry.switch_to(WeightsRelease(registry.release.number + 1, version))
                gateway.versions.tell()
    except UnavailableError as error:
        raise UnavailableError(f"the weights were not updated: {error}") from None
    finally:
        first.send(messages.Free(upload))
    await asyncio.shield(_make_lasting(gateway, workers, store))
    slowest = min(carried, key=lambda one: one.bytes_per_s, default=None)
    return WeightsUpdate(
        weights_version=short_version(version),
        size_bytes=size,
        seconds=time.monotonic() - began_at,
        workers=tuple(worker.id for worker in gateway.in_order() if worker.healthy and worker.has(version)),
        transport=slowest.transport if slowest else None,
        bytes_per_s=slowest.bytes_per_s if slowest else None,
    )


async def _make_lasting(gateway: Gateway, workers: list[WorkerClient], store: StoreClient | None) -> None:
    # A worker that answers has noted the switch, and told the other gateways.
    await asyncio.gather(*(worker.query(messages.GetStatus, INSPECTION_S) for worker in workers))
    if store and (first := gateway.registry.first):
        try:
            await store.call(record_update, first.identity.weights, gateway.registry.release)
        except UnavailableError as error:
            problem = "the new weights are being served, but a restart would not go on with them"
            raise UnavailableError(f"{problem}; repeat the update: {error}") from None


async def _upload(first: WorkerClient, upload: str, pieces: AsyncIterator[CheckpointChunk]) -> int:
    size = 0
    while True:
        try:
            piece = await asyncio.wait_for(anext(pieces, None), NEXT_PIECE_S)
        except TimeoutError:
            raise UnavailableError(f"the caller sent nothing for {NEXT_PIECE_S:g} s") from None
        if piece is None:
            raise invalid("last", "was never set, so the checkpoint may be incomplete")
        _accepted(first, await first.query(partial(messages.PutWeights, upload=upload, piece=piece), PATIENCE_S))
        size += len(piece.data)
        if piece.last:
            return size


def _accepted(worker: WorkerClient, reply: QueryResult | None) -> QueryResult:
    if reply and reply.refused:
        raise invalid("weights", str(reply.problem))
    return worker.checked(reply)


async def _spread(gateway: Gateway, version: str) -> list[WeightTransferStats]:
    """A worker that is lost meanwhile catches up when it is back. One that is up and fails ends the update."""

    async def bring(worker: WorkerClient) -> WeightTransferStats | None:
        try:
            return await gateway.versions.bring(worker, version)
        except UnavailableError:
            if worker.healthy:
                raise
            return None

    bringing = [asyncio.create_task(bring(worker)) for worker in gateway.in_order() if worker.healthy]
    try:
        return list(filter(None, await asyncio.gather(*bringing)))
    finally:
        for task in bringing:
            task.cancel()
