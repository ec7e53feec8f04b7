"""The leader's shards of the model and the KV cache. The engine uses them as if they were not sharded."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import REPLY_TIMEOUT_S, Followers
from kvrelay.distributed.messages import (
    AcceptDrafts,
    CaptureGraphs,
    CopyBlock,
    Forward,
    InitRank,
    ModelCommand,
    Project,
    ReadBlock,
    Sync,
    WriteBlock,
)
from kvrelay.distributed.process_group import init_process_group
from kvrelay.distributed.spans import SpanEncoder
from kvrelay.errors import RanksError
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import LayerWatcher, ScoredRows
from kvrelay.models.options import ModelOptions
from kvrelay.models.tensor_parallel import TensorParallelGroup


class LeaderDecoder(Decoder):
    """Rank 0's shard. It broadcasts each call to the followers, so that all ranks enter the same collectives."""

    def __init__(self, folder: Path, kernels: Kernels, options: ModelOptions, followers: Followers) -> None:
        super().__init__(folder, kernels, options, ranks=TensorParallelGroup(0, 1 + len(followers)))
        self._followers = followers
        self._spans = SpanEncoder()
        """All versions of the weights share this."""

    def new_pool(self, blocks: int) -> PageStore:
        with self._on_all_ranks(InitRank(blocks)):
            with self.kernels.copy_stream():
                pool = _LeaderPageStore(self, blocks, self._followers)
            init_process_group(self.ranks, self._followers.store, self.kernels.device, self._followers.leader_host)
        return pool

    def capture_graphs(self, pages: Sequence[Tensor]) -> None:
        with self._on_all_ranks(CaptureGraphs(self.fingerprint.weights)):
            super().capture_graphs(pages)

    def forward(
        self,
        tokens: Sequence[int] | Tensor,
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        scored: ScoredRows | None = None,
    ) -> Tensor:
        sent = self._spans.encode(spans)
        counts = list(scored.counts) if scored else []
        with self._on_all_ranks(Forward(self.fingerprint.weights, sent, list(predict), watcher is not None, counts)):
            return super().forward(tokens, spans, pages, predict, watcher, scored)

    def accept_drafts(self, accepted: Sequence[int], pages: Sequence[Tensor]) -> None:
        if self.snapshot_states:
            with self._on_all_ranks(AcceptDrafts(self.fingerprint.weights, list(accepted))):
                super().accept_drafts(accepted, pages)

    def project(
        self, tokens: Sequence[int], spans: Sequence[Span], pages: Sequence[Tensor], inputs: Iterable[Tensor]
    ) -> None:
        with self._on_all_ranks(Project(self.fingerprint.weights, list(tokens), list(spans))):
            super().project(tokens, spans, pages, inputs)

    @contextmanager
    def _on_all_ranks(self, command: ModelCommand) -> Iterator[None]:
        try:
            self._followers.broadcast(command)
            yield
        except Exception as error:
            raise RanksError(self._followers.lost or f"the worker's ranks are out of step: {error}") from error


class _LeaderPageStore(PageStore):
    """Gathers and scatters whole blocks. Host and disk tiers store all heads, so they survive a change of degree."""

    def __init__(self, model: Decoder, blocks: int, followers: Followers) -> None:
        kernels = model.kernels
        super().__init__(model.states, blocks, kernels.device, True, kernels.copier, model.slices, kernels.shares_pool)
        self._followers = followers
        self._ranks_per_slice = model.ranks.degree // self.slices

    def read_block(self, block: int) -> BlockBytes:
        """This blocks until the followers reply, so it must not run on the event loop."""
        pending = self._followers.call(ReadBlock(self._followers.new_query(), block), REPLY_TIMEOUT_S)
        own = super().read_block(block)
        replies = pending.result()
        if problem := next((reply.problem for reply in replies if reply.problem), None):
            raise RanksError(problem)
        slices = [own, *(np.frombuffer(reply.content, np.uint8) for reply in replies)][:: self._ranks_per_slice]
        return np.stack([part.reshape(len(self.layers), -1) for part in slices], axis=1).ravel()

    def write_block(self, block: int, content: BlockBytes) -> None:
        slices = content.reshape(len(self.layers), self.slices, -1)
        ranks = range(1, 1 + len(self._followers))
        self._followers.send_each(
            [WriteBlock(block, slices[:, rank // self._ranks_per_slice].tobytes()) for rank in ranks]
        )
        super().write_block(block, slices[:, 0].flatten())

    def copy_block(self, source: int, target: int) -> None:
        self._followers.broadcast(CopyBlock(source, target))
        super().copy_block(source, target)

    async def blocks_written(self) -> None:
        await asyncio.wrap_future(self._followers.call(Sync(self._followers.new_query()), REPLY_TIMEOUT_S))
