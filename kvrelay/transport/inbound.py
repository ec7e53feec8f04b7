"""The receiving end of a link. It asks the source for KV cache, and writes what arrives into the local blocks."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import torch

from kvrelay.cache.keys import BLOCK_TOKENS, PAGED_FORMS, Form
from kvrelay.cache.pages import Pages, PageStore
from kvrelay.errors import LinkError
from kvrelay.routing.costs import PIECE_S, LinkCosts
from kvrelay.timing import best_s
from kvrelay.transport.buffers import Buffer
from kvrelay.transport.channel import Channel
from kvrelay.transport.codecs import CodecThread, decode
from kvrelay.transport.deadlines import payload_deadline
from kvrelay.transport.fetcher import SMALLEST_PIECE_BYTES, KVFetcher, Transfer
from kvrelay.transport.mapping import MappedPools
from kvrelay.transport.meter import LinkMeter
from kvrelay.transport.pipe import StampedPipe
from kvrelay.transport.progressive import add_residual
from kvrelay.transport.runs import SHORTEST_MESSAGE_BYTES, announced_messages, goes_direct, run_starts
from kvrelay.transport.wire import (
    MAX_DIRECT_PIECE_BYTES,
    MAX_PIECE_BYTES,
    SNAPSHOT_PART_BYTES,
    Abandoned,
    Copied,
    Fetch,
    FromSource,
    Intact,
    Located,
    Piece,
    Probe,
    ReadFile,
    Withdraw,
)

REFRESH_AFTER_S = 0.25
DIRECT_PIECE_S = 0.02
"""An unpacked piece may grow past `piece_bytes` to this much link time. A restore treats a longer piece as late."""
MESSAGES_IN_FLIGHT = 8
"""An unpacked piece grows to hold this many of the shortest messages. More would clog a link that suddenly slows."""


class InboundLink(KVFetcher):
    def __init__(self, channel: Channel[FromSource], pipe: StampedPipe, buffer: Buffer) -> None:
        super().__init__(pipe.name, LinkMeter())
        self.fallback: str | None = None
        """The reason why the link does not use the fastest transport that both ends have."""
        self.mapped: MappedPools | None = None
        self.wire_bytes = 0
        self.on_closed: Callable[[str], None] = lambda _: None
        self._channel = channel
        self._pipe = pipe
        self.buffer = buffer
        self._codec = CodecThread()
        self._probes: dict[int, asyncio.Event] = {}
        self._reads: dict[int, asyncio.Future[bytes]] = {}
        self._cpu_s_before_piece: float | None = None
        self._reader = asyncio.create_task(self._read())

    def use_pools(self, pools: MappedPools | None) -> None:
        """Copy plain KV cache from these pools from now on, or with None, have it sent through the pipe."""
        self.mapped = pools
        self.transport = pools.transport if pools else self._pipe.name

    def calibrate_pool(self, store: PageStore, form: Form) -> None:
        """Time copies into the store's scratch block. From now on the link's rate is the pool's, not the pipe's."""
        assert self.mapped
        layers, count = self.mapped.layers[form], -(-MAX_PIECE_BYTES // (store.bytes_per_token * BLOCK_TOKENS))
        if layers[0].size >= store.layers[0][0].nbytes:  # A tiny pool of another degree may hold less than one page.
            scratch = [len(store.layers[0]) - 1] * count
            took_s = best_s(lambda: store.copy_from_pool(layers, [0] * count, scratch), tries=2)
            self.meter.costs = self.meter.costs._replace(byte_s=took_s / (count * store.bytes_per_token * BLOCK_TOKENS))

    def blocks_per_fetch(self, store: PageStore, form: Form) -> int:
        """A fetch from a mapped pool is one copy on the event loop, so it is sized to take about a millisecond."""
        count = super().blocks_per_fetch(store, form)
        if self.mapped and store.device.type == "cpu":
            return max(1, min(count, MAX_PIECE_BYTES // max(store.bytes_per_token, 1) // BLOCK_TOKENS))
        return count

    def fetch(self, transfer: Transfer) -> None:
        t = transfer
        t.number = next(self._numbers)
        self._transfers[t.number] = t
        if t.form == "snapshot":
            t.store, t.blocks = t.store.block_in_parts(t.blocks[0], SNAPSHOT_PART_BYTES), [0]
        is_plain_kv = t.form in PAGED_FORMS and t.encoding == "plain"
        mapped = is_plain_kv and self.mapped is not None and t.form in self.mapped.layers
        piece_bytes, starts = self.piece_bytes, run_starts(t.blocks)
        if is_plain_kv and t.on_write and not mapped and goes_direct(t.store, len(t.blocks), len(starts), self.buffer):
            enough_bytes = min(MESSAGES_IN_FLIGHT * SHORTEST_MESSAGE_BYTES[t.store.device.type], MAX_DIRECT_PIECE_BYTES)
            piece_bytes = max(piece_bytes, min(int(DIRECT_PIECE_S / self.costs.byte_s), enough_bytes))
        else:
            starts = []
        piece_bytes = int(piece_bytes / t.contention)
        self._channel.send(
            Fetch(t.number, t.offer, t.form, t.start, t.end, t.encoding, piece_bytes, t.heads, mapped, starts)
        )

    def withdraw(self, transfer: Transfer) -> None:
        if self._transfers.pop(transfer.number, None):
            self._channel.send(Withdraw(transfer.number))

    def processor_s(self) -> float:
        began_s = self._cpu_s_before_piece
        return self._worked_s + (0.0 if began_s is None else self._threads_cpu_s() - began_s)

    async def probe(self, size: int) -> float:
        """Ask for `size` bytes, and return the seconds until they are in the link's buffer."""
        number = next(self._numbers)
        started = time.monotonic()
        if self.alive:
            self._probes[number] = asyncio.Event()
            self._channel.send(Probe(number, size))
            async with payload_deadline(size, self.close):
                await self._probes[number].wait()
        if self.problem:
            raise LinkError(self.problem)
        return time.monotonic() - started

    async def read_file(self, file: str, start: int, size: int) -> bytes:
        if self.problem:
            raise LinkError(self.problem)
        number = next(self._numbers)
        self._reads[number] = asyncio.get_running_loop().create_future()
        self._channel.send(ReadFile(number, file, start, size))
        try:
            async with payload_deadline(size, self.close):
                return await self._reads[number]
        finally:
            self._reads.pop(number, None)

    async def calibrate(self) -> None:
        """Measure a new link, with probes that grow until their bytes take longer than jitter could explain."""
        message_s = min([await self.probe(0) for _ in range(4)])
        self.meter.record_round_trip(message_s)
        size = SMALLEST_PIECE_BYTES
        while True:
            took_s = min([await self.probe(size) for _ in range(2)])
            if took_s - message_s >= self.meter.jitter_s or size >= MAX_PIECE_BYTES / 2:
                break
            size *= 4
        self.meter.costs = LinkCosts(message_s, max(took_s - message_s, took_s / 10) / size)

    async def refresh(self) -> None:
        """Probe an idle link. Restores avoid a slow link, so no other traffic would show that it has recovered."""
        if self.mapped or self._probes or time.monotonic() - self.meter.last_arrival_at < REFRESH_AFTER_S:
            return
        with contextlib.suppress(LinkError):
            if not self._transfers:
                self.meter.record_round_trip(await self.probe(0))
            for _ in range(4):
                if not self._transfers:
                    await self.probe(self.piece_bytes)

    def close(self, reason: str = "the link was closed") -> None:
        if self.alive:
            self.problem = reason
            self.on_closed(reason)
            self._reader.cancel()
            self._channel.close()
            self._pipe.close()
            self._codec.close()
            if self.mapped:
                self.mapped.close()
            for number in [*self._transfers, *self._reads]:
                self._end(number, reason)
            for probe in self._probes.values():
                probe.set()

    def _kv_fetch_bytes(self, store: PageStore) -> int:
        """On a link that is fast enough, a fetch is long enough to go unpacked even if it lies in two runs."""
        least_bytes = SHORTEST_MESSAGE_BYTES[store.device.type] * len(store.layers)
        is_worthwhile = not self.mapped and least_bytes * self.costs.byte_s <= PIECE_S
        return max(MAX_PIECE_BYTES, 2 * least_bytes) if is_worthwhile else MAX_PIECE_BYTES

    def _threads_cpu_s(self) -> float:
        return self._pipe.processor_s() + self._codec.processor_s

    def _end(self, number: int, problem: str | None) -> None:
        if (read := self._reads.pop(number, None)) and not read.done():
            read.set_exception(LinkError(problem))
        super()._end(number, problem)

    async def _read(self) -> None:
        try:
            while True:
                match await self._channel.receive():
                    case Piece() as piece:
                        self._cpu_s_before_piece = self._threads_cpu_s()
                        await (self._receive_direct(piece) if piece.messages else self._receive(piece))
                        self._worked_s = self.processor_s()
                        self._cpu_s_before_piece = None
                    case Located() as located if self.mapped:
                        self._copy(located, self.mapped)
                        await asyncio.sleep(0)  # More may be waiting, and reading those would never yield.
                    case Intact(number):
                        if (transfer := self._transfers.get(number)) and transfer.wire_bytes < transfer.plain_bytes:
                            raise LinkError("the peer confirmed a copy that was not made")
                        self._end(number, None)
                    case Abandoned(number, reason):
                        self._end(number, reason)
                    case unexpected:
                        raise LinkError(f"the peer sent {unexpected} on an open link")
        except Exception as error:  # Any error must end the transfers, or they would wait forever.
            self.close(str(error) if isinstance(error, LinkError) else f"internal error: {error!r}")

    def _copy(self, located: Located, pools: MappedPools) -> None:
        """Copy a fetch's blocks. They count as arrived only once the source has answered `Intact`."""
        self.meter.record_announcement(located.ready_at)
        if not (transfer := self._transfers.get(located.number)):
            return
        store, began_s = transfer.store, time.thread_time()
        store.copy_from_pool(pools.layers[transfer.form][: len(store.layers)], located.blocks, transfer.blocks)
        self._channel.send(Copied(located.number))
        copying_s = time.thread_time() - began_s
        self._record_unpacked(transfer, 0, transfer.plain_bytes, located.ready_at, copying_s)
        if store.device.type == "cpu":
            self._worked_s += copying_s

    async def _receive(self, piece: Piece) -> None:
        self.meter.record_announcement(piece.ready_at)
        asked = self._transfers.get(piece.number)
        link_bytes = round(piece.size * asked.contention) if asked else piece.size
        async with payload_deadline(piece.size):
            await self._pipe.receive(self.buffer, piece.size)
        self.meter.record_arrival(0 if self.mapped else link_bytes, piece.ready_at)
        if probe := self._probes.pop(piece.number, None):
            probe.set()
            return
        self.wire_bytes += piece.size
        if (read := self._reads.pop(piece.number, None)) and not read.done():
            read.set_result(self.buffer.get(0, piece.size).tobytes())
        if transfer := self._transfers.get(piece.number):
            await self._write(transfer, piece)
            if transfer.layers_written == len(transfer.store.layers):
                self._end(piece.number, None)
            if transfer.store.device.type == "cpu":
                self.meter.record_cpu_time(link_bytes, self.processor_s() - self._worked_s)

    async def _receive_direct(self, piece: Piece) -> None:
        """Receive a piece straight into the pool. Its blocks count as arrived only once the source says `Intact`."""
        self.meter.record_announcement(piece.ready_at)
        transfer = self._transfers.get(piece.number)
        if transfer is None:  # The fetch was withdrawn after the source had sent this.
            async with payload_deadline(piece.size):
                await self._pipe.unstamped.receive_all([self.buffer.bytes[:size] for size in piece.messages])
            self.meter.record_arrival(piece.size, piece.ready_at)
            return
        if not transfer.on_write:
            raise LinkError("the peer sent an unpacked piece that was not asked for")
        store, layers = transfer.store, _layers_of(piece, transfer)
        messages = announced_messages(store, layers, transfer.blocks, piece.messages)
        write = asyncio.create_task(self._pipe.unstamped.receive_all(messages))
        write.add_done_callback(lambda _: write.cancelled() or write.exception())  # It may outlive this call.
        transfer.on_write(write)
        async with payload_deadline(piece.size):
            await asyncio.shield(write)
        size = store.bytes_of(layers, transfer.end - transfer.start)
        self._record_unpacked(transfer, layers.stop, size, piece.ready_at, self.processor_s() - self._worked_s)

    def _record_unpacked(self, transfer: Transfer, layers: int, size: int, ready_at: float, cpu_s: float) -> None:
        """Count `size` bytes that have gone from pool to pool, after which the transfer has `layers` layers."""
        link_bytes = round(size * transfer.contention)
        self.meter.record_arrival(link_bytes, ready_at)
        self.wire_bytes += size
        transfer.record_arrival(layers, size)
        if transfer.store.device.type == "cpu":
            self.meter.record_cpu_time(link_bytes, cpu_s)

    async def _write(self, transfer: Transfer, piece: Piece) -> None:
        store = transfer.store
        tokens = transfer.end - transfer.start
        layers = _layers_of(piece, transfer)
        pages, size = Pages(layers, transfer.blocks, tokens), store.bytes_of(layers, tokens)
        if transfer.encoding == "plain":
            plain = decode("plain", self.buffer.bytes[: piece.size], store.states, size)
        else:
            payload = torch.from_numpy(self.buffer.get(0, piece.size))  # The codecs run on the host.
            if transfer.encoding == "residual":
                coarse = torch.empty(size, dtype=torch.uint8)
                store.read(pages, coarse)
                plain = await self._codec.run(lambda: add_residual(payload, store.states, coarse))
            else:
                plain = await self._codec.run(lambda: decode(transfer.encoding, payload, store.states, size))
            if piece.number not in self._transfers:
                return  # The transfer was withdrawn meanwhile, so its blocks may be another sequence's.
        store.write(pages, plain)
        transfer.record_arrival(layers.stop, piece.size)


def _layers_of(piece: Piece, transfer: Transfer) -> range:
    layers, count = range(transfer.layers_written, transfer.layers_written + piece.layers), len(transfer.store.layers)
    if not layers or layers.stop > count:
        raise LinkError(f"the peer sent {piece.layers} layers after {layers.start} of {count}")
    return layers
