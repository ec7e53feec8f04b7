"""The stages that compare logits: the kernels against the reference, and CUDA graphs against eager steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvrelay.bench.gpu.harness import RESTORE_METHODS, ModelHarness
from kvrelay.bench.gpu.random_models import ModelConfig, build_decoder
from kvrelay.bench.gpu.speeds import median_s
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.engine.persistent_batch import PersistentBatch
from kvrelay.engine.step import BlockIds, SamplerSetup, ScheduledSequence, Step, step_work
from kvrelay.kernels.copying import Region
from kvrelay.kernels.interface import Action, Kernels
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.kernels.sampling import RESULT
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.protocol.job import Sampling

ERROR_RATIO = 2.0
"""The kernels' error against float32 may be this many times that of plain torch in the same dtype."""
REPLAY_TOLERANCE = 0.1
"""Padding a batch changes a row's logits by a few percent. A stale block table or token changes them entirely."""
REPLAYED_STEPS = 2
DRAFT_ROWS = 3
SAMPLINGS = {
    "greedy": Sampling(1),
    "top-p": Sampling(1, temperature=0.7, top_p=0.9),
    "top-k and top-p": Sampling(1, temperature=1.0, top_k=50, top_p=0.95),
    "20 logprobs": Sampling(1, temperature=1.0, logprobs=20),
    "penalties": Sampling(1, temperature=1.5, min_p=0.05, repetition_penalty=1.3, logit_bias={3: 5.0}),
    "processed logprobs": Sampling(1, temperature=0.7, top_k=50, top_p=0.9, logprobs=20, processed_logprobs=True),
    "a mask": Sampling(1, temperature=1.0, top_p=0.9, logit_bias={3: 5.0}, grammar="a random mask stands for it"),
}
SAMPLED_AGREEMENT = 0.99
"""Two samplers round differently, which can flip a near tie."""
LOGPROB_TOLERANCE = 1e-3


def check_kernels(workload: Workload, report: Report) -> None:
    kernels = workload.kernels()
    report("kernels", set=kernels.name, dtype=str(kernels.dtype))
    tokens = workload.context_tokens - 3  # This leaves the last block partly filled.
    for name, config in workload.configs.items():
        for path, error, allowed in logit_errors(workload.shallow(config), kernels, tokens):
            report(f"{name} {path}", ok=error <= allowed, rms_error=error, allowed=allowed)
    report("copy between pools", ok=_copies_between_pools(kernels))
    rows = max(workload.stepped_streams)
    logits = 4 * torch.randn(rows, int(str(workload.grouped_query["vocab_size"])), device=kernels.device)
    for name, sampling in SAMPLINGS.items():
        tested, reference = (
            _sampler(k, logits, sampling) for k in (kernels, ReferenceKernels(logits.device, torch.float32))
        )
        found, expected = (sample().cpu().numpy().view(RESULT)[:, 0] for sample in (tested, reference))
        same = (found["token"] == expected["token"]) & (found["top_tokens"] == expected["top_tokens"]).all(1)
        same &= np.isclose(found["logprob"], expected["logprob"], atol=LOGPROB_TOLERANCE)
        ms = 1000 * median_s(workload, tested)
        report(f"sampler, {name}", ok=bool(same.mean() >= SAMPLED_AGREEMENT), rows=rows, same=int(same.sum()), ms=ms)


def _copies_between_pools(kernels: Kernels) -> bool:
    """A hand-off on one host copies in this way, from a pool that it has mapped."""
    states = [LayerState(2, 2, 128, kernels.dtype)]
    source, target = (PageStore(states, 2, kernels.device, copier=kernels.copier) for _ in range(2))
    [pages] = source.layers
    pages.normal_()
    torch.get_device_module(kernels.device).synchronize()
    target.copy_from_pool([Region(pages.data_ptr(), pages.nbytes)], [0, 1], [1, 0])
    return torch.equal(target.layers[0], pages.flip(0))


