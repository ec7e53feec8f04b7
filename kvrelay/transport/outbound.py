"""The sending end of a link. It answers each fetch with KV cache, layer by layer as prefill writes it.

Long runs of blocks are sent straight from the pool, and a receiver that has mapped the pool copies them itself. Neither
way holds the blocks, so a receiver that freezes costs the source nothing. Instead the source says afterwards whether it
held them throughout.
"""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form, blocks_for
from kvrelay.cache.pages import LayerState, Pages, PageStore
from kvrelay.errors import LinkError
from kvrelay.routing.costs import PIECE_S
from kvrelay.transport.buffers import Buffer, HostBuffer
from kvrelay.transport.channel import Channel
from kvrelay.transport.codecs import CodecThread, encode
from kvrelay.transport.deadlines import payload_deadline
from kvrelay.transport.pipe import StampedPipe
from kvrelay.transport.progressive import has_coarse_form
from kvrelay.transport.runs import goes_direct, messages_of, run_starts
from kvrelay.transport.wire import (
    MAX_PAYLOAD_BYTES,
    MAX_PIECE_BYTES,
    SNAPSHOT_PART_BYTES,
    Abandoned,
    Copied,
    Fetch,
    FromReceiver,
    Intact,
    Located,
    Piece,
    Probe,
    ReadFile,
    Withdraw,
)

LARGEST_TAIL_BYTES = 1 << 20
"""During a prefill, this many bytes are always worth sending. A larger last piece would delay decoding."""
RELEASED = "the source no longer holds the KV cache"


@dataclass(frozen=True)
class OfferedBlocks:
    """A sequence's blocks in one form. Each layer has `written[layer]` tokens now, and will have `tokens`."""

    store: PageStore
    blocks: Sequence[int]
    written: Sequence[int]
    tokens: int
    first_token: int = 0
    """The blocks of earlier tokens are not the offer's to send."""


class KVSource(Protocol):
    """A sequence whose KV cache peers may fetch."""

    watchers: set[Callable[[], None]]
    """The source calls each of these when it has written more, and when it releases its blocks."""

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        """Return the blocks that hold this form, or None once the source has released them."""


class RateLimiter:
    """Caps the combined rate of all the links that share it, and tells them when they are idle."""

    CATCH_UP_S = 0.01

    def __init__(self, bytes_per_s: float | None = None) -> None:
        self.bytes_per_s = bytes_per_s
        self.idle_at = 0.0
        """Residuals wait until this time."""
        self._free_at = 0.0

    def mark_busy(self) -> None:
        """Record a piece other than a residual's. Its restore's next piece is expected within two pieces' time."""
        self.idle_at = time.monotonic() + 2 * PIECE_S

    async def acquire(self, size: int, ready_at: float) -> None:
        if self.bytes_per_s:
            # A payload that was kept waiting starts where the last ended, so late timers do not lower the rate.
            now = time.monotonic()
            self._free_at = max(self._free_at, ready_at, now - self.CATCH_UP_S) + size / self.bytes_per_s
            await asyncio.sleep(self._free_at - now)


@dataclass
class _PendingFetch:
    fetch: Fetch
    source: KVSource
    layers_packed: int = 0
    run_starts: Sequence[int] = ()
    """The runs that both ends have in common, if the fetch goes unpacked. The first piece decides for all."""
    snapshot_parts: PageStore | None = None


class _Payload(NamedTuple):
    piece: Piece
    content: Buffer | list[Tensor]
    """This is the buffer that holds the piece, or the parts of the pool that do."""
    confirms: KVSource | None = None
    """After the last unpacked piece of a fetch, the receiver is told whether this source still holds its blocks."""


