"""The leader's shards of the model and the KV cache. The engine uses them as if they were not sharded."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import numpy as np
from torch import Tensor

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.keys import BLOCK_TOKENS, Form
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
    block_pieces,
)
from kvrelay.distributed.process_group import init_process_group
from kvrelay.distributed.spans import SpanEncoder
from kvrelay.errors import RanksError
from kvrelay.kernels.batch import Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import LayerWatcher, ScoredRows
from kvrelay.models.options import ModelOptions
from kvrelay.models.reading import DEFAULT_READING, Reading
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup


class LeaderDecoder(Decoder):
    """Rank 0's shard. It broadcasts each call to the followers, so that all ranks enter the same collectives."""

    def __init__(
        self,
        folder: Path,
        kernels: Kernels,
        options: ModelOptions,
        followers: Followers,
        spec: ModelSpec | None = None,
        reading: Reading = DEFAULT_READING,
    ) -> None:
        ranks = TensorParallelGroup(0, 1 + len(followers))
        super().__init__(folder, kernels, options, ranks=ranks, spec=spec, reading=reading)
        self._followers = followers
        self._spans = SpanEncoder()
        """All versions of the weights share this."""

    def new_pool(self, blocks: int) -> PageStore:
        return self.new_pools({"kv": blocks, "window": 0, "snapshot": 0})["kv"]

    def new_pools(self, blocks: Mapping[Form, int]) -> dict[Form, PageStore]:
        with self._on_all_ranks(InitRank(dict(blocks))):
            pools = super().new_pools(blocks)
            init_process_group(self.ranks, self._followers.store, self.kernels.device, self._followers.leader_host)
        return {form: _LeaderPageStore(pool, form, self._followers) for form, pool in pools.items()}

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

    def __init__(self, own: PageStore, form: Form, followers: Followers) -> None:
        """This takes over the pages of `own`, which is the leader's slice of the pool."""
        vars(self).update(vars(own))
        self._form: Form = form
        self._followers = followers
        self._ranks_per_slice = (1 + len(followers)) // self.slices
        self._layer_starts = [BLOCK_TOKENS * size for size in accumulate(self.layer_bytes[:-1])]

    def read_block(self, block: int) -> BlockBytes:
        """This blocks until the followers reply, so it must not run on the event loop."""
        if self.slices == 1:
            return super().read_block(block)
        pending = self._followers.call(ReadBlock(self._followers.new_query(), self._form, block), REPLY_TIMEOUT_S)
        own = super().read_block(block)
        replies = pending.result()
        if problem := next((reply.problem for reply in replies if reply.problem), None):
            raise RanksError(problem)
        slices = [own, *(np.frombuffer(reply.content, np.uint8) for reply in replies)][:: self._ranks_per_slice]
        layers = zip(*(np.split(part, self._layer_starts) for part in slices), strict=True)
        return np.concatenate([page for layer in layers for page in layer])

    def write_block(self, block: int, content: BlockBytes) -> None:
        layers = np.split(content, [start * self.slices for start in self._layer_starts])
        slices = np.concatenate([layer.reshape(self.slices, len(layer) // self.slices) for layer in layers], axis=1)
        writes = [[WriteBlock(self._form, block, piece) for piece in block_pieces(part)] for part in slices]
        self._followers.send_each(
            [writes[rank // self._ranks_per_slice] for rank in range(1, 1 + len(self._followers))]
        )
        super().write_block(block, slices[0])

    def copy_block(self, source: int, target: int) -> None:
        self._followers.broadcast(CopyBlock(self._form, source, target))
        super().copy_block(source, target)

    async def blocks_written(self) -> None:
        await asyncio.wrap_future(self._followers.call(Sync(self._followers.new_query()), REPLY_TIMEOUT_S))
