"""A whole cluster on the test's own event loop: real workers, sockets and servers, but no Ray."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

import torch
from msgspec.structs import replace as replace_fields

from kvrelay import AsyncClient
from kvrelay.api.listening import listen
from kvrelay.api.service import Service
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.cluster.gateway import Gateway
from kvrelay.cluster.worker import Worker
from kvrelay.engine.engine import Engine
from kvrelay.settings import Settings
from tests.support.engines import load

GREEDY = {"temperature": 0, "ignore_eos": True}
SPLIT = GREEDY | {"route": "remote", "restore": "kv"}


@dataclass
class LocalCluster:
    client: AsyncClient
    address: str
    url: str
    workers: dict[str, Worker]
    service: Service


@asynccontextmanager
async def local_cluster(
    folder, *, prefill=1, decode=1, pool_tokens=4096, dtype="float32", valve=None, ucx=None, link_limit=None
):
    async with AsyncExitStack() as stack:
        workers, infos = {}, []
        for role, count in (("prefill", prefill), ("decode", decode)):
            for index in range(count):
                worker = Worker(
                    f"{role}-{index}", role, Engine(load(folder, dtype), pool_tokens), link_bytes_per_s=link_limit
                )
                info = await worker.start("127.0.0.1", ucx)
                stack.callback(worker.close)
                if valve and role == "prefill":
                    port = await stack.enter_async_context(valve.in_front_of(info.peer.port))
                    info = replace(info, peer=replace_fields(info.peer, port=port))
                workers[worker.name] = worker
                infos.append(info)
        gateway = await Gateway.connect(infos)
        stack.callback(gateway.close)
        service = Service("tiny", Vocabulary(folder), gateway, None)
        addresses = await stack.enter_async_context(listen(service, Settings(model="tiny", grpc_port=0, http_port=0)))
        client = await stack.enter_async_context(AsyncClient(addresses.grpc))
        yield LocalCluster(client, addresses.grpc, addresses.http, workers, service)


class Valve:
    """A slow link: a TCP relay that lets a set number of the source's bytes through, then holds the rest."""

    def __init__(self):
        self.holding = asyncio.Event()
        self._allowance = float("inf")
        self._opened = asyncio.Event()
        self._writers = []

    def allow(self, count):
        self._allowance = count
        self._opened.clear()

    def open(self):
        self._allowance = float("inf")
        self._opened.set()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()
        self.open()

    @asynccontextmanager
    async def in_front_of(self, port):
        async def relay(from_receiver, to_receiver):
            from_source, to_source = await asyncio.open_connection("127.0.0.1", port)
            self._writers += [to_receiver, to_source]
            await asyncio.gather(
                self._pump(from_receiver, to_source, False), self._pump(from_source, to_receiver, True)
            )

        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            self.cut()

    async def _pump(self, reader, writer, metered):
        with suppress(OSError):
            while content := await reader.read(4096):
                if metered and len(content) > self._allowance:
                    self.holding.set()
                    await self._opened.wait()
                self._allowance -= metered * len(content)
                if not writer.is_closing():
                    writer.write(content)
        writer.close()


async def eventually(condition, what, timeout_s=30):
    """Wait for a state that is sure to come. The limit only keeps a failure from hanging the suite."""
    deadline = time.monotonic() + timeout_s
    while not await condition() if asyncio.iscoroutinefunction(condition) else not condition():
        assert time.monotonic() < deadline, f"never saw that {what}"
        await asyncio.sleep(0.01)


async def assert_clean(client):
    """Once idle, nothing is held, and a new request succeeds."""

    async def idle():
        status = await client.status()
        return not status.requests_in_flight and not any(w.blocks_held or w.requests for w in status.workers)

    await eventually(idle, "every request and block was let go")
    assert len((await client.generate([1, 2, 3], max_tokens=3, **GREEDY)).choices[0].token_ids) == 3


async def tokens(client, prompt, **options):
    return (await client.generate(prompt, **GREEDY | options)).choices[0].token_ids


def pages_of(worker, prompt):
    """The bytes of the prompt's whole blocks in a worker's pool."""
    engine, count = worker.engine, len(prompt) // BLOCK_TOKENS
    blocks = engine.pool.find(KeyChain(repr(engine.model.fingerprint), "").keys(prompt, 0, count))
    assert len(blocks) == count
    return [layer[blocks].view(torch.uint8).numpy().tobytes() for layer in engine.store.layers]
