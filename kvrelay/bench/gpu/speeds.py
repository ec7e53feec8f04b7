"""The stage that times the model with no server around it, beside what the device can do at best."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from kvrelay.bench.gpu.floor import MemoryFloor
from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.bench.gpu.random_models import build_decoder
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.models.decoder import Decoder
from kvrelay.models.spec import ModelSpec
from kvrelay.routing.costs import GPU_CHUNK_TOKENS


def time_device(workload: Workload, report: Report) -> None:
    kernels, side = workload.kernels(), workload.matrix_side
    square = torch.randn(side, side, device=kernels.device, dtype=kernels.dtype)
    bytes_per_s, flops_per_s = memory_rate(workload), 2 * side**3 / median_s(workload, lambda: square @ square.T)
    report("limits", memory_gb_per_s=bytes_per_s / 1e9, matrix_tflop_per_s=flops_per_s / 1e12)
    _time_steps(workload, build_decoder(workload.grouped_query, kernels), bytes_per_s, report)
    for name, shape in workload.shapes.items():
        _time_prompt(workload, name, build_decoder(shape, kernels), flops_per_s, report)


def memory_rate(workload: Workload) -> float:
    """Return the better of reading and copying in bytes a second, with a copy's bytes counted twice."""
    words = torch.ones(workload.streamed_bytes // 4, device=workload.device)
    source, target = words.chunk(2)
    return workload.streamed_bytes / min(
        median_s(workload, words.sum), median_s(workload, lambda: target.copy_(source))
    )


def memory_floor(model: Decoder, bytes_per_s: float) -> MemoryFloor:
    spec = model.spec
    weight_bytes = (_layer_weights(spec) + spec.vocab_size * spec.hidden_size) * model.kernels.dtype.itemsize
    return MemoryFloor(bytes_per_s, weight_bytes, sum(state.bytes_per_token for state in model.states))


def median_s(workload: Workload, work: Callable[[], object]) -> float:
    """The first call is left out, since it may compile."""
    runtime, times = torch.get_device_module(workload.device), []
    for _ in range(workload.tries + 1):
        runtime.synchronize()
        started = time.perf_counter()
        work()
        runtime.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def _time_steps(workload: Workload, model: Decoder, bytes_per_s: float, report: Report) -> None:
    tokens, floor = workload.context_tokens, memory_floor(model, bytes_per_s)
    rig = ModelHarness(model, max(workload.stepped_streams), tokens, GPU_CHUNK_TOKENS)
    rig.paged.record(stream_counts=workload.stepped_streams)
    for layer in rig.store.layers:
        layer.normal_()  # a step takes as long on any KV cache, and computing it would take many seconds
    for count in workload.stepped_streams:
        step_s, floor_s = (
            median_s(workload, partial(_greedy_step, rig, count, tokens - 1)),
            floor.step_s(count * tokens),
        )
        report(
            f"greedy decode step of {count} streams",
            context_tokens=tokens,
            ms=1000 * step_s,
            memory_floor_ms=1000 * floor_s,
            times_the_floor=step_s / floor_s,
        )


def _time_prompt(workload: Workload, name: str, model: Decoder, flops_per_s: float, report: Report) -> None:
    tokens = workload.prompt_tokens
    rig = ModelHarness(model, 2, tokens, GPU_CHUNK_TOKENS)
    prefill_s = median_s(workload, lambda: rig.prefill(0, tokens))
    share = _prefill_flops(model.spec, tokens) / prefill_s / flops_per_s
    report(f"{name} prefill", tokens=tokens, ms=1000 * prefill_s, share_of_matrix_rate=share)
    rig.offer(tokens)
    for way in ("kv", "hidden"):
        moved, seconds = rig.restore(way), median_s(workload, partial(rig.restore, way))
        report(f"{name} restore by {way}", bytes=moved, ms=1000 * seconds, times_a_prefill=seconds / prefill_s)


def _greedy_step(rig: ModelHarness, streams: int, position: int) -> list[int]:
    return rig.decode(dict.fromkeys(range(streams), position)).argmax(1).tolist()


def _layer_weights(spec: ModelSpec) -> int:
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return len(spec.layers) * spec.hidden_size * (attention + (3 if spec.gated_mlp else 2) * spec.mlp_size)


def _prefill_flops(spec: ModelSpec, tokens: int) -> int:
    """Two for each weight and token, and causal attention. Of the last layer, only its first product is needed."""
    layers, width = len(spec.layers), spec.heads * spec.head_dim
    a_layer = 2 * tokens * (_layer_weights(spec) // layers + tokens * width)
    return (layers - 1) * a_layer + 2 * tokens * spec.hidden_size * (width + 2 * spec.kv_heads * spec.head_dim)
