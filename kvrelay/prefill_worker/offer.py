"""State that this worker holds for another: a prompt that it computes, or a prefix that it has cached."""

import asyncio
from collections.abc import Callable

from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import AddOffer, RemoveOffer
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose, State
from kvrelay.protocol.job import Failed, Job, JobEvent, Offered
from kvrelay.transport.outbound import OfferedBlocks

UNCLAIMED_S = 60.0
"""Finished state is let go after this long without a peer asking for any. A later receiver recomputes."""


class Offer:
    """A transport Source. It holds its blocks until it is cancelled or goes unclaimed."""

    def __init__(
        self, engine: Engine, followers: Followers, job: Job, computes: bool, emit: Callable[[JobEvent], None]
    ) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self._engine = engine
        self._followers = followers
        self._emit = emit
        self._tokens = 0
        self._written = [0] * len(engine.store.layers)
        self._claimed = False
        self._expiry: asyncio.TimerHandle | None = None
        self._sequence = engine.sequence(job, Purpose.OFFER if computes else Purpose.LEND, self._on_event)
        self._sequence.on_ready = self._on_ready
        self._sequence.on_layer_written = self._on_layer_written

    def start(self) -> None:
        self._engine.submit(self._sequence)

    def cancel(self) -> None:
        self._followers.broadcast(RemoveOffer(self._sequence.job.id))
        self._engine.release(self._sequence)
        self._tell_watchers()
        if self._expiry:
            self._expiry.cancel()

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        sequence, self._claimed = self._sequence, True
        if sequence.state is State.DONE:
            return None
        if form == "kv":
            return OfferedBlocks(self._engine.store, sequence.lease.blocks, self._written, self._tokens)
        if form == "snapshot":
            store, ready = self._engine.snapshots.store, sequence.state is State.HOLDING
            return OfferedBlocks(store, sequence.slot.blocks, [BLOCK_TOKENS * ready] * len(store.layers), BLOCK_TOKENS)
        return OfferedBlocks(
            self._engine.hidden.store, sequence.hidden_lease.blocks, self._written[1:], sequence.hidden_end
        )

    def _on_ready(self) -> None:
        sequence, engine = self._sequence, self._engine
        ready = sequence.computed
        self._written = [ready] * len(self._written)
        if sequence.purpose is Purpose.LEND:
            self._tokens, ready_in_s = ready, 0.0
            self._expire_if_unclaimed()
        else:
            self._tokens = len(sequence.tokens)
            ready_in_s = engine.wait_s(sequence) + engine.costs.prefill_s(ready, self._tokens)
        self._followers.broadcast(AddOffer(sequence.job.id, list(sequence.lease.blocks), ready, self._tokens))
        self._emit(Offered(sequence.job.id, self._tokens, ready, sequence.hidden_end, ready_in_s))

    def _on_layer_written(self, layer: int, tokens: int) -> None:
        self._written[layer] = tokens
        self._tell_watchers()

    def _on_event(self, event: JobEvent) -> None:
        """The first token, or a failure."""
        if isinstance(event, Failed):
            self._followers.broadcast(RemoveOffer(self._sequence.job.id))
        self._emit(event)
        self._tell_watchers()
        self._expire_if_unclaimed()

    def _tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _expire_if_unclaimed(self) -> None:
        def check() -> None:
            if self._claimed:
                self._expire_if_unclaimed()
            else:
                self.cancel()

        self._claimed = False
        self._expiry = asyncio.get_running_loop().call_later(UNCLAIMED_S, check)
