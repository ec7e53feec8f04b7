"""Windows and snapshots through real workers: the bytes that they take, migration and contexts."""

import asyncio
import math

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.transport.wire import MAX_PAYLOAD_BYTES
from tests.support import families, tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    assert_clean,
    count_prompt_tokens,
    empty_pools,
    eventually,
    local_cluster,
    price_as_a_large_model,
)
from tests.support.engines import transformers_greedy
from tests.support.state_kinds import KINDS, WINDOW, expected, saved, small_pools

LAYER_BYTES = 4 * 2 * 16 * 4
"""A token takes this many bytes in one layer of a windowed model."""


async def answered(cluster, kind, prompt, count, **options):
    answer = await cluster.client.generate(prompt, max_tokens=count, **GREEDY | options)
    assert answer.choices[0].token_ids == await asyncio.to_thread(expected, kind, prompt, count)
    return answer


async def held_and_sent(cluster, kind, length):
    """Hand a prompt off. Return the bytes that each pool of the decode worker holds for it, and the link's bytes."""
    engine, brake = cluster.workers["decode-0"].engine, Brake(cluster.workers["decode-0"])
    request = asyncio.create_task(answered(cluster, kind, tiny.prompt(length, length), 3, **SPLIT))
    await brake.held()
    groups, pools = engine.cache.groups, engine.storage.pools
    held = {form: groups[form].pool.held * B * pools[form].bytes_per_token for form in groups.keys() & pools.keys()}
    brake.release()
    report = (await request).report
    assert report.tokens.kv == length
    await assert_clean(cluster.client)
    return held, report.wire_bytes


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("kind", "full_layers", "shares_pools"), [("windowed", 1, False), ("windowed alone", 0, True)])
async def test_a_windowed_layer_holds_and_sends_one_window_of_eight(
    kind, full_layers, shares_pools, tmp_path_factory, uncompressed
):
    """The window is that of the last block's start, so that the same prompt can hit the prefix cache."""
    full_bytes, window_bytes = full_layers * LAYER_BYTES, (3 - full_layers) * LAYER_BYTES
    async with local_cluster(saved(kind, tmp_path_factory), shares_pools=shares_pools) as cluster:
        for length in (8 * WINDOW, 15 * WINDOW):
            held, sent = await held_and_sent(cluster, kind, length)
            assert sent == length * full_bytes + (WINDOW + B) * window_bytes
            # The stream also has the block that it is about to write.
            assert held == {"kv": (length + B) * full_bytes, "window": (WINDOW + 2 * B) * window_bytes}


async def test_a_recurrent_layer_holds_and_sends_no_more_for_a_longer_prompt(tmp_path_factory, uncompressed):
    async with local_cluster(saved("recurrent", tmp_path_factory)) as cluster:
        sizes = cluster.workers["decode-0"].engine.scheduler.sizes
        for length in (WINDOW + 1, 8 * WINDOW + 1):
            held, sent = await held_and_sent(cluster, "recurrent", length)
            assert (held["snapshot"], sent - length * sizes.kv) == (sizes.snapshot, sizes.snapshot)
    config = families.peer("qwen3_next").config
    values = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    assert 2 * values * 4 < sizes.snapshot < 2 * 2 * values * 4  # The convolution's inputs are the rest.


@pytest.mark.slow
async def test_a_layers_snapshot_crosses_a_link_even_if_no_message_can_hold_it(tmp_path, uncompressed):
    family, shape = families.FAMILIES["qwen3_5"]
    heads = {"linear_num_value_heads": 2 * math.ceil(MAX_PAYLOAD_BYTES / (2 * 128 * 128 * 4))}
    model = tiny.random_model(family, **shape | heads | {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    prompt = tiny.prompt(20, 0)
    with small_pools():
        async with local_cluster(tiny.save(model, tmp_path)) as cluster:
            answer = await cluster.client.generate(prompt, max_tokens=4, **SPLIT)
    assert answer.report.tokens.kv == 20 and answer.report.wire_bytes > 2 * MAX_PAYLOAD_BYTES
    assert answer.choices[0].token_ids == transformers_greedy(model, prompt, 4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("kind", KINDS)
async def test_a_stream_migrates_with_its_end_state(kind, tmp_path_factory):
    prompt = tiny.prompt(WINDOW + 5, "migrates")
    with small_pools():
        async with local_cluster(saved(kind, tmp_path_factory)) as cluster:
            leaving, staying = cluster.workers["decode-0"], cluster.workers["prefill-0"]
            await staying.context.links.link_to(leaving.context.peer)  # Otherwise it would recompute as it dials.
            brake = Brake(leaving, steps=44)
            request = asyncio.create_task(answered(cluster, kind, prompt, 80, **SPLIT))
            await brake.held()
            price_as_a_large_model(cluster)
            counts, draining = count_prompt_tokens(cluster), asyncio.create_task(cluster.client.drain("decode-0"))
            await eventually(lambda: not cluster.service.gateway.workers["decode-0"].available, "the gateway heard")
            brake.release()
            report = (await request).report
            assert (report.decode_worker, (await draining).blocks_held) == ("prefill-0", 0)
            assert 0 < sum(counts) <= B
            await assert_clean(cluster.client)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("kind", KINDS)
async def test_a_context_is_computed_once_across_questions_an_append_and_the_disk(kind, tmp_path_factory):
    book, more = tiny.prompt(5 * WINDOW + 5, "book"), tiny.prompt(2 * B - 5, "more")
    with small_pools():
        async with local_cluster(saved(kind, tmp_path_factory), prefill=0, disk_cache="64MiB") as cluster:
            client, counts, worker = cluster.client, count_prompt_tokens(cluster), cluster.workers["decode-0"]

            async def computed_for(context, question):
                counts.clear()
                answer = await client.generate(question, context="book", max_tokens=4, restore="kv", **GREEDY)
                assert answer.choices[0].token_ids == await asyncio.to_thread(expected, kind, context + question, 4)
                return sum(counts)

            context = await client.create_context(book, name="book")
            assert context.state_bytes == worker.engine.scheduler.sizes.state_bytes(0, 5 * WINDOW + B)
            assert [await computed_for(book, tiny.prompt(2 * WINDOW, n)) for n in range(2)] == [2 * WINDOW + 5] * 2
            counts.clear()
            await client.append_context("book", more)
            assert sum(counts) == 2 * B
            await empty_pools(cluster)
            assert await computed_for(book + more, [1, 2, 3]) == 3

            await client.delete_context("book")
            assert not worker.engine.cache.findable_keys() and not list(cluster.state.glob("cache/*/??/*"))