class OutboundLink:
    """Serves one peer's fetches, oldest ready first and residuals last. It packs one piece while it sends another."""

    def __init__(
        self,
        channel: Channel[FromReceiver],
        pipe: StampedPipe,
        find_source: Callable[[str], KVSource | None],
        rate_limiter: RateLimiter,
        probe_buffer: Buffer,
        new_buffer: Callable[[int], Buffer],
        files: Mapping[str, Path],
    ) -> None:
        self._files = files
        self._channel = channel
        self._pipe = pipe
        self._find_source = find_source
        self._rate_limiter = rate_limiter
        self._probe_buffer = probe_buffer
        self._new_buffer = new_buffer
        self._pending: dict[int, _PendingFetch] = {}
        self._being_copied: dict[int, KVSource] = {}
        self._changed = asyncio.Event()
        self._send_queue: asyncio.Queue[_Payload | Located | Intact | Abandoned | ReadFile] = asyncio.Queue()
        self._free_buffers = asyncio.Semaphore(2)
        self._codec = CodecThread()

    async def run(self) -> None:
        """Serve until the link fails."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pack())
                tasks.create_task(self._send())
                while True:
                    self._handle(await self._channel.receive())
        except* LinkError:
            pass  # The receiver sees the failure too, and recomputes.
        finally:
            self._codec.close()

    def _handle(self, message: FromReceiver) -> None:
        match message:
            case Fetch(number, offer):
                if source := self._find_source(offer):
                    source.watchers.add(self._changed.set)
                    self._pending[number] = _PendingFetch(message, source)
                    self._changed.set()
                else:
                    self._abandon(number)
            case Copied(number):
                self._send_queue.put_nowait(_verdict(number, self._being_copied.pop(number, None)))
            case Probe(number, size) if size <= self._probe_buffer.size:
                self._send_queue.put_nowait(_Payload(Piece(number, 0, size, time.monotonic()), self._probe_buffer))
            case ReadFile() if isinstance(self._probe_buffer, HostBuffer):
                self._send_queue.put_nowait(message)
            case Withdraw(number):
                self._pending.pop(number, None)
                self._being_copied.pop(number, None)
            case _:
                raise LinkError(f"the peer sent {message} on an open link")

    async def _pack(self) -> None:
        for buffer in cycle([self._new_buffer(MAX_PAYLOAD_BYTES) for _ in range(2)]):
            await self._free_buffers.acquire()
            while not (payload := await self._pack_next(buffer)):
                self._changed.clear()
                await self._changed.wait()
            self._send_queue.put_nowait(payload)
            await asyncio.sleep(0)  # Let this piece start sending before the next is packed.

    async def _send(self) -> None:
        while True:
            item = await self._send_queue.get()
            if isinstance(item, ReadFile):
                async with payload_deadline(item.size):
                    item = await asyncio.to_thread(self._read_file, item)
            if not isinstance(item, _Payload):
                self._channel.send(item)
                continue
            piece, content, confirms = item
            self._channel.send(piece)
            await self._rate_limiter.acquire(piece.size, piece.ready_at)
            async with payload_deadline(piece.size):
                if isinstance(content, list):
                    await self._pipe.unstamped.send_all(content)
                else:
                    await self._pipe.send(content, piece.size)
            if confirms:
                self._channel.send(_verdict(piece.number, confirms))
            if content is not self._probe_buffer:
                self._free_buffers.release()

    def _read_file(self, read: ReadFile) -> _Payload | Abandoned:
        try:
            with self._files[read.file].open("rb") as file:
                file.seek(read.start)
                size = file.readinto(self._probe_buffer.get(0, read.size).data)
        except (KeyError, OSError) as error:
            return Abandoned(read.number, f"the source no longer has the file: {error}")
        return _Payload(Piece(read.number, 0, size, time.monotonic()), self._probe_buffer)

    async def _pack_next(self, buffer: Buffer) -> _Payload | None:
        """Pack the next ready piece. If there is none, return None without yielding, so that no wake-up is missed."""
        for pending in sorted(self._pending.values(), key=lambda other: other.fetch.encoding == "residual"):
            fetch = pending.fetch
            offered = pending.source.offered_blocks(fetch.form)
            if offered is None or not _can_serve(offered, fetch):
                self._abandon(fetch.number)
            elif fetch.form == "snapshot":
                if min(offered.written) >= fetch.end:
                    self._rate_limiter.mark_busy()
                    return await self._next_snapshot_payload(pending, offered, buffer)
            elif fetch.mapped:
                if min(offered.written) >= fetch.end:
                    self._being_copied[fetch.number] = self._pending.pop(fetch.number).source
                    self._send_queue.put_nowait(Located(fetch.number, _blocks_of(offered, fetch), time.monotonic()))
            elif fetch.encoding == "residual" and (busy_s := self._rate_limiter.idle_at - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(busy_s, self._changed.set)
                break
            elif payload := await self._next_payload(pending, offered, buffer):
                if fetch.encoding != "residual":
                    self._rate_limiter.mark_busy()
                return payload
        return None

    async def _next_payload(self, pending: _PendingFetch, offered: OfferedBlocks, buffer: Buffer) -> _Payload | None:
        fetch = pending.fetch
        if offered.written[pending.layers_packed] < fetch.end:
            return None
        store, blocks = offered.store.cut(fetch.heads.count), _blocks_of(offered, fetch)
        if fetch.run_starts and not pending.layers_packed:
            starts = sorted({*fetch.run_starts, *run_starts(blocks)})
            pending.run_starts = starts if goes_direct(store, len(blocks), len(starts), buffer) else ()
        is_direct = bool(pending.run_starts)
        piece_bytes = fetch.piece_bytes if is_direct else min(fetch.piece_bytes, MAX_PIECE_BYTES)
        if not (layers := _next_layers(offered, fetch, pending.layers_packed, piece_bytes)):
            return None
        pending.layers_packed = layers.stop
        if is_last := layers.stop == len(offered.written):
            del self._pending[fetch.number]
        if not is_direct:
            pages = Pages(layers, blocks, fetch.end - fetch.start)
            return _Payload(await self._pack_pages(fetch, store, pages, buffer), buffer)
        messages = messages_of(store, layers, blocks, pending.run_starts)
        sizes = list(map(len, messages))
        piece = Piece(fetch.number, len(layers), sum(sizes), time.monotonic(), sizes)
        return _Payload(piece, messages, pending.source if is_last else None)

    async def _next_snapshot_payload(self, pending: _PendingFetch, offered: OfferedBlocks, buffer: Buffer) -> _Payload:
        fetch = pending.fetch
        if pending.snapshot_parts is None:
            [block] = _blocks_of(offered, fetch)
            pending.snapshot_parts = offered.store.cut(fetch.heads.count).block_in_parts(block, SNAPSHOT_PART_BYTES)
        parts, first = pending.snapshot_parts, pending.layers_packed
        sizes = accumulate(size * BLOCK_TOKENS for size in parts.layer_bytes[first:])
        count = max(1, bisect_right(list(sizes), min(fetch.piece_bytes, MAX_PIECE_BYTES)))
        pending.layers_packed += count
        if pending.layers_packed == len(parts.layers):
            del self._pending[fetch.number]
        pages = Pages(range(first, first + count), [0], BLOCK_TOKENS)
        return _Payload(await self._pack_pages(fetch, parts, pages, buffer), buffer)

    async def _pack_pages(self, fetch: Fetch, store: PageStore, pages: Pages, buffer: Buffer) -> Piece:
        """Copy one piece on the event loop, where the blocks cannot change owner meanwhile, and then encode it."""
        ready_at = time.monotonic()
        size = store.bytes_of(pages.layers, pages.tokens)
        store.read(pages, buffer.bytes)
        if fetch.encoding != "plain":
            size = await self._codec.run(partial(_encode_in_place, fetch.encoding, buffer, size, store.states))
            ready_at = time.monotonic()  # Encoding is left out of the link's time, or the link would seem slower.
        return Piece(fetch.number, len(pages.layers), size, ready_at)

    def _abandon(self, number: int) -> None:
        self._pending.pop(number, None)
        self._send_queue.put_nowait(Abandoned(number, RELEASED))


def _verdict(number: int, source: KVSource | None) -> Intact | Abandoned:
    return Intact(number) if source and source.offered_blocks("kv") else Abandoned(number, RELEASED)


def _blocks_of(offered: OfferedBlocks, fetch: Fetch) -> list[int]:
    return list(fetch.heads.block_indices(offered.blocks[fetch.start // BLOCK_TOKENS : blocks_for(fetch.end)]))


def _can_serve(offered: OfferedBlocks, fetch: Fetch) -> bool:
    is_progressive = fetch.encoding in ("coarse", "residual")
    if is_progressive and (fetch.end % BLOCK_TOKENS or not has_coarse_form(offered.store.states)):
        return False
    widest = max(offered.store.layer_bytes, default=0)
    if fetch.form == "snapshot":
        if fetch.encoding != "plain" or fetch.end != BLOCK_TOKENS:
            return False
        widest = min(widest, SNAPSHOT_PART_BYTES // BLOCK_TOKENS)
    in_range = fetch.start % BLOCK_TOKENS == 0 and offered.first_token <= fetch.start < fetch.end <= offered.tokens
    heads = fetch.heads
    has_heads = heads.index < heads.count and all(state.heads % heads.count == 0 for state in offered.store.states)
    blocks = blocks_for(fetch.end - fetch.start)
    has_runs = all(start < blocks for start in fetch.run_starts)
    return in_range and has_heads and has_runs and 0 < blocks * BLOCK_TOKENS * widest // heads.count <= MAX_PIECE_BYTES


def _next_layers(offered: OfferedBlocks, fetch: Fetch, first: int, piece_bytes: int) -> range | None:
    """Return the written layers from `first` on that fit in a piece, or None if they are too few to send yet."""
    size = 0
    for layer in range(first, len(offered.written)):
        if offered.written[layer] < fetch.end:
            worthwhile = size >= min(piece_bytes / 4, LARGEST_TAIL_BYTES)
            return range(first, layer) if worthwhile else None
        size += offered.store.layer_bytes[layer] // fetch.heads.count * (fetch.end - fetch.start)
        if size > piece_bytes:
            return range(first, max(layer, first + 1))
    return range(first, len(offered.written))


def _encode_in_place(encoding: Encoding, buffer: Buffer, size: int, states: Sequence[LayerState]) -> int:
    """Replace the buffer's first `size` bytes with their encoding, and return its size."""
    payload = encode(encoding, torch.from_numpy(buffer.get(0, size)), states)
    buffer.put(0, payload.numpy())
    return len(payload)
