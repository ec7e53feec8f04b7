"""Measures how many tokens a gateway relays in a CPU-second, from fake workers to gRPC clients.

The gateway runs in this process, with a real tokenizer. The workers share a second process, and the clients a third.
"""

import asyncio
import gc
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean

import grpc

from benchmarks.fake_worker import FakeWorker
from kvrelay.api.listeners import listen
from kvrelay.api.request import Prompt
from kvrelay.api.server import new_service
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

WORKERS = 64
STEP_S = 0.02
ANSWER_TOKENS = 500
STREAMS = (16, 256, 512, 1024)
TEXT = "The river was low that year, and the naïve miller — who had 3 sons — said: “We shall wait.”\n"


def run_workers(secret: bytes, text: list[int], parent: Connection) -> None:
    async def run() -> None:
        workers = [FakeWorker(f"decode-{number}", secret, STEP_S, text) for number in range(WORKERS)]
        parent.send([await worker.start() for worker in workers])
        await asyncio.Event().wait()

    asyncio.run(run())


def run_clients(address: str, streams: int) -> tuple[int, int, float]:
    """Return the number of tokens, the number of messages that carried them, and a stream's mean duration."""

    async def read(stub: InferenceServiceStub) -> tuple[int, int, float]:
        request = GenerateRequest(prompt=TEXT, max_tokens=ANSWER_TOKENS)
        started = time.monotonic()
        sizes = [len(chunk.token_ids) async for chunk in stub.GenerateStream(request)]  # type: ignore[attr-defined]
        return sum(sizes), len(sizes), time.monotonic() - started

    async def run() -> tuple[int, int, float]:
        async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stub = InferenceServiceStub(channel)
            tokens, chunks, seconds = zip(*await asyncio.gather(*(read(stub) for _ in range(streams))), strict=True)
        return sum(tokens), sum(chunks), mean(seconds)

    return asyncio.run(run())


async def main() -> None:
    tokenizer = Tokenizer(locate(SMALL_MODEL, weights=False))
    secret = new_secret()
    spawn = multiprocessing.get_context("spawn")
    rows = []
    ours, theirs = spawn.Pipe()
    text = tokenizer.encode(Prompt("prompt", TEXT), 1000)
    spawn.Process(target=run_workers, args=(secret, text, theirs), daemon=True).start()
    service = new_service(
        Settings(model="m", prefill=0, grpc_port=0, http_port=0), tokenizer, secret, BareDirectory(Path(os.devnull))
    )
    await service.gateway.connect(ours.recv())
    with ProcessPoolExecutor(1, spawn) as clients:
        async with listen(service) as addresses:
            gc.freeze()
            await asyncio.wrap_future(clients.submit(int))  # This starts the clients' process before any timing.
            for streams in STREAMS:
                began_s = time.process_time()
                tokens, chunks, took_s = await asyncio.wrap_future(clients.submit(run_clients, addresses.grpc, streams))
                rate = tokens / (time.process_time() - began_s)
                figures = (f"{streams / STEP_S:,.0f}", f"{rate:,.0f}", f"{tokens / chunks:.1f}")
                rows.append((str(streams), *figures, f"{took_s / (ANSWER_TOKENS * STEP_S):.2f}"))
    service.gateway.close()
    print_table(("streams", "tokens/s offered", "tokens a CPU-second", "tokens a message", "time / workers' own"), rows)


if __name__ == "__main__":
    asyncio.run(main())
