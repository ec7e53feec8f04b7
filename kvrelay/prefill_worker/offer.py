"""A prompt that this worker computes for another, and sends while it does."""

import asyncio
from collections.abc import AsyncIterator, Callable

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import Pages
from kvrelay.engine.engine import Engine
from kvrelay.engine.job import Failed, Job, JobEvent, Offered, Token
from kvrelay.engine.sequence import Purpose, State

PIECE_BYTES = 1 << 20
"""Below this, a message costs more than its bytes. Far above it, the last one is too slow to hide."""
UNCLAIMED_S = 60.0
"""How long finished state is held while none of it is being sent. A later receiver recomputes."""


class Offer:
    """A transport Source. It holds its blocks until it is cancelled or goes unclaimed."""

    def __init__(self, engine: Engine, job: Job, emit: Callable[[JobEvent], None]) -> None:
        self._engine = engine
        self._emit = emit
        self._length = len(job.prompt)
        self._written = [0] * len(engine.store.layers)
        self._changed = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        self._sequence = engine.sequence(job, Purpose.OFFER, self._on_event)
        self._sequence.on_admitted = self._on_admitted
        self._sequence.on_layer_written = self._on_layer_written

    def start(self) -> None:
        self._emit(Offered(self._sequence.job.id))
        self._engine.submit(self._sequence)

    def cancel(self) -> None:
        self._engine.release(self._sequence)
        self._changed.set()
        if self._expiry:
            self._expiry.cancel()

    @property
    def held(self) -> bool:
        return self._sequence.state is not State.DONE

    async def pieces(self, start: int) -> AsyncIterator[tuple[int, Pages]]:
        """Takes the tokens that the first layer has, and follows them down through the other layers."""
        layers = len(self._written)
        token_bytes = max(state.bytes_per_token for state in self._engine.store.states)
        most_tokens = BLOCK_TOKENS * blocks_for(-(-PIECE_BYTES // token_bytes))
        while start < self._length and await self._until_sendable(0, start + 1):
            end = min(self._sendable(0), start + most_tokens)
            together = -(-PIECE_BYTES // ((end - start) * token_bytes))
            for first in range(0, layers, together):
                group = range(first, min(first + together, layers))
                if not await self._until_sendable(group[-1], end):
                    return
                blocks = self._sequence.lease.blocks[start // BLOCK_TOKENS : blocks_for(end)]
                yield start, Pages(group, blocks, end - start)
                self._restart_expiry()
            start = end

    def _sendable(self, layer: int) -> int:
        """Whole pages only, until the prompt's last."""
        written = self._written[layer]
        return written if written == self._length else written - written % BLOCK_TOKENS

    async def _until_sendable(self, layer: int, tokens: int) -> bool:
        while self.held and self._sendable(layer) < tokens:
            self._changed.clear()
            await self._changed.wait()
        return self.held

    def _on_admitted(self) -> None:
        self._written = [self._sequence.computed] * len(self._written)
        self._changed.set()

    def _on_layer_written(self, layer: int, tokens: int) -> None:
        self._written[layer] = tokens
        self._changed.set()

    def _on_event(self, event: JobEvent) -> None:
        self._emit(event)
        if isinstance(event, Token):
            self._expiry = asyncio.get_running_loop().call_later(UNCLAIMED_S, self.cancel)
        elif isinstance(event, Failed):
            self._changed.set()

    def _restart_expiry(self) -> None:
        if self._expiry and self.held:
            self._expiry.cancel()
            self._expiry = asyncio.get_running_loop().call_later(UNCLAIMED_S, self.cancel)
