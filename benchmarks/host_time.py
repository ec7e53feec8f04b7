"""The host's time for a decode step, with a null device: everything that a GPU worker does in Python.

The engine, the decoder and the filling of a graph's tables are real. A graph's replay, the LM head and the sampler
return at once. Both of the engine's threads run on one core, so the figure is their sum.
"""

import asyncio
import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from torch import Tensor

from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.workload import TINY
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.kernels.interface import LinearSpec
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.reference import ReferenceKernels, ReferenceLinear
from kvrelay.kernels.sampling import RESULT_WORDS, SamplingState
from kvrelay.models.graphs import GraphSizes
from kvrelay.protocol.job import Job, JobEvent, Sampling
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import GPU_CHUNK_TOKENS, ComputeCosts

VOCABULARIES, STREAMS = (1024, 128_256), (1, 64, 256)
CONTEXT_TOKENS, ANSWER_TOKENS, TIMED_STEPS = 1024, 512, 200
H100_COSTS = ComputeCosts(5e-3, 2.5e-5, 1e-9, 1e-5, 4e-8, 1e-6, chunk_tokens=GPU_CHUNK_TOKENS)
"""The scheduler plans with these prices, which are roughly those of Llama 3 8B, and not with the null device's."""
# The heads are those of Llama 3, so that RoPE has its size.
CONFIG = {**TINY, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 128, "max_position_embeddings": 8192}


class NullLinear(ReferenceLinear):
    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        return torch.empty(len(x), self.spec.weight.shape[0], device="meta")


class NullKernels(ReferenceKernels):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.bfloat16)
        self.new_recorder = lambda: lambda _: lambda: None

    def linear(self, spec: LinearSpec) -> NullLinear:
        return NullLinear(spec, self.dtype)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        return torch.ones(len(logits), RESULT_WORDS, dtype=torch.int32)


async def step_s(vocab_size: int, streams: int) -> float:
    """Return the median, over runs of one block of steps, of the mean time of a step that has every stream in it."""
    model = build_decoder({**CONFIG, "vocab_size": vocab_size}, NullKernels())
    model.graph_sizes = GraphSizes(mixed=(GPU_CHUNK_TOKENS + MAX_ADMITTED,))
    engine = Engine(model, 2 * streams * CONTEXT_TOKENS, overlap=True)
    model.capture_graphs(engine.executor.pages)
    engine.scheduler.costs, engine.cost_memory_s = H100_COSTS, math.inf
    rng, sampling = random.Random(0), Sampling(ANSWER_TOKENS, temperature=0.7, top_p=0.9)
    times: list[float] = []
    done = asyncio.Event()

    def time_token(_: JobEvent) -> None:
        times.append(time.perf_counter())
        if len(times) == TIMED_STEPS:
            done.set()

    for index in range(streams):
        job = Job(str(index), rng.choices(range(vocab_size), k=CONTEXT_TOKENS), sampling)
        engine.submit(job, Purpose.GENERATE, time_token if index == streams - 1 else lambda _: None)
    with ThreadPoolExecutor(1) as compute:
        running = asyncio.create_task(engine.run(compute))
        await done.wait()
        running.cancel()
    assert len(engine.scheduler.admitted) == streams
    return median(b - a for a, b in zip(times, times[BLOCK_TOKENS:], strict=False)) / BLOCK_TOKENS


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print("ms a step at", ", ".join(map(str, STREAMS)), "streams")
    for vocab_size in VOCABULARIES:
        figures = (f"{1000 * asyncio.run(step_s(vocab_size, streams)):.2f}" for streams in STREAMS)
        print(f"vocabulary of {vocab_size:,}:", ", ".join(figures))


if __name__ == "__main__":
    main()
