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

SLACK = 2.0
"""The kernels may be this many times as far from float32 as plain torch is in the same dtype."""
REPLAY_TOLERANCE = 0.1
"""A padded batch rounds differently, by a few percent of a row's logits. A stale table or token moves them wholly."""
REPLAYED_STEPS = 2


def check_kernels(workload: Workload, report: Report) -> None:
    kernels = workload.kernels()
    report("kernels", set=kernels.name, dtype=str(kernels.dtype))
    tokens = workload.context_tokens - 3  # so that the last block is not full
    for name, shape in workload.shapes.items():
        for path, error, allowed in _errors(workload.shallow(shape), kernels, tokens):
            report(f"{name} {path}", ok=error <= allowed, rms_error=error, allowed=allowed)


def _errors(shape: ModelConfig, kernels: Kernels, tokens: int) -> Iterator[tuple[str, float, float]]:
    """Yield each path that a request can take, its logits' distance from float32's, and the distance allowed."""
    lengths = {0: tokens, 1: tokens // 3, 2: tokens // 2}

    def computed(kernels: Kernels) -> tuple[ModelHarness, Tensor]:
        """The logits after each prompt, and then after each one's next token."""
        rig = ModelHarness(build_decoder(shape, kernels), len(lengths), tokens + 1, tokens * 2 // 3)
        prefilled = torch.stack([rig.prefill(sequence, length) for sequence, length in lengths.items()])
        return rig, torch.stack((prefilled, rig.decode(lengths)))

    exact, plain = (computed(ReferenceKernels(kernels.device, dtype))[1] for dtype in (torch.float32, kernels.dtype))
    allowed = SLACK * float(_rms(plain - exact))
    rig, logits = computed(kernels)
    yield "prefill", float(_rms(logits[0] - exact[0])), allowed
    yield "decode", float(_rms(logits[1] - exact[1])), allowed

    rig.offer(tokens)
    for way in RESTORE_METHODS:
        rig.spoil(-1)
        rig.restore(way)
        yield f"restore by {way}", float(_rms(rig.decode({-1: tokens}) - exact[1, 0])), allowed
    rig.spoil(0)
    rig.spoil(-1)
    rig.hand_off()
    yield "copy during prefill", float(_rms(rig.decode({-1: tokens}) - exact[1, 0])), allowed


def check_graphs(workload: Workload, report: Report) -> None:
    """A dry run's replay runs the recorded step again, which still has only the fixed tensors to read."""
    model = build_decoder(workload.shallow(workload.grouped_query), workload.kernels())
    tokens, most_streams = workload.context_tokens, max(workload.replayed_streams)
    rig, replays = ModelHarness(model, most_streams, tokens, tokens), 0
    eager, graphed = PagedModel(model, rig.store.layers), rig.paged
    record = CudaRecorder() if workload.on_gpu else lambda action: action

    def counted(replay: Action) -> None:
        nonlocal replays
        replays += 1
        replay()

    graphed.record(lambda action: partial(counted, record(action)), workload.recorded_streams)
    for count in workload.replayed_streams:
        lengths = {row: tokens - REPLAYED_STEPS - row * 37 % (tokens // 2) for row in range(count)}
        steps = [{row: length + step for row, length in lengths.items()} for step in range(REPLAYED_STEPS)]
        rig.paged = eager
        for row, length in lengths.items():
            rig.spoil(row)
            rig.prefill(row, length)
        # The replays go first, so that each reads only KV cache that a prefill or an earlier replay wrote.
        rig.paged, replays = graphed, 0
        found = torch.stack([rig.decode(step).clone() for step in steps])
        replayed_steps = replays
        replay_s = median_s(workload, partial(rig.decode, steps[-1]))
        rig.paged = eager
        expected = torch.stack([rig.decode(step) for step in steps])
        eager_s = median_s(workload, partial(rig.decode, steps[-1]))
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
