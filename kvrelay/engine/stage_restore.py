"""The restore of one stage of a pipelined prefill, which computes a range of layers for the whole prompt.

A stage fetches two things for each chunk from the stage before it: the KV cache of all earlier layers, and the hidden
states that enter its own first layer. So each stage needs only one source, and the last ends with the whole KV cache.
A stage can also take over at any chunk, because it then has all that it needs to compute the earlier layers itself.
The exception is a prompt longer than a window: earlier windowed layers come only for the last window, so a stage that
takes over goes back to the first chunk that it did not compute alone, and does without its source from then on.
"""

from collections.abc import Callable
from typing import Any

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.ranges import BlockRanges
from kvrelay.engine.events import ExportProgress, Fetch, LinkState
from kvrelay.engine.restore import RestoreState
from kvrelay.engine.restore_types import ReceiverLoad, RestoreWork
from kvrelay.protocol.job import Progress
from kvrelay.routing.costs import ComputeCosts
from kvrelay.transport.wire import MAX_PIECE_BYTES

PATIENCE_CHUNKS = 2
"""A stage waits for its source for as long as it would take to compute this many chunks alone."""
MIN_PATIENCE_S = 0.25


class StageRestoreState(RestoreState):
    """Chunks are computed in order. A chunk that is unclaimed has no source, and is computed from the first layer."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._job.stage
        self._layers = range(self._job.stage.first_layer, self._job.stage.end_layer)
        self.computed = self._step_end = self._reported = self._start
        self._received_tokens.clear()
        self._unclaimed = BlockRanges(range(self._start // BLOCK_TOKENS, blocks_for(self.end)))
        self._requested = False
        self._fed_at = self._now
        """When the stage asked its source, or last finished a chunk that the source had supplied."""
        self._step_was_fed = False
        if not self._layers.start:
            self._method = "recompute"

    @property
    def has_work(self) -> bool:
        has_decided = self._requested or self._method == "recompute"
        return has_decided and self.computed < self.end and not self._awaited() and not self.to_replace

    @property
    def front(self) -> int | None:
        return self.computed if self.computed < self.source.window_start else None

    def lacks_window_blocks(self) -> None:
        """A stage was admitted with its front, so it has only to wait for a stalled write to end."""

    def left_s(self, costs: ComputeCosts) -> float:
        return costs.prefill_s(self.computed, self.end) * len(self._layers) / self._sizes.layers

    def take_work(self, budget: int, now: float) -> RestoreWork | None:
        start = self.computed
        edges = [edge * BLOCK_TOKENS for edge in self._unclaimed.edges] + [fetch.start for fetch in self._fetches]
        end = min(start + budget // BLOCK_TOKENS * BLOCK_TOKENS, self.end, *(edge for edge in edges if edge > start))
        if end <= start:
            return None
        self._step_was_fed = start // BLOCK_TOKENS not in self._unclaimed
        self._unclaimed.remove(range(start // BLOCK_TOKENS, blocks_for(end)))
        self._in_step, self._step_began_at, self._step_end = {"prefill": end - start}, now, end
        layers = self._layers if self._step_was_fed else range(self._layers.stop)
        return RestoreWork(range(start, end), [], layers, len(layers) / self._sizes.layers)

    def finish_work(self, now: float) -> None:
        if not self._step_was_fed:
            self._recomputing_to = self._step_end
        else:
            self._fed_at = now
            self._received_tokens["hidden"] += self._step_end - self.computed
        self.computed = self._step_end
        if self.computed > self._reported:
            self._reported = self.computed
            if self._layers.stop < self._sizes.layers:
                self._emit(ExportProgress(self._job.id, self.computed, self.blocks))
            elif self._job.reports_progress:
                self._emit(Progress(self._job.id, self.computed))
        super().finish_work(now)
        self._go_back_for_window()

    @property
    def _needs_source(self) -> bool:
        return self.computed < self.end

    @property
    def _holds_source(self) -> bool:
        return not self.complete

    def _awaited(self) -> list[Fetch]:
        """Return the fetches of the next chunk that have yet to arrive."""
        return [fetch for fetch in self._fetches if fetch.start == self.computed]

    def _on_arrival(self, fetch: Fetch) -> None:
        self._close_fetch(fetch, arrived_tokens=fetch.end - fetch.start if fetch.form == "kv" else 0)
        self._compressed |= fetch.encoding == "lossless"

    def _recompute_rest(self) -> None:
        super()._recompute_rest()
        self._go_back_for_window()

    def _go_back_for_window(self) -> None:
        has_no_source = self._method == "recompute" and not self._fetches
        if has_no_source and self._unclaimed and not self._in_step and self._lead_in(self._unclaimed.runs[0].start):
            self.computed = self._recomputing_to
            self._unclaimed.add(range(self.computed // BLOCK_TOKENS, blocks_for(self.end)))
            self._received_tokens.clear()

    def _recompute_while_dialling(self, load: ReceiverLoad) -> None:
        """The source needs time for its first chunk anyway."""

    def _divide(self, link: LinkState, load: Callable[[], ReceiverLoad]) -> None:
        if not self._requested:
            self._request_all(link, load())
        elif awaited := self._awaited():
            start, costs = self.computed, load().costs
            patience_s = max(MIN_PATIENCE_S, PATIENCE_CHUNKS * costs.prefill_s(start, start + costs.chunk_tokens))
            lead_in_s = self._lead_in_s(start // BLOCK_TOKENS, costs)
            if self._now - self._fed_at <= patience_s + lead_in_s:
                return
            self._problem = self._problem or "a stage was late"
            if lead_in_s:
                self._give_up_source(self._problem)
                self._recompute_rest()
            else:
                for fetch in awaited:
                    self._withdraw(fetch)

    def _request_all(self, link: LinkState, load: ReceiverLoad) -> None:
        """The source has no hidden states for the tokens that it found in its prefix cache, so those stay unclaimed."""
        self._requested, self._fed_at = True, self._now
        sizes = self._sizes
        layer_tokens = MAX_PIECE_BYTES // max(sizes.kv // sizes.layers, sizes.hidden_layer)
        tokens = max(1, min(load.costs.chunk_tokens, layer_tokens) // BLOCK_TOKENS) * BLOCK_TOKENS
        for start in range(max(self._start, self.source.ready), self.end, tokens):
            end = min(start + tokens, self.end)
            self._unclaimed.remove(range(start // BLOCK_TOKENS, blocks_for(end)))
            for form in ("kv", "hidden"):
                encoding, ratio = self._encoding(form, link, load)
                self._fetch(self._new_fetch(form, range(start, end), encoding, ratio, self._layers.start), 0.0)
