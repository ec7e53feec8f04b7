"""A compacted context's state on real workers: it is the same wherever it comes from, and is smaller everywhere."""

import asyncio

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, Valve, assert_clean, empty_pools, eventually, local_cluster, rest_of
from tests.support.engines import fix_costs, reference

DOCUMENT = tiny.prompt(640, "document")
QUESTION = tiny.prompt(9, "question")
SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}


async def ask(cluster, context, **options):
    answer = await cluster.client.generate(QUESTION, context=context.id, **SAMPLED | options)
    assert sum(vars(answer.report.tokens).values()) == answer.usage.prompt_tokens == len(DOCUMENT + QUESTION)
    return answer


def was_built(answer):
    return "tokens of the context" in answer.report.reason


def make_computing_slow(cluster):
    for worker in cluster.workers.values():
        fix_costs(worker.engine, token_s=0.01)


async def test_every_route_and_a_rebuild_give_one_answer(multi_head_folder):
    async with local_cluster(multi_head_folder) as cluster:
        context = await cluster.client.create_context(DOCUMENT, compact=8)
        make_computing_slow(cluster)
        pool = cluster.workers["prefill-0"].engine
        assert pool.cache.pool.idle * pool.storage.block_bytes("kv") == context.state_bytes
        assert context.state_bytes == len(DOCUMENT) * pool.scheduler.sizes.kv / 8

        first = await ask(cluster, context, route="stay")
        assert first.usage.cached_tokens == len(DOCUMENT)
        copied = await ask(cluster, context, route="local", codec="int8")
        assert 0 < copied.report.wire_bytes <= context.state_bytes
        assert copied.report.tokens.kv == len(DOCUMENT)
        assert not was_built(copied)
        await empty_pools(cluster)
        handed_off = await ask(cluster, context, route="remote", restore="hidden")
        assert "prefill-0 compacted" in handed_off.report.reason
        assert "decode-0 compacted" not in handed_off.report.reason
        assert first.choices == copied.choices == handed_off.choices

        exact = await cluster.client.generate(DOCUMENT + QUESTION, max_tokens=6, **GREEDY)
        assert exact.usage.cached_tokens == 0
        assert exact.choices[0].token_ids == reference(multi_head_folder, DOCUMENT + QUESTION, max_tokens=6)
        await assert_clean(cluster.client)


async def test_the_state_is_loaded_from_disk_after_a_restart_or_rebuilt_if_part_is_gone(multi_head_folder, tmp_path):
    settings = {"prefill": 0, "disk_cache": "8MiB", "host_cache": "8MiB", "state_dir": tmp_path}
    async with local_cluster(multi_head_folder, **settings) as cluster:
        context = await cluster.client.create_context(DOCUMENT, compact=8)
        expected = (await ask(cluster, context, max_tokens=5)).choices
        await empty_pools(cluster)
    files = sorted(tmp_path.glob("cache/*/??/*"), key=lambda path: path.stat().st_mtime_ns)
    assert len(files) * BLOCK_TOKENS == len(DOCUMENT) / 8

    async with local_cluster(multi_head_folder, **settings) as cluster:
        for tier in ("disk", "host"):
            answer = await ask(cluster, context, max_tokens=5, restore="kv")
            assert (answer.choices, getattr(answer.report.loaded, tier)) == (expected, len(DOCUMENT))
            await empty_pools(cluster)

    [first] = tmp_path.glob(f"cache/*/??/*-{'0' * 64}.kv")
    [second] = tmp_path.glob(f"cache/*/??/*-{first.name[:64]}.kv")
    second.unlink()
    first.write_bytes(b"")  # This stands for a block of another build, which nothing may read or keep.
    async with local_cluster(multi_head_folder, **settings) as cluster:
        for is_rebuilt in (True, False):
            answer = await ask(cluster, context, max_tokens=5, restore="kv")
            assert (answer.choices, was_built(answer)) == (expected, is_rebuilt)
            await empty_pools(cluster)
        assert first.stat().st_size == second.stat().st_size


async def test_an_answer_is_the_same_when_the_only_worker_with_the_state_dies(tiny_folder):
    async with local_cluster(tiny_folder, decode=1) as cluster:
        context = await cluster.client.create_context(DOCUMENT, compact=4)
        expected = await ask(cluster, context, route="stay")
        brake = Brake(cluster.workers["prefill-0"], steps=4)
        chunks = aiter(cluster.client.stream(QUESTION, context=context.id, route="stay", **SAMPLED))
        first = await anext(chunks)
        await brake.held()
        cluster.workers["prefill-0"].close()
        brake.release()
        tokens, report = await rest_of(chunks, first)
        assert tokens == expected.choices[0].token_ids
        assert report.recoveries == 1
        assert "decode-0 compacted" in report.reason


async def test_a_hand_off_that_is_cut_short_leaves_no_part_of_a_segment(tiny_folder):
    valve = Valve()
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        context = await cluster.client.create_context(DOCUMENT, compact=2)
        expected = await ask(cluster, context, route="stay")
        valve.allow(context.state_bytes // 2)
        asking = asyncio.create_task(ask(cluster, context, route="remote", restore="kv"))
        await eventually(valve.holding.is_set, "the link stalled")
        valve.cut()
        assert (await asking).choices == expected.choices
        await assert_clean(cluster.client)


async def test_a_compaction_that_is_cancelled_keeps_no_memory(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        engine = cluster.workers["decode-0"].engine
        brake = Brake(cluster.workers["decode-0"], steps=1)
        creating = asyncio.create_task(cluster.client.create_context(DOCUMENT, compact=8))
        await brake.held()
        assert engine.executor.compacted.compactors
        creating.cancel()
        await eventually(lambda: not engine.scheduler.admitted, "the job was cancelled")
        brake.release()
        await eventually(lambda: not engine.scheduler.sequences, "its step ended")
        assert not engine.executor.compacted.compactors


@pytest.mark.parametrize("settings", [{"overlap": True}, {"speculation": "auto"}])
async def test_a_batch_of_compacted_and_exact_requests_gives_each_its_own_answer(tiny_folder, settings):
    async with local_cluster(tiny_folder, prefill=0, **settings) as cluster:
        contexts = [await cluster.client.create_context(DOCUMENT, compact=ratio) for ratio in (None, 4, 8)]
        options = {"max_tokens": 40, "min_tokens": 5, "temperature": 0, "repetition_penalty": 1}
        alone = [await ask(cluster, context, **options) for context in contexts]
        together = await asyncio.gather(*(ask(cluster, context, **options) for context in contexts * 2))
        assert [answer.choices for answer in together] == [answer.choices for answer in alone] * 2
        assert len({answer.choices[0].token_ids for answer in alone}) == 3
