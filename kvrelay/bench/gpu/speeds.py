"""The stage that times the model without a server, and compares it with the device's measured peak rates."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from statistics import median

import torch
from msgspec.structs import replace

from kvrelay.bench.gpu.floor import MemoryFloor
from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.keys import blocks_for
from kvrelay.engine.executor import Executor
from kvrelay.engine.step import BlockIds, SamplerSetup, ScheduledSequence, Step, step_work
from kvrelay.engine.storage import CacheStorage
from kvrelay.errors import KvrelayError
from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.spec import ModelSpec
from kvrelay.protocol.job import Sampling
from kvrelay.routing.costs import GPU_CHUNK_TOKENS

TEMPERATURE, TOP_P = 0.7, 0.9


def time_device(workload: Workload, report: Report) -> None:
    kernels = workload.kernels()
    bytes_per_s, flops_per_s = memory_rate(workload), matrix_rate(workload, kernels.dtype)
    report("limits", memory_gb_per_s=bytes_per_s / 1e9, matrix_tflop_per_s=flops_per_s / 1e12)
    _time_decode(workload, build_decoder(workload.grouped_query, kernels), bytes_per_s, report)
    for name, config in workload.configs.items():
        _time_prefill(workload, name, build_decoder(config, kernels), flops_per_s, report)


def memory_rate(workload: Workload) -> float:
    """Return the memory bandwidth in bytes a second: the faster of a read and a copy, whose bytes count twice."""
    words = torch.ones(workload.streamed_bytes // 4, device=workload.device)
    source, target = words.chunk(2)
    return workload.streamed_bytes / min(
        median_s(workload, words.sum), median_s(workload, lambda: target.copy_(source))
    )


def matrix_rate(workload: Workload, dtype: torch.dtype) -> float:
    """Return the FLOPs a second of a large matrix product."""
    side = workload.matrix_side
    square = torch.randn(side, side, device=workload.device, dtype=dtype)
    return 2 * side**3 / median_s(workload, lambda: square @ square.T)


def memory_floor(model: Decoder, bytes_per_s: float) -> MemoryFloor:
    spec = model.spec
    weight_bytes = (_layer_weights(spec) + spec.vocab_size * spec.hidden_size) * model.kernels.dtype.itemsize
    return MemoryFloor(bytes_per_s, weight_bytes, sum(state.bytes_per_token for state in model.states))


def median_s(workload: Workload, work: Callable[[], object]) -> float:
    """Return the median time of `work`. On a GPU an untimed call comes first, since it may compile kernels."""
    if workload.on_gpu:
        work()
    runtime = torch.get_device_module(workload.device)
    times = []
    for _ in range(workload.tries):
        runtime.synchronize()
        started = time.perf_counter()
        work()
        runtime.synchronize()
        times.append(time.perf_counter() - started)
    return median(times)


def call_s(workload: Workload, kernels: Kernels, calls: Sequence[Callable[[], object]]) -> float:
    """Return the mean time of the calls in a CUDA graph. Launching one from Python takes longer than running it."""

    def run() -> None:
        for call in calls:
            call()

    return median_s(workload, kernels.new_recorder()(run) if kernels.new_recorder else run) / len(calls)


def _time_decode(workload: Workload, model: Decoder, bytes_per_s: float, report: Report) -> None:
    tokens, most = workload.context_tokens, max(workload.stepped_streams)
    floor = memory_floor(model, bytes_per_s)
    contexts = {f"{count} streams": [tokens] * count for count in workload.stepped_streams}
    contexts[f"{most // 2} streams and one long one"] = [tokens] * (most // 2) + [workload.long_context_tokens]
    times = decode_steps_s(workload, model, contexts.values())
    for (name, lengths), step_s in zip(contexts.items(), times, strict=True):
        floor_s = floor.step_s(sum(lengths))
        report(
            f"decode step of {name}",
            context_tokens=sum(lengths),
            ms=1000 * step_s,
            memory_floor_ms=1000 * floor_s,
            times_the_floor=step_s / floor_s,
        )


def decode_steps_s(workload: Workload, model: Decoder, contexts: Iterable[list[int]]) -> Iterator[float]:
    """Yield the time of a decode step for each list of context lengths."""
    storage = CacheStorage(model, max(workload.stepped_streams) * blocks_for(workload.context_tokens), 0)
    executor = Executor(model, storage)
    model.graph_sizes = workload.graph_sizes
    model.capture_graphs(executor.pages)
    for layer in storage.kv.layers:
        # A step is as fast on a random KV cache, and a real prefill would take many seconds.
        layer.copy_(torch.randn_like(layer, dtype=model.kernels.dtype))
    for lengths in contexts:
        yield _decode_step_s(workload, executor, storage.blocks, lengths)


def _decode_step_s(workload: Workload, executor: Executor, blocks: int, lengths: list[int]) -> float:
    """Return the median time from one sampled step's tokens to the next's, with two in flight as in a worker."""
    [version] = executor.versions
    order = iter(random.Random(0).sample(range(blocks), blocks))
    setup = SamplerSetup(Sampling(1, temperature=TEMPERATURE, top_p=TOP_P), 0, ())
    first = []
    for index, length in enumerate(lengths):
        table = BlockIds(tuple(islice(order, blocks_for(length))), (), ())
        first.append(ScheduledSequence(str(index), length - 1, length, (index,), table, True, setup))
    work = step_work(first)
    later = Step(version, tuple(replace(sequence, tokens=(), sampler_setup=None) for sequence in first), work, ())
    running, ended_at = executor.launch(Step(version, tuple(first), work, ())), []
    for _ in range(workload.timed_tokens):
        queued = executor.launch(later)
        running.wait()
        if error := running.result().sequences[0].error:
            raise KvrelayError(error)
        ended_at.append(time.perf_counter())
        running = queued
    return median(after - before for before, after in pairwise(ended_at))


def _time_prefill(workload: Workload, name: str, model: Decoder, flops_per_s: float, report: Report) -> None:
    tokens = workload.prompt_tokens
    harness = ModelHarness(model, 2, tokens, GPU_CHUNK_TOKENS)
    prefill_s = median_s(workload, lambda: harness.prefill(0, tokens))
    utilization = _prefill_flops(model.spec, tokens) / prefill_s / flops_per_s
    report(f"{name} prefill", tokens=tokens, ms=1000 * prefill_s, share_of_matrix_rate=utilization)
    harness.prepare_restore(tokens)
    for method in ("kv", "hidden"):
        moved = harness.restore(method)
        seconds = median_s(workload, partial(harness.restore, method))
        report(f"{name} restore by {method}", bytes=moved, ms=1000 * seconds, times_a_prefill=seconds / prefill_s)


def _layer_weights(spec: ModelSpec) -> int:
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return len(spec.layers) * spec.hidden_size * (attention + (3 if spec.gated_mlp else 2) * spec.mlp_size)


def _prefill_flops(spec: ModelSpec, tokens: int) -> int:
    """Count two FLOPs per weight and token, plus causal attention. The last layer needs only its QKV projection."""
    layers, width = len(spec.layers), spec.heads * spec.head_dim
    layer_flops = 2 * tokens * (_layer_weights(spec) // layers + tokens * width)
    return (layers - 1) * layer_flops + 2 * tokens * spec.hidden_size * (width + 2 * spec.kv_heads * spec.head_dim)
