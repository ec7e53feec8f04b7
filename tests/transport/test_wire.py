"""What a worker does when its peer breaks the protocol."""

import asyncio
import sys

import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.transport.buffers import HostBuffer
from kvrelay.transport.channel import Listener, connect
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.pipe import StampedPipe, TcpPipe
from kvrelay.transport.ucx import open_ucx
from kvrelay.transport.wire import FromReceiver, FromSource, Piece, Welcome
from tests.support.daemons import run_on_daemon_thread

LAYER_BYTES = 24 * 8
STATES = [LayerState(1, 2, 1, torch.float32)] * 2


def piece(layers=1, size=None):
    return Piece(1, layers, layers * LAYER_BYTES if size is None else size, 0.0)


@pytest.mark.parametrize(
    ("message", "encoding", "problem"),
    [
        (piece(layers=0), "plain", "0 layers"),
        (piece(layers=3), "plain", "3 layers"),
        (piece(size=8), "plain", "wrong size"),
        (piece(size=8), "int8", "wrong size"),
        (piece(size=8), "lossless", "wrong size"),
        (piece(), "lossless", "damaged"),
        (piece(size=1 << 40), "plain", "the limit is"),
        (piece(size=-1), "plain", "malformed"),
        (Welcome(None), "plain", "on an open link"),
        (b"\xff\xff\xff\xff", "plain", "the limit is"),
        (b"\x01\x00\x00\x00\xc1", "plain", "malformed"),
    ],
    ids=str,
)
async def test_a_bad_message_ends_the_link_and_writes_nothing(message, encoding, problem):
    async def source(channel):
        await channel.receive()
        if isinstance(message, bytes):
            channel.stream.write(message)
        else:
            channel.send(message)
        if isinstance(message, Piece) and 0 <= message.size < 1000:
            ones = HostBuffer(1000)
            ones.bytes.fill_(1)
            await StampedPipe(TcpPipe(channel)).send(ones, message.size)
        await channel.receive()

    listener = Listener(source, FromReceiver, b"secret")
    channel = await connect("127.0.0.1", await listener.start("127.0.0.1"), FromSource, b"secret")
    store, ended = PageStore(STATES, 4, torch.device("cpu")), asyncio.Queue()
    link = InboundLink(channel, StampedPipe(TcpPipe(channel)), HostBuffer(1000))
    link.fetch(Transfer("job", "kv", 16, 40, store, [1, 2], lambda _, why: ended.put_nowait(why), encoding))
    assert problem in await asyncio.wait_for(ended.get(), 30)
    listener.close()
    assert not link.alive and not any(layer.any() for layer in store.layers)


def test_without_ucxx_there_is_a_warning_and_tcp(monkeypatch, caplog):
    async def start():
        return open_ucx("127.0.0.1")

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "ucxx", None)
    assert run_on_daemon_thread(start()) is None
    assert "over TCP" in caplog.text and "ModuleNotFoundError" in caplog.text
