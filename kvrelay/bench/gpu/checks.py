"""The stages that compare logits: the kernels against the reference, and CUDA graphs against eager steps."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kvrelay.bench.gpu.harness import RESTORE_METHODS, ModelHarness
from kvrelay.bench.gpu.random_models import ModelConfig, build_decoder
from kvrelay.bench.gpu.speeds import median_s
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.engine.graphs import Action, CudaRecorder, PagedModel
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference import ReferenceKernels

ERROR_RATIO = 2.0
"""The kernels' error against float32 may be this many times that of plain torch in the same dtype."""
REPLAY_TOLERANCE = 0.1
"""Padding a batch changes a row's logits by a few percent. A stale block table or token changes them entirely."""
REPLAYED_STEPS = 2


def check_kernels(workload: Workload, report: Report) -> None:
    kernels = workload.kernels()
    report("kernels", set=kernels.name, dtype=str(kernels.dtype))
    tokens = workload.context_tokens - 3  # This leaves the last block partly filled.
    for name, config in workload.configs.items():
        for path, error, allowed in _errors(workload.shallow(config), kernels, tokens):
            report(f"{name} {path}", ok=error <= allowed, rms_error=error, allowed=allowed)


def _errors(config: ModelConfig, kernels: Kernels, tokens: int) -> Iterator[tuple[str, float, float]]:
    """Yield the name of each code path, its logits' RMS error against float32, and the error allowed."""
    lengths = {0: tokens, 1: tokens // 3, 2: tokens // 2}

    def computed(kernels: Kernels) -> tuple[ModelHarness, Tensor]:
        """Return the harness, and the logits of each sequence's prefill and then of its first decode step."""
        harness = ModelHarness(build_decoder(config, kernels), len(lengths), tokens + 1, tokens * 2 // 3)
        prefilled = torch.stack([harness.prefill(sequence, length) for sequence, length in lengths.items()])
        return harness, torch.stack((prefilled, harness.decode(lengths)))

    exact, plain = (computed(ReferenceKernels(kernels.device, dtype))[1] for dtype in (torch.float32, kernels.dtype))
    allowed = ERROR_RATIO * float(_rms(plain - exact))
    harness, logits = computed(kernels)
    yield "prefill", float(_rms(logits[0] - exact[0])), allowed
    yield "decode", float(_rms(logits[1] - exact[1])), allowed

    harness.prepare_restore(tokens)
    for method in RESTORE_METHODS:
        harness.poison(-1)
        harness.restore(method)
        yield f"restore by {method}", float(_rms(harness.decode({-1: tokens}) - exact[1, 0])), allowed
    harness.poison(0)
    harness.poison(-1)
    harness.hand_off()
    yield "copy during prefill", float(_rms(harness.decode({-1: tokens}) - exact[1, 0])), allowed


def check_graphs(workload: Workload, report: Report) -> None:
    """Compare CUDA graph replays with eager steps. A dry run replays by rerunning the step on the fixed tensors."""
    model = build_decoder(workload.shallow(workload.grouped_query), workload.kernels())
    tokens = workload.context_tokens
    harness = ModelHarness(model, max(workload.replayed_streams), tokens, tokens)
    eager = PagedModel(model, harness.store.layers)
    graphed = harness.paged
    replays = 0
    record = CudaRecorder() if workload.on_gpu else lambda action: action

    def counted(replay: Action) -> None:
        nonlocal replays
        replays += 1
        replay()

    graphed.record(lambda action: partial(counted, record(action)), workload.recorded_streams)
    for count in workload.replayed_streams:
        lengths = {row: tokens - REPLAYED_STEPS - row * 37 % (tokens // 2) for row in range(count)}
        steps = [{row: length + step for row, length in lengths.items()} for step in range(REPLAYED_STEPS)]
        harness.paged = eager
        for row, length in lengths.items():
            harness.poison(row)
            harness.prefill(row, length)
        # The replays go first, so that each reads only KV cache that a prefill or an earlier replay wrote.
        harness.paged = graphed
        replays = 0
        found = torch.stack([harness.decode(step).clone() for step in steps])
        replayed_steps = replays
        replay_s = median_s(workload, partial(harness.decode, steps[-1]))
        harness.paged = eager
        expected = torch.stack([harness.decode(step) for step in steps])
        eager_s = median_s(workload, partial(harness.decode, steps[-1]))
        error = float((_rms(found - expected, dim=-1) / _rms(expected, dim=-1)).max())
        report(
            f"{count} streams",
            ok=error <= REPLAY_TOLERANCE and (replayed_steps == REPLAYED_STEPS or not model.replayable),
            replayed_steps=replayed_steps,
            relative_error=error,
            allowed=REPLAY_TOLERANCE,
            replay_ms=1000 * replay_s,
            eager_ms=1000 * eager_s,
        )


def _rms(values: Tensor, dim: int | None = None) -> Tensor:
    return values.square().mean(dim).sqrt()
