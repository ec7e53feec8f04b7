"""These tests pipeline one prompt over several workers, which the router is told are on separate hosts."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine import stage_restore
from kvrelay.routing.costs import CHUNK_TOKENS
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    Brake,
    assert_clean,
    eventually,
    local_cluster,
    pages_of,
    price_as_a_large_model,
    watch_steps,
)
from tests.support.engines import reference
from tests.support.writes import FrozenWrites

PROMPT = tiny.prompt(3 * CHUNK_TOKENS + 100, "pipeline")


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine, a healthy stage could pass for one that is late."""
    monkeypatch.setattr(stage_restore, "MIN_PATIENCE_S", 60)
    monkeypatch.setattr("kvrelay.gateway.pipeline.COPY_RESERVE_TIMEOUT_S", 60)


@asynccontextmanager
async def pipelining(folder, prefill=1, **options):
    async with local_cluster(folder, prefill=prefill, pipelines=True, **options) as cluster:
        price_as_a_large_model(cluster)
        yield cluster
        await assert_clean(cluster.client)


async def checked(cluster, folder, prompt=PROMPT, **options):
    answer = await cluster.client.generate(prompt, max_tokens=8, **GREEDY | options)
    assert answer.choices[0].token_ids == reference(folder, prompt, max_tokens=8)
    assert sum(vars(answer.report.tokens).values()) == len(prompt)
    return answer


def layers_computed(worker):
    """Return a list that gets the first and the end layer of each chunk that the worker computes as a stage."""
    chunks = []
    watch_steps(
        worker, lambda step: chunks.extend((s.stage.first_layer, s.stage.end_layer) for s in step.sequences if s.stage)
    )
    return chunks


@pytest.mark.parametrize(("helpers", "options"), [(1, {"shares_pools": True}), (2, {"overlap": True})])
async def test_each_worker_computes_its_layers_and_the_kv_cache_is_bit_identical(tiny_folder, helpers, options):
    async with pipelining(tiny_folder, helpers, **options) as cluster:
        computed = {name: layers_computed(worker) for name, worker in cluster.workers.items()}
        answer = await checked(cluster, tiny_folder)
        report = answer.report
        assert len(report.prefill_workers) == helpers + 1 and report.prefill_workers[-1] == report.prefill_worker
        assert (report.route, report.prefill_worker, answer.usage.cached_tokens) == ("local", "decode-0", 0)
        assert report.tokens.computed == len(PROMPT) and report.wire_bytes and "pipelined" in report.reason
        expected = [[(0, 2)], [(2, 3)]] if helpers == 1 else [[(0, 1)], [(1, 2)], [(2, 3)]]
        assert [sorted(set(computed[name])) for name in report.prefill_workers] == expected

        # A stage's blocks lack the later layers, so its worker must not find them in its prefix cache.
        alone = await checked(cluster, tiny_folder, route="stay", restore="recompute")
        assert alone.report.prefill_workers == (alone.report.prefill_worker,) and alone.report.tokens.resident == 0
        assert pages_of(cluster.workers[alone.report.prefill_worker], PROMPT) == pages_of(
            cluster.workers["decode-0"], PROMPT
        )


async def test_the_stages_pass_on_an_fp8_kv_cache_beside_hidden_states_that_are_not(tiny_folder):
    async with pipelining(tiny_folder, kv_cache_dtype="fp8") as cluster:
        piped = await cluster.client.generate(PROMPT, max_tokens=8, **GREEDY)
        alone = await cluster.client.generate(PROMPT, max_tokens=8, route="stay", restore="recompute", **GREEDY)
        assert len(piped.report.prefill_workers) == 2 and piped.report.wire_bytes and piped.choices == alone.choices
        assert pages_of(cluster.workers["prefill-0"], PROMPT) == pages_of(cluster.workers["decode-0"], PROMPT)


