"""Runs a gateway from start to stop: it tracks the roster of workers, and serves gRPC and HTTP."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Callable

from kvrelay.api.listeners import Addresses, listen
from kvrelay.api.lora import obstacle_to_adapters
from kvrelay.api.service import Service
from kvrelay.api.tokenization.tokenizer import Tokenizer, read_tokenizer
from kvrelay.api.tracing.endpoint import parse_endpoint
from kvrelay.errors import UnavailableError
from kvrelay.gateway.directory import Directory
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.weights.deployed import ResumingDirectory
from kvrelay.routing.views import SLOs
from kvrelay.settings import Settings

ROSTER_EVERY_S = 0.5
GIL_SWITCH_S = 0.0005
"""The event loop gives up the GIL at every system call, and waits this long to get it back from a parsing thread."""


def configure_logging(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s")
    logging.getLogger("kvrelay.requests").setLevel(logging.INFO if settings.log_requests else logging.WARNING)


def new_service(settings: Settings, tokenizer: Tokenizer, secret: bytes, directory: Directory) -> Service:
    service = Service(settings, tokenizer, Gateway(secret, SLOs(settings.ttft_slo, settings.tpot_slo)), directory)
    service.gateway.metrics.ready.set_function(lambda: not service.missing())
    if settings.otlp_traces_endpoint:
        from kvrelay.api.tracing.exporter import TraceExporter  # A server without traces does not load the SDK.

        service.history.exporter = TraceExporter(
            parse_endpoint(settings.otlp_traces_endpoint, os.environ), service.name
        )
    return service


def new_detached_service(settings: Settings, tokenizer: Tokenizer, secret: bytes, directory: Directory) -> Service:
    """The new service resumes the last detached service's weights, and its adapters if this model can take them."""
    takes_adapters = obstacle_to_adapters(settings, tokenizer.spec) is None
    return new_service(settings, tokenizer, secret, ResumingDirectory(directory, takes_adapters))


async def serve_until_stopped(service: Service, on_listening: Callable[[Addresses], None]) -> None:
    following = asyncio.create_task(follow_roster(service.gateway, service.directory))
    loading = None
    try:
        if service.settings.detach:
            loading = asyncio.create_task(service.adapters.keep_loading_from_settings())
        else:
            await service.adapters.load_from_settings()
        async with listen(service) as addresses:
            gc.freeze()  # Full collections would otherwise scan everything imported, and stall the streams.
            sys.setswitchinterval(GIL_SWITCH_S)
            on_listening(addresses)
            await service.stopped.wait()
        await service.gateway.versions.erase()
    finally:
        for task in filter(None, (following, loading)):
            task.cancel()
        service.gateway.close()


async def follow_roster(gateway: Gateway, directory: Directory) -> None:
    while True:
        with contextlib.suppress(UnavailableError):  # Without the controller, the known workers keep serving.
            gateway.registry.set_roster(await asyncio.to_thread(directory.roster))
        await asyncio.sleep(ROSTER_EVERY_S)


def host_gateway(settings: Settings, secret: bytes, directory: Directory, on_listening: Callable[[str], None]) -> None:
    """Run a detached service's gateway. It listens before any worker is up, so that it can say what is missing."""
    configure_logging(settings)
    tokenizer = read_tokenizer(settings)

    async def run() -> None:
        service = new_detached_service(settings, tokenizer, secret, directory)
        await serve_until_stopped(service, lambda addresses: on_listening(str(addresses)))

    asyncio.run(run())
