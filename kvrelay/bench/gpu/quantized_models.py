"""The stage that checks and times whole models with quantized weights and an FP8 KV cache."""

import gc
from dataclasses import replace
from unittest.mock import patch

from kvrelay.bench.gpu.checks import logit_errors
from kvrelay.bench.gpu.floor import MemoryFloor
from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.bench.gpu.random_models import SERVED_FORMATS, WeightFormat, build_decoder
from kvrelay.bench.gpu.speeds import decode_steps_s, median_s, memory_floor, memory_rate
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.kernels.interface import Linear, LinearSpec
from kvrelay.models.decoder import Decoder
from kvrelay.models.options import ModelOptions
from kvrelay.routing.costs import GPU_CHUNK_TOKENS

CHECKED = ModelOptions(quantization="int8", kv_cache_dtype="fp8")


def check_quantized_models(workload: Workload, report: Report) -> None:
    tokens = workload.context_tokens - 3  # This leaves the last block partly filled.
    config = {**workload.grouped_query, "num_hidden_layers": 2}  # The CPU quantizes it, once for each set of kernels.
    for path, error, allowed in logit_errors(config, workload.kernels(), tokens, CHECKED):
        report(f"int8 with an fp8 cache, {path}", ok=error <= allowed, rms_error=error, allowed=allowed)

    bytes_per_s = memory_rate(workload)
    plain_s = _time_model(workload, None, bytes_per_s)
    for name in workload.timed_formats:
        for step, (seconds, floor_s) in _time_model(workload, SERVED_FORMATS[name], bytes_per_s).items():
            figures = {"ms": 1000 * seconds, "times_16_bit": seconds / plain_s[step][0]}
            report(f"{name}, {step}", **figures | ({"times_the_floor": seconds / floor_s} if floor_s else {}))


def _time_model(
    workload: Workload, weight_format: WeightFormat | None, bytes_per_s: float
) -> dict[str, tuple[float, float | None]]:
    """Return the time of each kind of step, with its memory floor if it is a decode step."""
    gc.collect()  # The last model and its KV cache may take most of the GPU's memory.
    model, floor = _random_model(workload, weight_format, bytes_per_s)
    contexts = [[workload.context_tokens] * count for count in workload.stepped_streams]
    times: dict[str, tuple[float, float | None]] = {
        f"decode step of {len(lengths)} streams": (seconds, floor.step_s(sum(lengths)))
        for lengths, seconds in zip(contexts, decode_steps_s(workload, model, contexts), strict=True)
    }
    harness = ModelHarness(model, 1, workload.prompt_tokens, GPU_CHUNK_TOKENS)
    return times | {"prefill": (median_s(workload, lambda: harness.prefill(0, workload.prompt_tokens)), None)}


def _random_model(
    workload: Workload, weight_format: WeightFormat | None, bytes_per_s: float
) -> tuple[Decoder, MemoryFloor]:
    """Quantizing a whole model takes minutes, so each layer is given random values of the format in its place."""
    kernels, weight_bytes = workload.kernels(), []
    if weight_format is None:
        model = build_decoder(workload.grouped_query, kernels)
        return model, memory_floor(model, bytes_per_s)

    def quantized_linear(spec: LinearSpec) -> Linear:
        weight = weight_format.random(spec.weight.shape[0], spec.weight.shape[1], kernels.device)
        weight_bytes.append(weight.values.nbytes + weight.scales.numel() * kernels.dtype.itemsize)
        return linear(replace(spec, weight=weight))

    linear = kernels.linear
    with patch.object(kernels, "linear", quantized_linear):
        model = build_decoder(workload.grouped_query, kernels, ModelOptions(kv_cache_dtype="fp8"))
    return model, memory_floor(model, bytes_per_s)._replace(weight_bytes=sum(weight_bytes))