@pytest.mark.parametrize(("stage", "fault"), [(0, "dies"), (1, "dies"), (1, "hangs")])
async def test_the_next_stage_takes_over_from_one_that_fails_and_keeps_its_chunks(
    tiny_folder, monkeypatch, stage, fault
):
    async with pipelining(tiny_folder, 2) as cluster:
        victim, successor = (
            cluster.workers[name] for name in ["prefill-0", "prefill-1", "decode-0"][stage : stage + 2]
        )
        brake, computed = Brake(victim, steps=1), layers_computed(successor)
        request = asyncio.create_task(checked(cluster, tiny_folder))
        await eventually(lambda: brake.holding and computed, "the first chunk was passed on")
        if fault == "dies":
            victim.close()
        else:
            monkeypatch.setattr(stage_restore, "MIN_PATIENCE_S", 0)
        report = (await request).report
        brake.release()
        assert report.prefill_workers == ("prefill-0", "prefill-1", "decode-0")
        assert computed == [(stage + 1, stage + 2)] + [(0, stage + 2)] * 3
        assert report.recoveries == 0 and "did not run as planned" in report.reason


@pytest.mark.parametrize("pool_tokens", [4096, len(PROMPT) + 4 * BLOCK_TOKENS], ids=["other blocks", "in place"])
async def test_a_stage_passes_on_no_block_that_its_frozen_source_may_write(
    tiny_folder, monkeypatch, uncompressed, pool_tokens
):
    """The write thaws once the middle stage has computed the chunk itself, or is waiting for blocks to do so."""
    monkeypatch.setattr("kvrelay.engine.restorer.REPLACE_S", 600)
    writes = FrozenWrites(monkeypatch)
    async with pipelining(tiny_folder, 2, pool_tokens=pool_tokens) as cluster:
        middle = cluster.workers["prefill-1"]
        writes.freeze_next(middle.engine.storage.kv)
        computed, last_computed = layers_computed(middle), layers_computed(cluster.workers["decode-0"])
        request = asyncio.create_task(checked(cluster, tiny_folder))
        await eventually(lambda: writes.frozen, "the first stage froze")
        [sequence] = middle.engine.scheduler.admitted
        sequence.restore.source_failed("it froze")
        if pool_tokens < 4096:
            await eventually(lambda: sequence.restore.to_replace, "the fetch was withdrawn")
            await asyncio.sleep(0.2)
            assert not computed
        else:
            await eventually(lambda: len(computed) > 1, "the middle stage took over")
        await writes.thaw()
        await request
        assert set(computed) == {(0, 2)} and set(last_computed) == {(2, 3)}


async def test_the_answer_moves_if_the_last_stage_dies(tiny_folder):
    async with pipelining(tiny_folder) as cluster:
        brake = Brake(cluster.workers["decode-0"], steps=1)
        request = asyncio.create_task(checked(cluster, tiny_folder))
        await brake.held()
        cluster.workers["decode-0"].close()
        brake.release()
        report = (await request).report
        assert (report.recoveries, report.prefill_workers) == (1, ("prefill-0",))


async def test_a_cancelled_pipeline_frees_every_stage(tiny_folder):
    async with pipelining(tiny_folder) as cluster:
        brake = Brake(cluster.workers["prefill-0"], steps=1)
        request = asyncio.create_task(checked(cluster, tiny_folder))
        await brake.held()
        request.cancel()
        await eventually(lambda: not cluster.workers["decode-0"].engine.scheduler.admitted, "the last stage ended")
        brake.release()
        await eventually(
            lambda: not any(w.engine.storage.stage_hidden for w in cluster.workers.values()), "it was freed"
        )


async def test_a_stage_computes_the_tokens_that_its_source_had_cached(tiny_folder):
    async with pipelining(tiny_folder) as cluster:
        await checked(cluster, tiny_folder, PROMPT[: 2 * BLOCK_TOKENS + 1], route="stay")
        await assert_clean(cluster.client)
        cluster.service.gateway.registry.prefixes["pool"].drop("prefill-0")  # The router's index may be out of date.
        computed = layers_computed(cluster.workers["decode-0"])
        await checked(cluster, tiny_folder)
        assert computed[0] == (0, 3) and set(computed[1:]) == {(2, 3)}
