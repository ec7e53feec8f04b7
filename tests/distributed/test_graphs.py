"""Tensor-parallel ranks that replay graphs and overlap their steps, as they do on GPUs."""

import asyncio

import pytest
import torch

from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.fixed_batch import FixedBatch
from kvrelay.kernels.reference import ReferenceAttention, ReferenceKernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes
from kvrelay.worker import loading
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, assert_clean, local_cluster, tokens
from tests.support.engines import reference

SCORED = [tiny.prompt(length, "scored") for length in (30, 150)]


class TableAttention(ReferenceAttention):
    """It reads a fixed batch through its tensors alone, as the GPU's kernels do."""

    def attend(self, qkv, batch, pages):
        if not isinstance(batch, FixedBatch):
            return super().attend(qkv, batch, pages)
        entries = torch.cat((batch.prefill_tiles, batch.key_ranges[:, :4])).unique(dim=0).tolist()
        spans = [Span(batch.blocks[block : block + 8].tolist(), start, end) for _, start, end, block in entries if end]
        own = Batch(spans, Rotary(), batch.device)
        own.cos, own.sin = batch.cos[: own.rows], batch.sin[: own.rows]
        attended = super().attend(qkv[: own.rows], own, pages)
        return torch.nn.functional.pad(attended, (0, 0, 0, batch.rows - own.rows), value=torch.nan)


class ReplayingKernels(ReferenceKernels):
    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.replays = []

    def attention(self, spec):
        return TableAttention(spec)

    def new_recorder(self):
        return lambda action: lambda: self.replays.append(action())


async def test_every_rank_replays_the_same_graphs_to_the_references_tokens(tiny_folder, monkeypatch):
    kernels = []
    monkeypatch.setattr(loading, "select_kernels", lambda *_: kernels.append(ReplayingKernels()) or kernels[-1])
    monkeypatch.setattr(Decoder, "graph_sizes", GraphSizes(decode=(1, 4), mixed=(48,)))
    requests = [
        (tiny.prompt(length, length), SPLIT if length % 2 else GREEDY | {"route": "stay"}) for length in (5, 14, 41, 60)
    ]
    async with local_cluster(tiny_folder, prefill_tp=2, decode_tp=2, overlap=True) as cluster:
        answers = await asyncio.gather(*(tokens(cluster.client, p, max_tokens=20, **route) for p, route in requests))
        # The first prompt is replayed from a graph, and the second is too long for one.
        scored = [await cluster.client.generate(prompt, max_tokens=1, prompt_logprobs=0) for prompt in SCORED]
        await assert_clean(cluster.client)
    for prompt, result in zip(SCORED, scored, strict=True):
        expected = tiny.random_model()(torch.tensor([prompt])).logits[0].log_softmax(-1)
        found = [each.logprob for each in result.choices[0].prompt_logprobs[-len(prompt) + 1 :]]
        assert found == pytest.approx(expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3)
    assert answers == [reference(tiny_folder, prompt, max_tokens=20) for prompt, _ in requests]
    assert len(kernels) == 4 and all(len(each.replays) >= 19 for each in kernels)
