"""Measures the CPU time that a gateway spends on a token, from a fake worker to gRPC and HTTP clients.

The gateway runs in this process, with a real tokenizer. The workers share a second process, and the clients a third.
Arguments select the protocols.
"""

import asyncio
import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import aiohttp
import grpc

from benchmarks.fake_worker import FakeWorker
from kvrelay.api.listeners import Addresses, listen
from kvrelay.api.request import Prompt
from kvrelay.api.server import GIL_SWITCH_S, new_service
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.directory import BareDirectory
from kvrelay.bench.server import SMALL_MODEL
from kvrelay.client.connection import CHANNEL_OPTIONS
from kvrelay.models.hub import locate
from kvrelay.settings import Settings
from kvrelay.tables import print_table
from kvrelay.transport.handshake import new_secret
from kvrelay.v1.kvrelay_pb2 import GenerateRequest
from kvrelay.v1.kvrelay_pb2_grpc import InferenceServiceStub

ANSWER_S = 5.0
TEXT = "The river was low that year, and the naïve miller — who had 3 sons — said: “We shall wait.”\n"
COLUMNS = ("protocol", "streams", "step, ms", "tokens/s", "CPU µs a token", "tokens a message", "TPOT, ms", "TTFT, s")


class Load(NamedTuple):
    streams: int
    step_s: float

    @property
    def answer_tokens(self) -> int:
        return round(ANSWER_S / self.step_s)


class StreamStats(NamedTuple):
    messages: int
    ttft_s: float
    total_s: float


LOADS = (Load(16, 0.018), Load(256, 0.018), Load(256, 0.004), Load(1024, 0.018))


def run_workers(secret: bytes, text: list[int], parent: Connection) -> None:
    """Start a worker for each load, and send their descriptions to the parent."""

    async def run() -> None:
        workers = [FakeWorker("decode-0", secret, load.step_s, text) for load in LOADS]
        parent.send([await worker.start() for worker in workers])
        await asyncio.Event().wait()

    asyncio.run(run())


async def read_grpc(addresses: Addresses, load: Load) -> list[StreamStats]:
    async def read(stub: InferenceServiceStub) -> StreamStats:
        request = GenerateRequest(prompt=TEXT, max_tokens=load.answer_tokens)
        began_at = time.monotonic()
        chunks = stub.GenerateStream(request)
        arrivals = [time.monotonic() - began_at async for _ in chunks]  # type: ignore[attr-defined]
        return StreamStats(len(arrivals), arrivals[0], arrivals[-1])

    async with grpc.aio.insecure_channel(addresses.grpc, CHANNEL_OPTIONS) as channel:
        stub = InferenceServiceStub(channel)
        return await asyncio.gather(*(read(stub) for _ in range(load.streams)))


async def read_http(addresses: Addresses, load: Load) -> list[StreamStats]:
    async def read(session: aiohttp.ClientSession) -> StreamStats:
        request = {"prompt": TEXT, "max_tokens": load.answer_tokens, "stream": True}
        began_at = time.monotonic()
        async with session.post(f"{addresses.http}/v1/completions", json=request) as response:
            events = await response.content.readany()
            ttft_s = time.monotonic() - began_at
            events += await response.read()
        assert b'"finish_reason":"length"' in events
        return StreamStats(events.count(b"data: {"), ttft_s, time.monotonic() - began_at)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(read(session) for _ in range(load.streams)))


READERS = {"gRPC": read_grpc, "HTTP": read_http}


def run_clients(protocol: str, addresses: Addresses, load: Load) -> list[StreamStats]:
    return asyncio.run(READERS[protocol](addresses, load))


async def measure(clients: ProcessPoolExecutor, protocol: str, addresses: Addresses, load: Load) -> tuple[str, ...]:
    """Return a row of the table. The CPU time is that of all the gateway's threads, and includes starting requests."""
    began_s = time.process_time()
    streams = await asyncio.wrap_future(clients.submit(run_clients, protocol, addresses, load))
    cpu_s = time.process_time() - began_s
    tokens = load.streams * load.answer_tokens
    return (
        protocol,
        f"{load.streams:,}",
        f"{load.step_s * 1000:g}",
        f"{load.streams / load.step_s:,.0f}",
        f"{cpu_s / tokens * 1e6:.1f}",
        f"{tokens / sum(stream.messages for stream in streams):.1f}",
        f"{mean(stream.total_s - stream.ttft_s for stream in streams) / (load.answer_tokens - 1) * 1000:.1f}",
        f"{mean(stream.ttft_s for stream in streams):.2f}",
    )


async def main(protocols: list[str]) -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL, weights=False))
    secret = new_secret()
    settings = Settings(model="m", prefill=0, grpc_port=0, http_port=0)
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    text = tokenizer.encode(Prompt("prompt", TEXT), 1000)
    spawn.Process(target=run_workers, args=(secret, text, theirs), daemon=True).start()
    sys.setswitchinterval(GIL_SWITCH_S)
    rows = []
    with ProcessPoolExecutor(1, spawn) as clients:
        await asyncio.wrap_future(clients.submit(int))  # This starts the clients' process before any timing.
        for load, worker in zip(LOADS, ours.recv(), strict=True):
            service = new_service(settings, tokenizer, secret, BareDirectory(Path(os.devnull)))
            await service.gateway.connect([worker])
            async with listen(service) as addresses:
                gc.freeze()
                rows += [await measure(clients, protocol, addresses, load) for protocol in protocols]
            service.gateway.close()
    print_table(COLUMNS, sorted(rows, key=lambda row: protocols.index(row[0])))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or list(READERS)))
