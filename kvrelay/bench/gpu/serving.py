"""The stages that go through the real server: a gateway in this process, and each worker in a process of its own."""

import asyncio
import gc
import multiprocessing
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

import torch

from kvrelay import AsyncClient
from kvrelay.api.listeners import listen
from kvrelay.api.server import new_service
from kvrelay.api.tokenization.tokenizer import read_tokenizer
from kvrelay.bench.directory import BareDirectory
from kvrelay.bench.gpu.checkpoints import write_checkpoint, write_without_weights
from kvrelay.bench.gpu.harness import RESTORE_METHODS
from kvrelay.bench.gpu.random_worker import run_worker
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.streams import Load, time_streams
from kvrelay.bench.gpu.tokens import TransformersChecker, random_prompt
from kvrelay.bench.gpu.workload import Workload
from kvrelay.bench.hosts import child, two_hosts
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.errors import SetupError
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.settings import Settings
from kvrelay.transport.handshake import new_secret

SERVED_STREAMS = (1, 64, 256)


def check_hand_off(workload: Workload, report: Report) -> None:
    """Check each restore method between two workers on one device. They load from disk, as in `kvrelay serve`."""
    folder = workload.scratch / "model"
    secret = new_secret()
    config = workload.shallow(workload.multi_head)
    write_checkpoint(config, folder, torch.device(workload.device))
    pool_tokens = 2 * (workload.prompt_tokens + workload.checked_tokens + BLOCK_TOKENS)
    settings = {"model": folder.as_posix(), "state_dir": workload.scratch.as_posix(), "pool_tokens": pool_tokens}
    start = partial(
        child, secret=secret, part="worker", one_host=True, settings={**settings, **workload.worker_settings}
    )

    async def hand_off(workers: list[WorkerInfo], checker: TransformersChecker) -> None:
        async with _gateway(folder, workers, secret) as address, AsyncClient(address) as client:
            for index, method in enumerate(RESTORE_METHODS):
                prompt = random_prompt(workload.prompt_tokens - index, int(str(config["vocab_size"])))
                answer = await client.generate(
                    prompt,
                    max_tokens=workload.checked_tokens,
                    temperature=0,
                    ignore_eos=True,
                    route="remote",
                    restore=method,
                )
                figures = await asyncio.to_thread(checker.figures, prompt, answer.choices[0].token_ids)
                # A failed transfer falls back to recompute, so correct tokens do not prove that the KV cache moved.
                sources = answer.report.tokens
                restored = {"kv": sources.kv, "hidden": sources.hidden, "recompute": sources.computed}[method]
                figures["ok"] = figures["ok"] and restored == len(prompt) and answer.report.decode_worker == "decode-0"
                report(
                    f"restore by {method}",
                    **figures,
                    prompt_tokens=len(prompt),
                    restored_tokens=restored,
                    transport=answer.report.transport,
                    wire_bytes=answer.report.wire_bytes,
                    prefill_ms=answer.report.ms.prefill,
                    restore_ms=answer.report.ms.restore,
                    reason=answer.report.reason,
                )

    prefill_host, decode_host = two_hosts()
    with start(prefill_host, role="prefill") as prefill, start(decode_host, role="decode") as decode:
        checker = TransformersChecker(folder, workload.device, getattr(torch, workload.worker_settings["dtype"]))
        asyncio.run(hand_off([prefill.read(WorkerInfo), decode.read(WorkerInfo)], checker))


def time_server(workload: Workload, report: Report) -> None:
    """Time decode through the server. One worker does prefill too, because two would take turns on the device."""
    folder = workload.scratch / "model"
    secret = new_secret()
    spawn = multiprocessing.get_context("spawn")
    stream_tokens = BLOCK_TOKENS * blocks_for(workload.context_tokens + workload.answer_tokens)
    ours, theirs = spawn.Pipe()
    pool_tokens = max(SERVED_STREAMS) * stream_tokens
    worker = spawn.Process(target=run_worker, args=(workload, pool_tokens, secret, theirs), daemon=True)
    worker.start()
    theirs.close()
    write_without_weights(workload.grouped_query, folder)
    try:
        info, floor = ours.recv()
    except EOFError:
        raise SetupError("the worker did not start; its error is in the log") from None
    report("worker", kernels=info.kernels, dtype=info.identity.dtype, memory_gb_per_s=floor.bytes_per_s / 1e9)
    load = Load(
        stream_counts=SERVED_STREAMS,
        vocab_size=int(str(workload.grouped_query["vocab_size"])),
        prompt_tokens=workload.context_tokens,
        answer_tokens=workload.answer_tokens,
        timed_tokens=workload.timed_tokens,
        must_overlap=workload.on_gpu,
    )

    async def serve() -> None:
        async with _gateway(folder, [info], secret) as address:
            clients = spawn.Process(target=time_streams, args=(address, load, floor, report), daemon=True)
            clients.start()
            await asyncio.to_thread(clients.join)
            if clients.exitcode:
                raise SetupError("the streams failed; their error is in the log")

    asyncio.run(serve())


@asynccontextmanager
async def _gateway(folder: Path, workers: Sequence[WorkerInfo], secret: bytes) -> AsyncIterator[str]:
    """Serve these workers on loopback, and yield the gRPC address."""
    prefill = sum(worker.role == "prefill" for worker in workers)
    settings = Settings(model=str(folder), prefill=prefill, grpc_port=0, http_port=0, state_dir=folder.parent)
    service = new_service(settings, read_tokenizer(settings), secret, BareDirectory(folder.parent))
    with closing(service.gateway):
        await service.gateway.connect(workers)
        async with listen(service) as addresses:
            gc.freeze()  # `kvrelay serve` does this too. Full garbage collections would stall the streams.
            yield addresses.grpc
