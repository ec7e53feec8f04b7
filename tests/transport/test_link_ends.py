"""Both ends of a link over a real socket: what runs on the event loop, and how each wait ends."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from kvrelay.transport import deadlines, inbound, outbound
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.buffers import HostBuffer
from kvrelay.transport.channel import Listener, connect
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.outbound import OfferedBlocks, OutboundLink, RateLimiter
from kvrelay.transport.pipe import StampedPipe, TcpPipe
from kvrelay.transport.wire import FromReceiver, FromSource, Identity, Piece, Probe

STATES = [LayerState(2, 2, 8, torch.float32)] * 2


@pytest.fixture
async def pair():
    source, target = (PageStore(STATES, 2, torch.device("cpu")) for _ in range(2))
    for layer in source.layers:
        layer.uniform_(1, 2)
    offer = SimpleNamespace(watchers=set(), offered_blocks=lambda _: OfferedBlocks(source, [0, 1], [32, 32], 32))
    rate_limiter = RateLimiter()
    agents = [TransferAgent(Identity("", "", "", ""), b"secret", lambda _: offer, rate_limiter) for _ in range(2)]
    peer, _ = [await agent.start("worker", "127.0.0.1", None) for agent in agents]
    link, ended = await agents[1].link_to(peer), asyncio.Queue()

    def fetch(encoding):
        transfer = Transfer("", "kv", 0, 32, target, [0, 1], lambda _, why: ended.put_nowait(why), encoding)
        link.fetch(transfer)
        return transfer

    yield SimpleNamespace(link=link, fetch=fetch, ended=ended, source=source, target=target, rate_limiter=rate_limiter)
    for agent in agents:
        agent.close()


@pytest.fixture
def hold(monkeypatch):
    """Make a codec function wait for the test, which can only release it if the event loop is free."""

    def hold(module, name):
        real, loop = getattr(module, name), asyncio.get_running_loop()
        held = SimpleNamespace(entered=asyncio.Event(), released=threading.Event())

        def waiting(*arguments):
            loop.call_soon_threadsafe(held.entered.set)
            assert threading.current_thread() is not threading.main_thread(), "it ran on the event loop"
            held.released.wait(60)
            return real(*arguments)

        monkeypatch.setattr(module, name, waiting)
        return held

    return hold


@pytest.mark.parametrize("encoding", ["lossless", "int8"])
async def test_the_event_loop_runs_while_a_piece_is_encoded_and_decoded(pair, hold, encoding):
    stages = [hold(outbound, "encode"), hold(inbound, "decode")]
    pair.fetch(encoding)
    for stage in stages:
        await asyncio.wait_for(stage.entered.wait(), 30)
        stage.released.set()
    assert await pair.ended.get() is None
    torch.testing.assert_close(pair.target.layers, pair.source.layers, atol=0.02 if encoding == "int8" else 0, rtol=0)


async def test_a_residual_waits_until_the_source_is_idle_and_lets_later_fetches_pass(pair):
    pair.fetch("coarse")
    assert await pair.ended.get() is None
    pair.rate_limiter.mark_busy, pair.rate_limiter.idle_at = lambda: None, time.monotonic() + 3600
    residual, later = pair.fetch("residual"), pair.fetch("coarse")
    assert await pair.ended.get() is None
    await pair.link.probe(0)
    assert later.wire_bytes and not residual.wire_bytes
    pair.rate_limiter.idle_at = 0.0
    pair.link.withdraw(residual)
    pair.fetch("residual")
    assert await pair.ended.get() is None and all(map(torch.equal, pair.target.layers, pair.source.layers))


async def test_a_transfer_withdrawn_while_it_is_decoded_writes_no_block(pair, hold):
    decoding, transfer = hold(inbound, "decode"), pair.fetch("lossless")
    await decoding.entered.wait()
    pair.link.withdraw(transfer)
    decoding.released.set()
    await pair.link.probe(0)
    assert pair.ended.empty() and not any(layer.any() for layer in pair.target.layers)


async def never(*_):
    await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def channel_to(serve):
    """Yield a receiver's channel to a source that runs `serve`."""
    with contextlib.closing(Listener(serve, FromReceiver, b"secret")) as listener:
        channel = await connect("127.0.0.1", await listener.start("127.0.0.1"), FromSource, b"secret")
        with contextlib.closing(channel):
            yield channel


@pytest.mark.parametrize("wait", [lambda link: link.probe(0), lambda link: link.read_file("file", 0, 1)])
async def test_a_source_that_never_answers_closes_the_link(monkeypatch, wait):
    monkeypatch.setattr(deadlines, "SILENT_S", 0.01)
    async with channel_to(never) as channel:
        link = inbound.InboundLink(channel, StampedPipe(TcpPipe(channel)), HostBuffer(1))
        with pytest.raises(LinkError, match="did not cross the link"):
            await wait(link)
        assert not link.alive


async def test_a_payload_that_is_announced_and_never_comes_ends_its_transfer(pair, monkeypatch):
    monkeypatch.setattr(deadlines, "SILENT_S", 0.01)
    pair.rate_limiter.bytes_per_s = 1e-3
    pair.fetch("plain")
    assert "did not cross the link" in await pair.ended.get()


async def test_a_source_hangs_up_on_a_receiver_that_never_reads(monkeypatch):
    class BlockedPipe(TcpPipe):
        send = never

    async def serve(channel):
        pipe = StampedPipe(BlockedPipe(channel))
        await OutboundLink(channel, pipe, {}.get, RateLimiter(), HostBuffer(1), HostBuffer, {}).run()

    monkeypatch.setattr(deadlines, "SILENT_S", 0.01)
    async with channel_to(serve) as channel:
        channel.send(Probe(1, 1))
        assert isinstance(await channel.receive(), Piece)
        with pytest.raises(LinkError, match="connection was"):
            await channel.receive()


async def test_a_file_that_is_gone_does_not_close_the_link(pair):
    with pytest.raises(LinkError, match="no longer has the file"):
        await pair.link.read_file("file", 0, 1)
    assert pair.link.alive


async def test_a_distant_peers_latency_is_not_taken_for_its_rate():
    class DistantLink(inbound.InboundLink):
        async def probe(self, size):
            return 0.05 + size * 1e-8 + (0.01 if size else 0)

    async with channel_to(never) as channel:
        with contextlib.closing(DistantLink(channel, StampedPipe(TcpPipe(channel)), HostBuffer(1))) as link:
            await link.calibrate()
    assert link.costs.byte_s == pytest.approx(1e-8, rel=1)
