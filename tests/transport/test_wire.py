"""What a worker does when its peer breaks the protocol."""

import asyncio
import sys

import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.transport.channel import Listener, connect
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.pipe import Staging, TcpPipe
from kvrelay.transport.ucx import open_ucx
from kvrelay.transport.wire import FromReceiver, FromSource, Piece, Welcome

TOKEN_BYTES = 8


def piece(first_layer=0, end_layer=1, start=16, end=32, size=None):
    size = (end_layer - first_layer) * (end - start) * TOKEN_BYTES if size is None else size
    return Piece("job", first_layer, end_layer, start, end, size)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (piece(start=0), "does not continue"),
        (piece(start=32, end=40), "does not continue"),
        (piece(end=48), "does not continue"),
        (piece(end=20), "does not continue"),
        (piece(end_layer=3), "does not continue"),
        (piece(first_layer=1), "does not continue"),
        (piece(size=8), "does not continue"),
        (piece(size=1 << 40), "malformed"),
        (Welcome(None), "on an open link"),
        (b"\xff\xff\xff\xff", "the limit is"),
        (b"\x01\x00\x00\x00\xc1", "malformed"),
    ],
    ids=str,
)
async def test_a_bad_message_ends_the_link_and_writes_nothing(message, problem):
    async def source(channel):
        await channel.receive()
        await channel.send_bytes(message) if isinstance(message, bytes) else channel.send(message)
        if isinstance(message, Piece) and message.size < 1000:
            staging = Staging(TcpPipe(channel))
            staging.buffer[: message.size] = 1
            await staging.send(message.size)
        await channel.receive()

    listener = Listener(source, FromReceiver)
    channel = await connect("127.0.0.1", await listener.start("127.0.0.1"), FromSource)
    store = PageStore([LayerState(1, 2, 1, torch.float32)] * 2, 4, torch.device("cpu"))
    link = InboundLink(channel, Staging(TcpPipe(channel)), store)
    transfer = link.fetch("job", [0, 1, 2], 16, 40)
    await asyncio.wait_for(transfer.over.wait(), 30)
    listener.close()
    assert problem in transfer.problem and not link.alive
    assert transfer.whole_tokens == 16 and not any(layer.any() for layer in store.layers)


def test_without_ucxx_there_is_a_warning_and_tcp(monkeypatch, caplog):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "ucxx", None)
    assert open_ucx("127.0.0.1") is None
    assert "plain TCP" in caplog.text
