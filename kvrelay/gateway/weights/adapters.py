"""Loads and unloads LoRA adapters. An adapter reaches the workers as new weights do, and then its name is switched."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.weights.deployed import record_adapters
from kvrelay.gateway.weights.update import Distributed, distributed, first_worker, persist
from kvrelay.models.lora.files import VERSION_PREFIX
from kvrelay.protocol import messages
from kvrelay.protocol.adapters import AdapterRelease
from kvrelay.protocol.messages import CheckpointChunk

SWITCH_TIMEOUT_S = 30.0

Change = Callable[[AdapterRelease], AdapterRelease]
"""This returns the release that follows the given one, or raises. It is called again if another change comes first."""


async def load_adapter(
    gateway: Gateway,
    chunks: AsyncIterator[CheckpointChunk],
    change: Callable[[Distributed, AdapterRelease], AdapterRelease],
    store: StoreClient | None,
) -> Distributed:
    """Load an upload on every worker, and then make the change, which gets that upload first.

    A failure or cancellation before the switch changes nothing. A detached service has a `store`.
    """
    upload = VERSION_PREFIX + secrets.token_hex(8)
    async with distributed(gateway, upload, chunks, "the adapter was not loaded") as loaded:
        await _switch(gateway, partial(change, loaded))
    await _persist(gateway, store)
    return loaded


async def unload_adapter(gateway: Gateway, change: Change, store: StoreClient | None) -> None:
    try:
        await _switch(gateway, change)
    finally:
        # A call that is repeated because its record failed finds the name gone, and must still make the record.
        await _persist(gateway, store)


async def _switch(gateway: Gateway, change: Change) -> None:
    """One worker takes each number only once, so no change is lost when several gateways make theirs together."""
    while True:
        release, first = change(gateway.registry.adapters), first_worker(gateway)
        if release == gateway.registry.adapters:
            return
        reply = await first.query(partial(messages.SwitchAdapters, release=release), SWITCH_TIMEOUT_S)
        if reply is None:
            raise UnavailableError(f"{first.id} was lost during the switch; `kvrelay lora list` shows if it was made")
        if not reply.refused:
            gateway.versions.send_needed_versions()
            return


async def _persist(gateway: Gateway, store: StoreClient | None) -> None:
    await asyncio.shield(persist(gateway, store, record_adapters, gateway.registry.adapters.for_next_service()))
