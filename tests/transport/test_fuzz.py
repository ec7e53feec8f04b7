"""Seeded fuzzing of the messages and payloads that each end of a link reads."""

import asyncio
import random
import tracemalloc

import msgspec
import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job, Sampled, Sampling, Token
from kvrelay.transport import wire
from kvrelay.transport.buffers import HostBuffer
from kvrelay.transport.channel import Channel
from kvrelay.transport.codecs import decode, encode
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.outbound import OfferedBlocks, OutboundLink, RateLimiter
from kvrelay.transport.pipe import StampedPipe, TcpPipe

STATES = [LayerState(1, 2, 8, torch.bfloat16)] * 2
PLAIN = torch.randn(2 * 32 * 16, generator=torch.Generator().manual_seed(0)).bfloat16().view(torch.uint8)
ENCODINGS = ["plain", "lossless", "int8", "fp8", "coarse"]
EXTREMES = [0, 1, -1, 16, 33, 2**31, 2**63 - 1, 2**64 - 1, 1e308, float("nan"), "", b"", None, [], {}]
# These MessagePack headers claim an array, a map, bytes and text of 4 GiB.
HUGE_HEADERS = [bytes([kind]) + b"\xff\xff\xff\xf0" for kind in (0xDD, 0xDF, 0xC6, 0xDB)]
ROUNDS = 1500
BUFFER_BYTES = 1 << 20


class ReplayedStream:
    """A fake connection whose peer sent `content` and then closed it."""

    def __init__(self, content):
        self._content = content

    async def read(self, size):
        await self.read_into(memoryview(content := bytearray(size)))
        return content

    async def read_into(self, buffer):
        for _ in range(3):
            await asyncio.sleep(0)
        if len(buffer) > len(self._content):
            raise LinkError("the connection was closed")
        buffer[:], self._content = self._content[: len(buffer)], self._content[len(buffer) :]

    async def send(self, content):
        pass

    def write(self, content):
        pass

    def close(self):
        pass


def damaged(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            content[at] ^= 1 << rng.randrange(8)
        case 1:
            del content[at:]
        case 2:
            content[at : at + 5] = rng.choice(HUGE_HEADERS)
        case 3:
            content[at:at] = rng.randbytes(rng.randrange(1, 9))
    return bytes(content)


def framed(message, rng):
    """Return the message's frame with a wrong field, a damaged body, a damaged frame, or no damage."""
    damage = rng.randrange(4)
    if damage == 0 and isinstance(message, msgspec.Struct):
        message = msgspec.structs.replace(message, **{rng.choice(message.__struct_fields__): rng.choice(EXTREMES)})
    body = msgspec.msgpack.encode(message)
    body = damaged(body, rng) if damage == 1 else body
    frame = len(body).to_bytes(4, "little") + body
    return damaged(frame, rng) if damage == 2 else frame


@pytest.fixture(autouse=True)
def _no_large_allocation():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * BUFFER_BYTES


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (wire.FromReceiver, wire.Hello("boot", wire.Identity("1", "bfloat16", "c", "w"), b"address", 5)),
        (wire.FromSource, wire.Welcome(b"address")),
        (messages.ToWorker, messages.Generate(Job("j", [1, 2, 300], Sampling(4, logit_bias={1: 2.0})))),
        (list[messages.FromWorker], [Token("j", Sampled(5, "stop", -0.5, ((5, -0.5),)))] * 2),
    ],
    ids=["hello", "welcome", "command", "events"],
)
async def test_a_message_is_read_or_refused(kind, message):
    outcomes = set()
    for seed in range(ROUNDS):
        try:
            outcomes.add(await Channel(ReplayedStream(framed(message, random.Random(seed))), kind).receive() == message)
        except LinkError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_payload_decodes_to_the_size_asked_for_or_is_refused(encoding):
    whole, outcomes = encode(encoding, PLAIN, STATES).numpy().tobytes(), set()
    for seed in range(ROUNDS):
        payload = torch.tensor(list(damaged(whole, random.Random(seed))), dtype=torch.uint8)
        try:
            outcomes.add(len(decode(encoding, payload, STATES, len(PLAIN))))
        except LinkError:
            outcomes.add("refused")
    assert outcomes == {len(PLAIN), "refused"}


async def test_a_receiver_ends_its_transfer_once_writes_only_its_own_blocks_and_keeps_a_sane_rate():
    store, buffer, problems = PageStore(STATES, 4, torch.device("cpu")), HostBuffer(BUFFER_BYTES), set()
    for seed in range(ROUNDS):
        rng, ended = random.Random(seed), asyncio.Queue()
        encoding, content = rng.choice(ENCODINGS), b""
        for number, layer in enumerate(PLAIN.chunk(2), 1):
            payload = encode(encoding, layer, STATES).numpy().tobytes()
            content += framed(wire.Piece(1, 1, len(payload), 0.0), rng) + payload + number.to_bytes(8, "big")
        channel = Channel(ReplayedStream(content), wire.FromSource)
        link = InboundLink(channel, StampedPipe(TcpPipe(channel)), buffer)
        link.fetch(Transfer("job", "kv", 0, 32, store, [1, 2], lambda _, why, to=ended: to.put_nowait(why), encoding))
        problems.add(await ended.get())
        link.close()
        assert ended.empty() and 0 < link.meter.costs.byte_s < float("inf") and link.piece_bytes, seed
    assert not any(layer[[0, 3]].any() for layer in store.layers)
    assert None in problems and not [problem for problem in problems if problem and "internal error" in problem]


async def test_a_source_serves_or_hangs_up():
    class Source:
        def __init__(self):
            self.watchers, self.asked = set(), 0

        def offered_blocks(self, form):
            self.asked += 1
            return OfferedBlocks(store, [1, 2], [32, 32], 32)

    store, buffer, source = PageStore(STATES, 4, torch.device("cpu")), HostBuffer(BUFFER_BYTES), Source()
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        asked = [
            wire.Fetch(1, "job", "kv", 0, 32, rng.choice([*ENCODINGS, "residual"]), 1024),
            wire.Probe(2, 64),
            wire.Withdraw(1),
        ]
        channel = Channel(ReplayedStream(b"".join(framed(message, rng) for message in asked)), wire.FromReceiver)
        await OutboundLink(
            channel, StampedPipe(TcpPipe(channel)), {"job": source}.get, RateLimiter(), buffer, HostBuffer, {}
        ).run()
        source.watchers.clear()
    assert source.asked > ROUNDS / 4
