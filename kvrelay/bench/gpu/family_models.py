"""The stage that runs a small model of each family with experts, windows, MLA or recurrent state, and with adapters."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.bench.gpu import random_layers
from kvrelay.bench.gpu.checks import ERROR_RATIO, rms
from kvrelay.bench.gpu.launches import Counts, NewPrompt, count_steps
from kvrelay.bench.gpu.random_models import ModelConfig, build_decoder
from kvrelay.bench.gpu.stage import Report
from kvrelay.bench.gpu.workload import Workload
from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.lora import LowRank
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes

ADAPTER, RANK = "an adapter", 8
SEQUENCES, STEPS = 3, 3


def check_family_models(workload: Workload, report: Report) -> None:
    for name, config in workload.family_shapes.models.items():
        kernels, counts = workload.kernels(), Counts()
        if kernels.new_recorder:
            counts.count_replays(kernels)
        model = build_with_adapter(config, kernels)
        _check_logits(workload, name, config, model, counts, report)
        if model.replayable:
            count_engine_steps(workload, name, model, counts, report)


def _check_logits(
    workload: Workload, name: str, config: ModelConfig, model: Decoder, counts: Counts, report: Report
) -> None:
    def logits(model: Decoder, has_graphs: bool = False) -> Tensor:
        return torch.cat(_step_logits(model, workload.replayed_chunk_tokens, has_graphs))

    exact, plain = (
        logits(build_with_adapter(config, ReferenceKernels(model.kernels.device, dtype)))
        for dtype in (torch.float32, model.kernels.dtype)
    )
    allowed = ERROR_RATIO * float(rms(plain - exact))
    for path, has_graphs in (("eagerly", False), ("through graphs", True)):
        error, replays = float(rms(logits(model, has_graphs) - exact)), counts.of["graph_replays"]
        is_right = error <= allowed and replays == (STEPS if has_graphs and model.replayable else 0)
        report(f"{name} {path}", ok=is_right, rms_error=error, allowed=allowed, graph_replays=replays)


def count_engine_steps(workload: Workload, name: str, model: Decoder, counts: Counts, report: Report) -> None:
    """The engine has the pools of windows and snapshots. The last prompt fills a block, so it leaves a snapshot."""
    model.graph_sizes = GraphSizes(decode=(1,), mixed=(BLOCK_TOKENS // 2,))
    steps = {
        f"{name}, a prompt with an adapter": NewPrompt(3, ADAPTER),
        f"{name}, one stream": None,
        f"{name}, a step too large for a graph": NewPrompt(BLOCK_TOKENS + 1),
    }
    count_steps(workload, model, counts, steps, report)


def build_with_adapter(config: ModelConfig, kernels: Kernels) -> Decoder:
    """Return the model with an adapter on every module that takes one. Every set of kernels gets the same one."""
    model = build_decoder(config, kernels)
    torch.manual_seed(0)
    updates: dict[int, tuple[LowRank, ...]] = {}
    for module in model.lora_sites.values():
        a, b, _ = random_layers.random_update(module.shape[1], module.shape[0], RANK, 0, torch.bfloat16)
        update = LowRank(a, b[module.outputs] / 2, module.first_output)
        updates[module.site] = (*updates.get(module.site, ()), update)
    updates = random_layers.moved(random_layers.moved(updates, kernels.dtype), kernels.device)
    model.adapters[ADAPTER] = kernels.adapter(updates)
    return model


def _step_logits(model: Decoder, chunk: int, has_graphs: bool) -> list[Tensor]:
    """Run three steps on a new cache: two prompts, a mixed step with an adapter, and a decode step with it."""
    rng, count = random.Random(0), blocks_for(2 * chunk + 2)
    # Each pool has a size of its own, as a worker's have, so a padding row that took another's scratch block shows.
    sizes: dict[Form, int] = {
        "kv": SEQUENCES * count + 1,
        "window": 2 * SEQUENCES * count + 1,
        "snapshot": SEQUENCES + 1,
    }
    pages = model.pool_layout.pages(model.new_pools(sizes))
    if has_graphs:
        model.graph_sizes = GraphSizes(decode=(SEQUENCES + 1,), mixed=(2 * chunk + 3,))
        model.capture_graphs(pages)

    def span(sequence: int, start: int, end: int) -> Span:
        blocks = range(sequence * count, (sequence + 1) * count)
        window_blocks = [block + SEQUENCES * count for block in blocks] if model.windowed else None
        return Span(blocks, start, end, sequence, None, window_blocks, ADAPTER if sequence == 2 else "")

    def step(spans: Sequence[Span]) -> Tensor:
        tokens = rng.choices(range(model.spec.vocab_size), k=sum(own.end - own.start for own in spans))
        return model.forward(tokens, spans, pages, range(len(spans)))

    return [
        step([span(0, 0, chunk), span(1, 0, chunk)]),
        step([span(0, chunk, chunk + 1), span(2, 0, chunk + 1)]),
        step([span(0, chunk + 1, chunk + 2), span(1, chunk, chunk + 1), span(2, chunk + 1, chunk + 2)]),
    ]
