"""Builds one segment of a compacted context, in steps of any size.

The model prefills the segment into scratch pages, and then reads it again, which gives the reference queries.
Every key is scored, the best are kept, and each head's biases and values are fitted. Last, the loss is measured.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from kvrelay.cache.compacted import SegmentLayout, SegmentState
from kvrelay.cache.keys import blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.cache.recipe import TAIL_TOKENS, Recipe
from kvrelay.cache.segments import place
from kvrelay.kernels.batch import Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.threads import use_threads
from kvrelay.models.compaction.matching import fit_head, score_keys
from kvrelay.models.compaction.queries import ReferenceQueries
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import ScoredRows

RESERVED_SHARE = 0.25
"""This share of the keys is divided evenly among the heads, since a head that attends evenly has no high scores."""
FIT_QUERIES_PER_KEY = 8
MIN_FIT_QUERIES = 2048
"""A head is fitted to a sample of its queries, which grows with the keys that it keeps, but is no smaller than this."""
LOSS_TOKENS = 64
"""The loss is measured on this many tokens after the segment, or on as many as are known."""

Result = TypeVar("Result")


class SegmentCompactor:
    """On a CPU's compiled kernels, the result depends neither on the steps' sizes nor on the number of threads."""

    def __init__(
        self,
        model: Decoder,
        layout: SegmentLayout,
        recipe: Recipe,
        index: int,
        blocks: Sequence[int],
        following: Sequence[int],
    ) -> None:
        """`blocks` is a block table that starts with the recipe's segments, of which those before `index` are built.

        `following` has the first tokens after the recipe's last segment. Only the loss depends on them.
        """
        self._model, self._layout, self._table = model, layout, blocks
        self._segments = recipe.segments[: index + 1]
        _, segment, places = list(place(recipe.segments))[index]
        self._blocks = blocks[places]
        self._tokens = recipe.tokens[segment.start : segment.end]
        self._held_out = [*recipe.tokens[segment.end : segment.end + LOSS_TOKENS], *following][:LOSS_TOKENS]
        self._prefix = layout.prefix(blocks, self._segments[:-1]) if index else None
        # Near the model's last position, the segment is repeated in pieces, each of which starts right after it.
        self._piece = min(segment.length, model.spec.max_positions - segment.end)
        self._scratch_blocks = range(blocks_for(segment.length + max(self._piece, 2 * LOSS_TOKENS)))
        # `new_store` would allocate on the copy stream, which could reuse a dropped compactor's pages during a step.
        self._scratch = PageStore(model.states, len(self._scratch_blocks), model.kernels.device).layers
        self._queries = ReferenceQueries(model, segment, self._prefix)
        self._scores: list[Tensor] = []
        self._kept: Sequence[Tensor] = ()
        self._fitted: list[tuple[Tensor, ...]] = []
        self._compacted: CompactedPrefix | None = None
        self._divergences: list[Tensor] = []

    @torch.inference_mode()
    def run(self, work: range) -> None:
        """Do the next units of `Segment.work`. The segment's blocks are complete once the last unit is done."""
        length, held_out = len(self._tokens), len(self._held_out)
        heads = len(self._model.spec.layers) * self._model.spec.kv_heads
        # A stage has a number of items, which together cost about as much as a number of prompt tokens.
        stages = (
            (self._prefill, length, length),
            (self._repeat, length, length),
            (self._score, heads, length // 2 + 1),
            (self._fit, heads, length // 2 + 1),
            (self._measure, held_out, 2 * held_out),
        )
        total = sum(cost for _, _, cost in stages)
        start, stop = (units * total // self._segments[-1].work for units in (work.start, work.stop))
        for run, items, cost in stages:
            if due := range(items)[max(start, 0) * items // cost : max(stop, 0) * items // cost]:
                run(due)
            start, stop = start - cost, stop - cost

    def _prefill(self, tokens: range) -> None:
        self._forward(tokens, tokens.start, self._queries.add_prefill)

    def _repeat(self, tokens: range) -> None:
        while tokens:
            offset = tokens.start % self._piece
            part, tokens = tokens[: self._piece - offset], tokens[self._piece - offset :]
            self._forward(part, len(self._tokens) + offset, self._queries.add_repetition)

    def _forward(self, tokens: range, slot: int, keep: Callable[[range, int, Tensor], None]) -> None:
        span = Span(self._scratch_blocks, slot, slot + len(tokens), prefix=self._prefix)
        self._model.watch_queries(self._tokens[tokens.start : tokens.stop], span, self._scratch, partial(keep, tokens))

    def _score(self, heads: range) -> None:
        def score(head: int) -> Tensor:
            keys, values = self._exact(head)
            return score_keys(keys, values, self._queries.of_head(head, keys))

        self._scores += self._map(score, heads)

    def _fit(self, heads: range) -> None:
        def fit(head: int) -> tuple[Tensor, ...]:
            (keys, values), kept = self._exact(head), self._kept[head]
            queries = self._queries.of_head(head, keys, max(MIN_FIT_QUERIES, FIT_QUERIES_PER_KEY * len(kept)))
            return keys[kept], *fit_head(keys, values, queries, kept)

        if not heads.start:
            self._kept = self._choose_keys()
        self._fitted += self._map(fit, heads)
        if heads.stop == len(self._kept):
            self._write(loss=0.0)
            self._compacted = self._layout.prefix(self._table, self._segments)

    def _choose_keys(self) -> Sequence[Tensor]:
        """Return the places of the keys that each head keeps. Beyond the reserve, all heads share one threshold."""
        scores, capacity = torch.stack(self._scores), self._layout.capacity(len(self._blocks))
        if not self._prefix:
            scores[:, 0] = torch.inf  # The context's first token is the attention sink.
        reserved = int(RESERVED_SHARE * capacity / len(scores))
        scores.scatter_(1, scores.argsort(dim=1, descending=True, stable=True)[:, :reserved], torch.inf)
        ranked = scores.flatten().argsort(descending=True, stable=True)
        best = ranked[:capacity].sort().values
        counts = (best // len(self._tokens)).bincount(minlength=len(scores))
        return torch.split(best % len(self._tokens), counts.tolist())

    def _measure(self, rows: range) -> None:
        """The loss is the mean KL divergence of the next token, from the exact segment to the compacted one.

        Both follow the same earlier segments. The first held-out tokens stand for the exact tail, and do not count.
        """
        length = len(self._tokens)
        exact = Span(self._scratch_blocks, length + rows.start, length + rows.stop, prefix=self._prefix)
        last_blocks = self._scratch_blocks[-blocks_for(LOSS_TOKENS) :]
        compacted = Span(last_blocks, rows.start, rows.stop, prefix=self._compacted)
        logits: list[Tensor] = []
        scored = ScoredRows([len(rows)] * 2, lambda _span, _row, part: logits.append(part))
        tokens = self._held_out[rows.start : rows.stop]
        self._model.forward(tokens * 2, [exact, compacted], self._scratch, [], scored=scored)
        pairs = torch.cat(logits).unflatten(0, (2, -1))

        def divergence(row: int) -> Tensor:
            whole, lossy = pairs[:, row].log_softmax(1)
            return torch.sum(whole.exp() * (whole - lossy))

        self._divergences += self._map(divergence, range(len(rows)))
        if rows.stop == len(self._held_out):
            skipped = min(TAIL_TOKENS, rows.stop // 2)
            self._write(max(float(torch.stack(self._divergences[skipped:]).mean()), 0.0))

    def _write(self, loss: float) -> None:
        counts = torch.tensor([len(kept) for kept in self._kept]).view(-1, self._model.spec.kv_heads)
        keys, values, biases = map(torch.cat, zip(*self._fitted, strict=True))
        self._layout.write(self._blocks, SegmentState(counts, keys, values, biases, loss))

    def _exact(self, head: int) -> tuple[Tensor, Tensor]:
        """Return a head's keys and values, each as float32 [token, head_dim]."""
        layer, kv_head = divmod(head, self._model.spec.kv_heads)
        keys, values = self._scratch[layer][:, kv_head].transpose(0, 1).flatten(1, 2)[:, : len(self._tokens)].float()
        return keys, values

    def _map(self, function: Callable[[int], Result], items: Iterable[int]) -> list[Result]:
        """On a CPU each call runs on one thread, since BLAS and LAPACK round differently on more."""
        if self._model.kernels.device.type != "cpu":
            return list(map(function, items))
        threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(threads, "compaction", _set_up_thread) as pool:
                return list(pool.map(function, items))
        finally:
            use_threads(threads)  # Threads that start later take the count that was set last.


def _set_up_thread() -> None:
    use_threads(1)
    torch.set_flush_denormal(True)  # Attention has many tiny weights, and denormal arithmetic is slow.
