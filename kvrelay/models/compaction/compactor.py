"""Builds one segment of a compacted context, in steps of any size."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from kvrelay.cache.compacted import SegmentLayout, SegmentState
from kvrelay.cache.keys import blocks_for
from kvrelay.cache.recipe import Recipe
from kvrelay.kernels.batch import Rotary, Span
from kvrelay.kernels.reference import rotate
from kvrelay.kernels.threads import use_threads
from kvrelay.models.compaction.matching import Head, fit_head, score_keys
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import ScoredRows

PIECE_TOKENS = 512
T = TypeVar("T")


class SegmentCompactor:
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

        `following` has the first tokens after the recipe's last segment.
        """
        self._model, self._layout, self._table = model, layout, blocks
        self._segments = recipe.segments[: index + 1]
        segment, places = list(recipe.located_segments())[index]
        self._blocks = blocks[places.start : places.stop]
        self._tokens = recipe.tokens[segment.start : segment.end]
        self._following = [*recipe.tokens[segment.end : segment.end + 16], *following][:16]
        self._prefix = layout.prefix(blocks, self._segments[:-1]) if index else None
        self._piece = min(PIECE_TOKENS, model.spec.max_positions - segment.end)
        self._scratch_blocks = range(blocks_for(len(self._tokens) + self._piece))
        self._scratch = model.new_store(model.states, len(self._scratch_blocks)).layers
        self._heads = len(model.spec.layers) * model.spec.kv_heads
        self._queries: list[Tensor] = []
        self._scores: list[Tensor] = []
        self._kept: list[Tensor] = []
        self._fitted: list[tuple[Tensor, ...]] = []

    @torch.inference_mode()
    def run(self, work: range) -> None:
        """Do the next units of `Segment.work`. The call that does the last one writes the segment."""
        length, heads = len(self._tokens), self._heads
        prefill, repeat, fit = (
            range(max(work.start - first, 0), min(work.stop - first, length)) for first in (0, length, 2 * length)
        )
        if prefill:
            span = self._span(prefill.start, len(prefill))
            self._model.forward(self._tokens[prefill.start : prefill.stop], [span], self._scratch, [])
        while repeat:
            offset = repeat.start % self._piece
            part, repeat = repeat[: self._piece - offset], repeat[self._piece - offset :]
            span = self._span(length + offset, len(part))
            self._queries.append(self._model.forward_queries(self._tokens[part.start : part.stop], span, self._scratch))
        if fit:
            if not fit.start:
                self._queries = [torch.cat(self._queries, 1)]
            due = 2 * heads * fit.stop // length
            self._scores += self._map(self._score, range(len(self._scores), min(due, heads)))
            if due >= heads and not self._kept:
                self._select()
            self._fitted += self._map(self._fit, range(len(self._fitted), due - heads))
            if fit.stop == length:
                self._write()

    def _span(self, start: int, rows: int) -> Span:
        return Span(self._scratch_blocks, start, start + rows, prefix=self._prefix)

    def _map(self, function: Callable[[int], T], heads: range) -> list[T]:
        if self._model.kernels.device.type != "cpu":
            return list(map(function, heads))
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads, initializer=use_threads, initargs=(1,)) as pool:
            results = list(pool.map(function, heads))
        use_threads(threads)
        return results

    def _head(self, index: int) -> Head:
        spec, length = self._model.spec, len(self._tokens)
        layer, head = divmod(index, spec.kv_heads)
        keys, values = self._scratch[layer][:, head].float().transpose(0, 1).flatten(1, 2)[:, :length]
        queries = self._queries[0][layer].unflatten(1, (spec.kv_heads, -1))[:, head].float()
        positions = self._segments[-1].end + torch.arange(length, device=keys.device) % self._piece
        queries = rotate(queries, *(spec.rotary or Rotary()).cos_sin(positions)).flatten(0, 1)
        return Head(keys, values, queries * spec.layers[layer].attention_scale)

    def _score(self, index: int) -> Tensor:
        return score_keys(self._head(index))

    def _select(self) -> None:
        scores = torch.stack(self._scores)
        scores[:, :4] += 1
        best = scores.flatten().argsort(descending=True, stable=True)[: self._layout.capacity(len(self._blocks))]
        is_kept = torch.zeros_like(scores, dtype=torch.bool)
        is_kept.view(-1)[best] = True
        self._kept = [row.nonzero()[:, 0] for row in is_kept]

    def _fit(self, index: int) -> tuple[Tensor, ...]:
        head, kept = self._head(index), self._kept[index]
        return head.keys[kept], *fit_head(head, kept)

    def _write(self) -> None:
        counts = torch.tensor([len(kept) for kept in self._kept]).view(-1, self._model.spec.kv_heads)
        keys, values, biases = map(torch.cat, zip(*self._fitted, strict=True))
        state = SegmentState(counts, keys, values, biases)
        self._layout.write(self._blocks, state)
        rows = len(self._following)
        exact = self._logprobs(self._span(len(self._tokens), rows))
        prefix = self._layout.prefix(self._table, self._segments)
        compacted = self._logprobs(Span(self._scratch_blocks, 0, rows, prefix=prefix))
        loss = (exact.exp() * (exact - compacted)).sum(1).mean().clamp(min=0)
        self._layout.write(self._blocks, state._replace(loss=float(loss)))

    def _logprobs(self, span: Span) -> Tensor:
        logits: list[Tensor] = []
        scored = ScoredRows([len(self._following)], lambda _span, _row, rows: logits.append(rows))
        self._model.forward(self._following, [span], self._scratch, [], scored=scored)
        return torch.cat(logits).log_softmax(1)
