"""The receiving end of a link: asks for state, and writes what arrives into the pool."""

import asyncio
import time
from collections.abc import Sequence

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import Pages, PageStore
from kvrelay.transport.channel import Channel, LinkError
from kvrelay.transport.pipe import Staging
from kvrelay.transport.wire import Abandoned, Fetch, FromSource, Piece, Withdraw


class Transfer:
    """State on its way into `blocks`, for tokens `start` to `end - 1`."""

    def __init__(self, name: str, store: PageStore, blocks: Sequence[int], start: int, end: int) -> None:
        self.name = name
        self.wire_bytes = 0
        self.problem: str | None = None
        self.over = asyncio.Event()
        self._store = store
        self._blocks = blocks
        self._end = end
        self._filled = [start] * len(store.layers)

    @property
    def whole_tokens(self) -> int:
        """How many tokens, from the sequence's first, have every layer. Only these may be used."""
        return min(self._filled)

    def take(self, piece: Piece, staging: Staging) -> None:
        layers, tokens = range(piece.first_layer, piece.end_layer), piece.end - piece.start
        follows_on = (
            0 <= layers.start < layers.stop <= len(self._filled)
            and all(self._filled[layer] == piece.start for layer in layers)
            and piece.start < piece.end <= self._end
            and (piece.end == self._end or piece.end % BLOCK_TOKENS == 0)
        )
        if not follows_on or piece.size != self._store.bytes_of(layers, tokens):
            raise LinkError(f"the peer sent {piece}, which does not continue the transfer")
        blocks = self._blocks[piece.start // BLOCK_TOKENS : blocks_for(piece.end)]
        self._store.write(Pages(layers, blocks, tokens), staging.buffer)
        self._filled[layers.start : layers.stop] = [piece.end] * len(layers)
        self.wire_bytes += piece.size

    @property
    def complete(self) -> bool:
        return self.whole_tokens == self._end


class InboundLink:
    def __init__(self, channel: Channel[FromSource], staging: Staging, store: PageStore) -> None:
        self.transport = staging.pipe.name
        self.wire_bytes = 0
        self.last_arrival = time.monotonic()
        self._channel = channel
        self._staging = staging
        self._store = store
        self._transfers: dict[str, Transfer] = {}
        self._problem: str | None = None
        self._reader = asyncio.create_task(self._read())

    @property
    def alive(self) -> bool:
        return self._problem is None

    def fetch(self, name: str, blocks: Sequence[int], start: int, end: int) -> Transfer:
        """The blocks may be written until the transfer is over, which `withdraw` brings about at once."""
        if self._problem:
            raise LinkError(self._problem)
        transfer = self._transfers[name] = Transfer(name, self._store, blocks, start, end)
        self._channel.send(Fetch(name, start))
        return transfer

    def withdraw(self, transfer: Transfer, reason: str) -> None:
        if not transfer.over.is_set():
            self._channel.send(Withdraw(transfer.name))
            self._end(transfer.name, reason)

    def close(self, reason: str = "the link was closed") -> None:
        if self._problem is None:
            self._problem = reason
            for name in list(self._transfers):
                self._end(name, reason)
            self._reader.cancel()
            self._channel.close()
            self._staging.pipe.close()

    async def _read(self) -> None:
        try:
            while True:
                match await self._channel.receive():
                    case Piece() as piece:
                        await self._receive(piece)
                    case Abandoned(name, reason):
                        self._end(name, reason)
                    case unexpected:
                        raise LinkError(f"the peer sent {unexpected} on an open link")
        except Exception as error:  # whatever it was, the transfers must hear of it
            self.close(str(error) or repr(error))

    async def _receive(self, piece: Piece) -> None:
        await self._staging.receive(piece.size)
        self.last_arrival = time.monotonic()
        self.wire_bytes += piece.size
        if transfer := self._transfers.get(piece.transfer):
            transfer.take(piece, self._staging)
            if transfer.complete:
                self._end(transfer.name, None)

    def _end(self, name: str, problem: str | None) -> None:
        if transfer := self._transfers.pop(name, None):
            transfer.problem = problem
            transfer.over.set()