def _sampler(kernels: Kernels, logits: Tensor, sampling: Sampling) -> Callable[[], Tensor]:
    """Return a function that samples the rows of `logits` with one seed, each at its own position."""
    rows, vocab_size = logits.shape
    setup, blocks = SamplerSetup(sampling, 2, (1, 2, 3, 3)), BlockIds((), (), ())
    sequences = [ScheduledSequence(str(row), 0, 1, (0,), blocks, True, setup) for row in range(rows)]
    batch = PersistentBatch(rows, vocab_size, logits.device)
    entries = batch.update(Step("", tuple(sequences), step_work(sequences), ()))
    if sampling.grammar:
        batch.apply_masks(entries, np.random.default_rng(0).integers(256, size=(rows, vocab_size // 8), dtype=np.uint8))
    slots = torch.tensor([entry.slot for entry in entries], dtype=torch.int32, device=logits.device)
    return partial(kernels.sample, logits, slots, slots, batch.sampling)


def logit_errors(
    config: ModelConfig, kernels: Kernels, tokens: int, options: ModelOptions = DEFAULT_OPTIONS
) -> Iterator[tuple[str, float, float]]:
    """Yield the name of each code path, its logits' RMS error against float32, and the error allowed."""
    lengths = {0: tokens, 1: tokens // 3, 2: tokens // 2}

    def computed(kernels: Kernels, options: ModelOptions) -> tuple[ModelHarness, Tensor]:
        """Return the harness, and the logits of each sequence's prefill and then of its first decode step."""
        harness = ModelHarness(build_decoder(config, kernels, options), len(lengths), tokens + 1, tokens * 2 // 3)
        prefilled = torch.stack([harness.prefill(sequence, length) for sequence, length in lengths.items()])
        return harness, torch.stack((prefilled, harness.decode(lengths)))

    # With an FP8 cache in `exact`, the errors would be those of the few keys that happen to round the other way.
    exact = computed(ReferenceKernels(kernels.device, torch.float32), replace(options, kv_cache_dtype="auto"))[1]
    plain = computed(ReferenceKernels(kernels.device, kernels.dtype), options)[1]
    allowed = ERROR_RATIO * float(rms(plain - exact))
    harness, logits = computed(kernels, options)
    yield "prefill", float(rms(logits[0] - exact[0])), allowed
    yield "decode", float(rms(logits[1] - exact[1])), allowed

    harness.prepare_restore(tokens)
    for method in RESTORE_METHODS:
        harness.poison(-1)
        harness.restore(method)
        yield f"restore by {method}", float(rms(harness.decode({-1: tokens}) - exact[1, 0])), allowed
    harness.poison(0)
    harness.poison(-1)
    harness.hand_off()
    yield "copy during prefill", float(rms(harness.decode({-1: tokens}) - exact[1, 0])), allowed


def check_graphs(workload: Workload, report: Report) -> None:
    """Compare CUDA graph replays with eager steps. A dry run replays by rerunning the step on the fixed tensors."""
    kernels, tokens = workload.kernels(), workload.context_tokens
    replays: list[object] = []

    def counted(action: Action) -> Action:
        replay = record(action)
        return lambda: replays.append(replay())

    if kernels.new_recorder:
        record = kernels.new_recorder()
        kernels.new_recorder = lambda: counted
    model = build_decoder(workload.shallow(workload.grouped_query), kernels)
    model.graph_sizes = workload.graph_sizes
    harness = ModelHarness(model, max(workload.replayed_streams), tokens, tokens)
    model.capture_graphs(harness.store.layers)
    chunk = workload.replayed_chunk_tokens
    batches = {f"{count} streams": [1] * count for count in workload.replayed_streams}
    batches["a mixed step"] = [chunk, 1, chunk + 1]
    for name, widths in batches.items():
        steps: list[dict[int, range]] = [{} for _ in range(REPLAYED_STEPS)]
        for row, width in enumerate(widths):
            length = tokens - REPLAYED_STEPS * width - row * 37 % (tokens // 2)
            harness.poison(row)
            harness.prefill(row, length)
            for index, step in enumerate(steps):
                step[row] = range(length + index * width, length + (index + 1) * width)
        # The replays go first, so that each reads only KV cache that a prefill or an earlier replay wrote.
        replays.clear()
        found = torch.stack([harness.step(step) for step in steps])
        replayed_steps = len(replays)
        expected = torch.stack([harness.step(step, eager=True) for step in steps])
        error = float((rms(found - expected, dim=-1) / rms(expected, dim=-1)).max())
        report(
            name,
            ok=error <= REPLAY_TOLERANCE and (replayed_steps == REPLAYED_STEPS or not model.replayable),
            replayed_steps=replayed_steps,
            relative_error=error,
            allowed=REPLAY_TOLERANCE,
            replay_ms=1000 * median_s(workload, partial(harness.step, steps[-1])),
            eager_ms=1000 * median_s(workload, partial(harness.step, steps[-1], eager=True)),
        )

    # A draft is verified as single rows of one sequence. The same tokens as one prefill chunk give the expected logits.
    draft = range(tokens - DRAFT_ROWS, tokens)
    harness.poison(0)
    harness.prefill(0, draft.start)
    replays.clear()
    found, replayed_steps = harness.verify(0, draft), len(replays)
    expected = torch.cat([harness.step({0: range(draft.start, position + 1)}, eager=True) for position in draft])
    error = float((rms(found - expected, dim=-1) / rms(expected, dim=-1)).max())
    is_right = error <= REPLAY_TOLERANCE and (replayed_steps == 1 or not model.replayable)
    report("a draft", ok=is_right, replayed_steps=replayed_steps, relative_error=error, allowed=REPLAY_TOLERANCE)


def rms(values: Tensor, dim: int | None = None) -> Tensor:
    return values.square().mean(dim).sqrt()
