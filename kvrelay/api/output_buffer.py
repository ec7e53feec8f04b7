"""Buffers an answer's chunks between the workers and a client that reads at its own pace."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import chain, groupby
from typing import cast

import msgspec

from kvrelay.api.limits.fair_limit import Reservation
from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.results import Chunk, Report, ToolCall, Usage

UNREAD_S = 60.0
"""The rest of a finished answer is dropped once its client has read nothing for this long."""
MAX_ANSWER_BYTES = 128 << 20
"""The most of one answer that a gateway holds: all of an unstreamed one, or what a stream's client has yet to read."""
MAX_HELD_ANSWER_BYTES = 512 << 20
TOKEN_BYTES, LOGPROB_BYTES = 16, 128
"""The bytes that a token and a logprob are charged, which is about their size in a response."""
JOINED_BYTES = 16 << 10
"""Chunks are joined up to this size, so that encoding one never takes the event loop long."""


class OutputBuffer:
    """Queues chunks for one reader. A choice's waiting chunks are joined, but no chunk is delayed to be joined."""

    def __init__(self, reservation: Reservation) -> None:
        """The buffer keeps `reservation` equal to the bytes that it holds."""
        self.reader_keeps_all = False
        """Whether chunks still count once they are read, because the reader gathers them into one response."""
        self._reservation = reservation
        self._held_bytes = 0
        self._waiting: dict[int, deque[Chunk | bytes]] = {}
        """The unread chunks of each choice. All but the latest are serialized, to keep garbage collections short."""
        self._end: tuple[Usage, Report] | KvrelayError | None = None
        self._reader_wakeup: asyncio.Future[None] | None = None
        self._was_read = False
        self._expiry: asyncio.TimerHandle | None = None

    def put(self, chunk: Chunk) -> None:
        """Queue a chunk. Raise an error, which ends the answer, if that would pass a memory limit."""
        if isinstance(self._end, KvrelayError):
            return  # A choice may deliver once more before its cancellation reaches it.
        size = _size(chunk)
        if self._held_bytes + size > MAX_ANSWER_BYTES:
            raise InvalidRequestError(
                f"the part of the answer that is still to be sent is larger than the limit of {MAX_ANSWER_BYTES} "
                "bytes; stream it and read it as it comes, or ask for fewer tokens, choices or logprobs"
            )
        self._count(size)
        if waiting := self._waiting.get(chunk.index):
            latest = [cast(Chunk, waiting.pop())]
            append_chunk(latest, chunk)
            waiting.extend([*map(msgspec.msgpack.encode, latest[:-1]), latest[-1]])
        else:
            self._waiting[chunk.index] = deque([chunk])
        # A reader that gathers plain text can wait for the end.
        if chunk.logprobs or chunk.prompt_logprobs or not self.reader_keeps_all:
            self._wake_reader()

    def end(self, end: tuple[Usage, Report] | KvrelayError) -> None:
        """End the stream, unless it has ended. Usage and report go on the last chunk, which must still be queued."""
        if self._end is None:
            self._end = end
            self._wake_reader()
            self._expire_if_unread()

    def discard(self, error: KvrelayError) -> None:
        """Drop the unread chunks. The reader gets `error`, unless the stream has already failed."""
        self._waiting.clear()
        if not self.reader_keeps_all:
            self._count(-self._held_bytes)
        self._end = self._end if isinstance(self._end, KvrelayError) else error
        self._wake_reader()
        if self._expiry:
            self._expiry.cancel()

    def close(self) -> None:
        """Release the answer's reservation, because its response has been sent or abandoned."""
        self._count(-self._held_bytes)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while True:
            if self._waiting:
                chunk = self._take()
                self._was_read = True
                if isinstance(self._end, tuple) and not self._waiting:
                    yield replace(chunk, usage=self._end[0], report=self._end[1])
                    return
                yield chunk
                if self._waiting:
                    await asyncio.sleep(0)  # A reader with a backlog would otherwise block the event loop.
            elif isinstance(self._end, KvrelayError):
                raise self._end
            else:
                self._reader_wakeup = asyncio.get_running_loop().create_future()
                await self._reader_wakeup

    def _wake_reader(self) -> None:
        if self._reader_wakeup and not self._reader_wakeup.done():
            self._reader_wakeup.set_result(None)

    def _take(self) -> Chunk:
        """Pop the next chunk, taking the choices round-robin."""
        waiting = self._waiting.pop(next(iter(self._waiting)))
        first = waiting.popleft()
        chunk = msgspec.msgpack.decode(first, type=Chunk) if isinstance(first, bytes) else first
        if waiting:
            self._waiting[chunk.index] = waiting
        if not self.reader_keeps_all:
            self._count(-_size(chunk))
        return chunk

    def _count(self, change: int) -> None:
        self._reservation.resize(self._held_bytes + change)
        self._held_bytes += change

    def _expire_if_unread(self) -> None:
        def check() -> None:
            if self._was_read:
                self._expire_if_unread()
            else:
                self.discard(KvrelayError(f"the client read nothing for {UNREAD_S:g} s, so the rest was dropped"))

        self._was_read = False
        self._expiry = asyncio.get_running_loop().call_later(UNREAD_S, check)


def append_chunk(chunks: list[Chunk], chunk: Chunk) -> None:
    """Append a chunk, or join it to the last one. Millions of small chunks would make garbage collections long."""
    if chunks and _size(chunks[-1]) + _size(chunk) <= JOINED_BYTES:
        chunk = join_chunks([chunks.pop(), chunk])
    chunks.append(chunk)


def _size(chunk: Chunk) -> int:
    size = (len(chunk.token_ids) + len(chunk.prompt_token_ids)) * TOKEN_BYTES
    for logprob in chunk.logprobs + chunk.prompt_logprobs:
        size += (1 + len(logprob.top)) * LOGPROB_BYTES
    return size


def join_chunks(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(
        index=chunks[0].index,
        text="".join([chunk.text for chunk in chunks]),
        token_ids=tuple(chain.from_iterable([chunk.token_ids for chunk in chunks])),
        logprobs=tuple(chain.from_iterable([chunk.logprobs for chunk in chunks])),
        finish_reason=chunks[-1].finish_reason,
        stop_string=chunks[-1].stop_string,
        reasoning="".join([chunk.reasoning for chunk in chunks]),
        tool_calls=_join_calls([call for chunk in chunks for call in chunk.tool_calls]),
        prompt_token_ids=chunks[0].prompt_token_ids,
        prompt_logprobs=tuple(chain.from_iterable([chunk.prompt_logprobs for chunk in chunks])),
    )


def _join_calls(parts: list[ToolCall]) -> tuple[ToolCall, ...]:
    calls = [list(same) for _, same in groupby(parts, key=lambda part: part.index)]
    return tuple([replace(call[0], arguments="".join([part.arguments for part in call])) for call in calls])
