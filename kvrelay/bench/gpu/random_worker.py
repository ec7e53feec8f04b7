"""Runs a worker whose weights are generated on the device, which saves writing and reading a 16 GB checkpoint."""

import gc
import threading
from multiprocessing.connection import Connection

from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.speeds import memory_floor, memory_rate
from kvrelay.bench.gpu.workload import Workload
from kvrelay.engine.engine import Engine
from kvrelay.kernels.select import select_kernels
from kvrelay.worker.process import run_on_background_loop
from kvrelay.worker.worker import Worker


def run_worker(workload: Workload, pool_tokens: int, secret: bytes, parent: Connection) -> None:
    """Send the parent its WorkerInfo and MemoryFloor, and serve until the process is ended."""
    bytes_per_s, settings = memory_rate(workload), workload.worker_settings
    model = build_decoder(
        workload.grouped_query, select_kernels(workload.device, settings["dtype"], settings["kernels"])
    )
    engine = Engine(model, pool_tokens)

    async def start() -> Worker:
        worker = Worker("decode-0", "decode", engine, secret, workload.scratch)
        await worker.start("127.0.0.1", None)
        return worker

    worker = run_on_background_loop(start())
    gc.freeze()
    parent.send((worker.info, memory_floor(model, bytes_per_s)))
    threading.Event().wait()
