"""Runs of blocks that cross a link unpacked."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.outbound import OfferedBlocks, RateLimiter
from kvrelay.transport.pipe import TcpPipe
from kvrelay.transport.runs import announced_messages
from kvrelay.transport.wire import Identity

STATES = [LayerState(8, 2, 256, torch.float32)] * 2
PAGE_BYTES = 256 << 10
RUN, SCATTERED = [4, 5, 6, 7], [0, 2, 4, 6]


@pytest.fixture
async def pair():
    source, target = (PageStore(STATES, 8, torch.device("cpu")) for _ in range(2))
    for layer in source.layers:
        layer.uniform_(1, 2)
    pair = SimpleNamespace(watchers=set(), source=source, target=target, ended=asyncio.Queue(), writes=[], held=RUN)
    pair.offered_blocks = lambda _: pair.held and OfferedBlocks(source, pair.held, [64, 64], 64)
    agents = [TransferAgent(Identity("", "", "", ""), b"secret", lambda _: pair, RateLimiter()) for _ in range(2)]
    peer, _ = [await agent.start("worker", "127.0.0.1", None) for agent in agents]
    pair.link = await agents[1].link_to(peer)

    def fetch(blocks, encoding="plain"):
        transfer = Transfer("", "kv", 0, 64, target, blocks, lambda _, why: pair.ended.put_nowait(why), encoding)
        transfer.on_write = pair.writes.append
        pair.link.fetch(transfer)
        return transfer

    pair.fetch = fetch
    yield pair
    for agent in agents:
        agent.close()


@pytest.mark.parametrize(
    ("sent", "received", "encoding", "is_direct"),
    [
        (RUN, [1, 2, 3, 4], "plain", True),
        (SCATTERED, RUN, "plain", False),
        (RUN, SCATTERED, "plain", False),
        (RUN, RUN, "lossless", False),
    ],
)
async def test_only_plain_runs_that_are_long_at_both_ends_go_unpacked(pair, sent, received, encoding, is_direct):
    pair.held = sent
    pair.fetch(received, encoding)
    assert await pair.ended.get() is None and bool(pair.writes) == is_direct
    for source, target in zip(pair.source.layers, pair.target.layers, strict=True):
        assert torch.equal(target[received], source[sent]) and target.count_nonzero() == source[sent].numel()


async def test_blocks_that_the_source_gave_up_while_they_were_sent_do_not_count_as_arrived(pair, monkeypatch):
    async def send_and_release(pipe, messages, send_all=TcpPipe.send_all):
        await send_all(pipe, messages)
        if messages[-1].data_ptr() >= pair.source.layers[-1].data_ptr():
            pair.held = None

    monkeypatch.setattr(TcpPipe, "send_all", send_and_release)
    pair.fetch(RUN)
    assert "no longer holds" in await pair.ended.get() and pair.link.alive


async def test_a_piece_that_comes_after_its_withdrawal_writes_no_block(pair, monkeypatch):
    transfer = pair.fetch(RUN)
    monkeypatch.setattr(pair.link.meter, "record_announcement", lambda _: pair.link.withdraw(transfer))
    await asyncio.sleep(0.1)
    await pair.link.probe(0)
    assert pair.ended.empty() and not pair.writes and not any(layer.any() for layer in pair.target.layers)


@pytest.mark.parametrize("pages", [[], [2], [4, 4], [2, 1, 2, 1], [2, 2, 1, 3], [2, 3, 2, 3], [2, 2, 0.5, 2, 2, 0.5]])
def test_messages_that_would_write_outside_the_blocks_or_leave_a_gap_are_refused(pages):
    store, blocks = PageStore(STATES, 8, torch.device("cpu"), touch=False), [1, 2, 5, 6]
    assert len(announced_messages(store, range(2), blocks, [2 * PAGE_BYTES] * 4)) == 4
    with pytest.raises(LinkError, match="do not fit"):
        announced_messages(store, range(2), blocks, [int(count * PAGE_BYTES) for count in pages])
