"""Hand-offs that need a hand inside the cluster. Those that a client alone can see are in tests/e2e."""

import asyncio
import threading

import pytest
import torch
from msgspec.structs import replace

from kvrelay import InvalidRequestError
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import restore
from kvrelay.prefill_worker import offer
from kvrelay.routing.costs import CHUNK_TOKENS
from kvrelay.transport.inbound import InboundLink
from tests.support import tiny
from tests.support.clusters import SPLIT, Brake, Valve, assert_clean, eventually, local_cluster, pages_of, tokens
from tests.support.engines import reference

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4
PROMPT = tiny.prompt(3 * CHUNK_TOKENS, "hand-off")


@pytest.fixture
def valve():
    return Valve()


@pytest.fixture
async def cluster(tiny_folder, valve):
    async with local_cluster(tiny_folder, pool_tokens=len(PROMPT) + 2 * B, valve=valve) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return reference(tiny_folder, PROMPT, max_tokens=12)


async def stuck_halfway(cluster, valve, **options):
    """A request whose first chunk, and part of whose second, have crossed the link."""
    valve.allow(int(1.5 * CHUNK_TOKENS * TOKEN_BYTES))
    request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=12, **SPLIT | options))
    await valve.holding.wait()
    return request


@pytest.fixture(autouse=True)
def _a_piece_for_each_layer(monkeypatch, uncompressed):
    """Whatever the link measures, a fetch is one chunk, and its layers travel one by one and uncompressed."""
    monkeypatch.setattr(InboundLink, "piece_bytes", CHUNK_TOKENS * TOKEN_BYTES // 3)
    monkeypatch.setattr(InboundLink, "blocks_per_fetch", lambda *_: CHUNK_TOKENS // B)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_transferred_bf16_pages_are_bit_identical(tiny_folder, transport):
    async with local_cluster(tiny_folder, dtype="bfloat16", shares_pools=transport == "shm") as cluster:
        report = (await cluster.client.generate(PROMPT, max_tokens=2, **SPLIT)).report
        assert (report.transport, report.wire_bytes) == (transport, len(PROMPT) * TOKEN_BYTES // 2)
        assert pages_of(cluster.workers["decode-0"], PROMPT) == pages_of(cluster.workers["prefill-0"], PROMPT)


async def test_blocks_copied_from_a_source_that_then_freezes_are_recomputed(tiny_folder, valve, monkeypatch, expected):
    monkeypatch.setattr(restore, "STALL_S", 0.2)
    async with local_cluster(tiny_folder, valve=valve, shares_pools=True) as cluster:
        pool = cluster.workers["decode-0"].engine.storage.kv

        def copy_damaged(source, source_blocks, blocks):
            valve.allow(0)
            for layer in pool.layers:
                layer[list(blocks)] = torch.nan

        monkeypatch.setattr(pool, "copy_from_pool", copy_damaged)
        answer = await cluster.client.generate(PROMPT, max_tokens=12, **SPLIT)
        assert (answer.choices[0].token_ids, answer.report.tokens.kv) == (expected, 0) and answer.report.wire_bytes
        valve.open()
        await assert_clean(cluster.client)


async def test_a_layer_crosses_the_link_before_the_next_is_computed(cluster, tiny_folder, monkeypatch, expected):
    executor, may_go_on = cluster.workers["prefill-0"].engine.executor, threading.Event()

    def pause_after_a_layer(step, on_layer_written, launch=executor.launch):
        return launch(step, lambda layer: (on_layer_written(layer), may_go_on.wait(30)))

    monkeypatch.setattr(executor, "launch", pause_after_a_layer)
    request = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=12, **SPLIT))
    [link] = cluster.workers["decode-0"].agent.links.values()
    await eventually(lambda: link.wire_bytes == CHUNK_TOKENS * TOKEN_BYTES // 3, "the first layer arrived")
    may_go_on.set()
    assert await request == expected


async def test_the_first_token_does_not_wait_for_the_transfer(cluster, valve, expected):
    valve.allow(0)
    chunks = cluster.client.stream(PROMPT, max_tokens=12, **SPLIT)
    first = await anext(chunks)
    await asyncio.sleep(0.2)
    valve.open()
    rest = [chunk async for chunk in chunks]
    assert sum((chunk.token_ids for chunk in rest), first.token_ids) == expected
    assert rest[-1].report.tokens.kv == len(PROMPT) and rest[-1].report.ms.restore > 0


async def test_a_request_cancelled_mid_transfer_does_not_spoil_the_one_that_takes_its_blocks(
    cluster, valve, tiny_folder
):
    (await stuck_halfway(cluster, valve)).cancel()
    await eventually(
        lambda: not any(w.engine.cache.pool.held for w in cluster.workers.values()), "its blocks were freed"
    )
    other = tiny.prompt(len(PROMPT), "other")
    await tokens(cluster.client, other, max_tokens=1, route="local")
    written = pages_of(cluster.workers["decode-0"], other)

    [link] = cluster.workers["decode-0"].agent.links.values()
    before = link.wire_bytes
    valve.open()
    await eventually(lambda: link.wire_bytes > before, "the cancelled request's late bytes arrived")
    assert pages_of(cluster.workers["decode-0"], other) == written
    assert await tokens(cluster.client, other, max_tokens=12, **SPLIT) == reference(tiny_folder, other, max_tokens=12)
    await assert_clean(cluster.client)


async def test_a_cut_link_ends_in_recomputing_and_is_dialled_again(cluster, valve, expected):
    request = await stuck_halfway(cluster, valve)
    [link] = cluster.workers["decode-0"].agent.links.values()
    await eventually(lambda: link.wire_bytes > CHUNK_TOKENS * TOKEN_BYTES, "part of the second chunk arrived")
    valve.cut()
    answer = await request
    assert answer.choices[0].token_ids == expected
    assert (answer.report.tokens.kv, answer.report.tokens.computed) == (CHUNK_TOKENS, 2 * CHUNK_TOKENS)
    assert "because the connection was" in answer.report.reason
    assert (await cluster.client.generate(tiny.prompt(40, 1), max_tokens=2, **SPLIT)).report.tokens.kv == 40
    await assert_clean(cluster.client)


async def test_a_silent_link_ends_in_recomputing(cluster, valve, expected, monkeypatch):
    request = await stuck_halfway(cluster, valve)
    with monkeypatch.context() as patch:
        patch.setattr(restore, "STALL_S", 0.3)
        answer = await request
    assert answer.choices[0].token_ids == expected and "nothing arrived" in answer.report.reason
    valve.open()
    assert not (await cluster.client.status()).links
    assert (await cluster.client.generate(tiny.prompt(40, 1), max_tokens=2, **SPLIT)).report.tokens.kv == 40
    await assert_clean(cluster.client)


async def test_state_that_the_source_let_go_is_recomputed(cluster, valve, expected, monkeypatch):
    monkeypatch.setattr(offer, "UNCLAIMED_S", 0)
    decode, prefill = cluster.workers["decode-0"], cluster.workers["prefill-0"]
    decode.agent.links.popitem()[1].close()
    valve.allow(0)
    request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=12, **SPLIT))
    await eventually(lambda: prefill.engine.cache.pool.idle and not prefill.engine.cache.pool.held, "the offer expired")
    for layer in prefill.engine.storage.kv.layers:
        layer.fill_(torch.nan)
    valve.open()
    answer = await request
    assert answer.choices[0].token_ids == expected and "no longer holds" in answer.report.reason


