"""Measures the longest ITL of one tenant's stream while another tenant sends the worst inputs that the limits allow.

The server is real, with a tiny random model, so that the pauses are kvrelay's overhead and not a model's steps.
The other tenant runs in its own process. Arguments select the inputs whose names contain them.
"""

import asyncio
import gc
import io
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil

from benchmarks.worst_inputs import INPUTS, POSITIONS, Input
from kvrelay.bench.server import SMALL_MODEL, Server, running_server
from kvrelay.client import Client
from kvrelay.client.connection import CHANNEL_OPTIONS
from kvrelay.tables import print_table

TARGET_S = 0.25
QUIET_S = 3.0
CLEANUP_S = 0.3
"""The stream is watched this much longer, since cleaning up after a request is work too."""
READER_KEY, SENDER_KEY = "reader-key", "sender-key"
AUTHORIZATION = {"authorization": f"Bearer {SENDER_KEY}"}


def save_model(folder: Path) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(tokenizer), max_position_embeddings=POSITIONS, **shape
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def send(number: int | None, address: str, url: str) -> str:
    """Send the input with this index, or nothing for None. Return the server's statuses."""
    if number is None:
        time.sleep(QUIET_S)
        return ""
    case = INPUTS[number]
    body = case.build()

    async def one() -> str:
        try:
            async with asyncio.timeout(case.timeout_s):
                return await (_post(url, case, body) if case.protocol == "HTTP" else _call(address, case, body))
        except TimeoutError:
            return "hung up"

    async def run() -> str:
        return ", ".join(Counter(await asyncio.gather(*(one() for _ in range(case.copies)))))

    outcome = asyncio.run(run())
    time.sleep(CLEANUP_S)
    return outcome


async def _post(url: str, case: Input, body: bytes) -> str:
    async with (
        aiohttp.ClientSession(headers=AUTHORIZATION) as session,
        session.post(url + case.path, data=io.BytesIO(body)) as response,
    ):
        async for _ in response.content.iter_any():
            pass
        return str(response.status)


async def _call(address: str, case: Input, body: bytes) -> str:
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        try:
            method: Any = channel.unary_stream(case.path)
            async for _ in method(body, metadata=tuple(AUTHORIZATION.items())):
                pass
        except grpc.aio.AioRpcError as error:
            return error.code().name
    return "OK"


def measure(server: Server, client: Client, sender: ProcessPoolExecutor, number: int | None) -> tuple[float, str]:
    """Return the stream's longest ITL while the input is sent, and the input's statuses."""
    with closing(client.stream("Hello", ignore_eos=True)) as chunks:
        next(chunks)
        sending = sender.submit(send, number, server.address, server.url)
        longest_s = 0.0
        last_at = time.monotonic()
        for _ in chunks:
            now = time.monotonic()
            longest_s = max(longest_s, now - last_at)
            last_at = now
            if sending.done():
                break
    return longest_s, sending.result()


def main(words: list[str]) -> None:
    chosen = [number for number, case in enumerate(INPUTS) if not words or any(word in case.name for word in words)]
    spawn = multiprocessing.get_context("spawn")
    rows = []
    pauses = []
    with tempfile.TemporaryDirectory(prefix="kvrelay-") as scratch, ProcessPoolExecutor(1, spawn) as sender:
        started = sender.submit(send, None, "", "")
        save_model(model := Path(scratch, "model"))
        gc.freeze()  # A full collection of transformers' objects here would look like a pause of the server's.
        flags = ["--device=cpu", f"--pool-tokens={3 * POSITIONS}", f"--state-dir={scratch}/state"]
        flags += [f"--api-key=reader:{READER_KEY}", f"--api-key=sender:{SENDER_KEY}"]
        with running_server(str(model), flags) as server, Client(server.address, api_key=READER_KEY) as client:
            started.result()
            gateway = psutil.Process(server.process.pid)
            for number in (None, *chosen):
                names = ("nothing", "") if number is None else (INPUTS[number].name, INPUTS[number].protocol)
                print("Sending", *names, file=sys.stderr, flush=True)
                began_s = sum(gateway.cpu_times()[:2])
                pause_s, outcome = measure(server, client, sender, number)
                rows.append((*names, outcome, f"{sum(gateway.cpu_times()[:2]) - began_s:.1f}", f"{pause_s:.3f}"))
                pauses.append(pause_s)
    print_table(("the other tenant sends", "by", "and gets", "gateway CPU, s", "longest ITL, s"), rows)
    print(f"\nThe longest ITL was {max(pauses):.3f} s. The target is under {TARGET_S} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