async def test_what_the_decode_worker_refuses_is_freed_at_once(cluster, valve, tiny_folder):
    decode, prefill = cluster.workers["decode-0"], cluster.workers["prefill-0"]
    decode.agent.links.popitem()[1].close()
    decode.agent.identity = replace(decode.agent.identity, weights="new")
    valve.allow(0)
    chunks = cluster.client.stream(PROMPT[:40], max_tokens=700, **SPLIT)
    received = (await anext(chunks)).token_ids
    assert prefill.engine.cache.pool.held == 3
    valve.open()
    received += (await anext(chunks)).token_ids
    assert (await cluster.client.status()).workers[0].blocks_held == 0
    async for chunk in chunks:
        received += chunk.token_ids
    assert received == reference(tiny_folder, PROMPT[:40], max_tokens=700)
    assert "refused to pair: they differ in weights" in chunk.report.reason


async def test_losing_the_prefill_worker_loses_no_request(cluster, valve, expected):
    request = await stuck_halfway(cluster, valve)
    cluster.workers["prefill-0"].close()
    valve.open()
    assert (await request).choices[0].token_ids == expected
    assert [worker.state for worker in (await cluster.client.status()).workers] == ["dead", "ready"]
    assert (await cluster.client.generate([1], max_tokens=2)).report.route == "local"
    forced = (await cluster.client.generate([1], max_tokens=2, route="remote")).report
    assert forced.route == "local" and forced.reason.startswith("remote needs a prefill worker")


async def test_losing_the_prefill_worker_does_not_lose_an_answer_of_one_token(cluster, expected):
    prefill = cluster.workers["prefill-0"]
    brake = Brake(prefill)
    request = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=1, **SPLIT))
    await brake.held()
    prefill.close()
    brake.release()
    assert await request == expected[:1]


async def test_choices_that_outlive_the_first_still_decode_on_the_decode_worker(cluster, tiny_folder):
    options = {"temperature": 9.0, "seed": 1, "max_tokens": 2 * B}
    ends_first = reference(tiny_folder, [5], **options)[:1]
    answer = await cluster.client.generate(
        [5], n=2, stop_token_ids=ends_first, ignore_eos=True, route="remote", **options
    )
    assert [len(choice.token_ids) for choice in answer.choices] == [1, 2 * B]
    assert [bool(worker.blocks_cached) for worker in (await cluster.client.status()).workers] == [False, True]


async def test_losing_the_decode_worker_mid_transfer_leaves_the_answer_to_the_prefill_worker(cluster, valve, expected):
    request = await stuck_halfway(cluster, valve)
    cluster.workers["decode-0"].close()
    answer = await request
    assert (answer.choices[0].token_ids, answer.report.route) == (expected, "stay")
    assert answer.report.reason.startswith("decode-0 was lost")
    await assert_clean(cluster.client)


async def test_a_new_gateway_finds_the_workers_and_their_caches_but_nothing_that_the_old_one_held(cluster, valve):
    request = await stuck_halfway(cluster, valve)
    cluster.service.gateway.close()
    request.cancel()
    valve.open()
    successor = await cluster.add_gateway()
    await assert_clean(successor.client)
    answer = await successor.client.generate(PROMPT, max_tokens=2)
    assert answer.usage.cached_tokens >= CHUNK_TOKENS


async def test_without_prefill_workers_it_is_an_ordinary_server(tiny_folder, expected):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        answer = await cluster.client.generate(PROMPT, max_tokens=12, **SPLIT | {"route": "auto"})
        assert (answer.choices[0].token_ids, answer.report.route, answer.report.transport) == (expected, "local", None)
        with pytest.raises(InvalidRequestError, match=r"route: remote needs .* --prefill 0"):
            await cluster.client.generate(PROMPT, route="remote")
