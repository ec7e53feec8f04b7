"""Latent, windowed, hybrid, recurrent and immovable state through a split cluster."""

import asyncio

import pytest

from kvrelay.errors import SetupError
from kvrelay.settings import Settings
from kvrelay.worker.loading import load_engine
from kvrelay.worker.resources import ResourceShare
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    Valve,
    assert_clean,
    count_prompt_tokens,
    empty_pools,
    eventually,
    local_cluster,
)
from tests.support.families import FAMILIES, TUNED, expected, saved

PROMPT = tiny.prompt(70, "kinds")
MOVABLE = ["deepseek_v3", "gemma3_text", "qwen3_next", "mamba"]


async def answered(cluster, name, prompt, count, **options):
    answer = await cluster.client.generate(prompt, max_tokens=count, **GREEDY | options)
    assert answer.choices[0].token_ids == await asyncio.to_thread(expected, name, prompt, count)
    return answer


async def assert_all_clean(cluster):
    await assert_clean(cluster.client)
    groups = [group for worker in cluster.workers.values() for group in worker.engine.cache.groups.values()]
    await eventually(lambda: not any(group.pool.held for group in groups), "slots came back")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", MOVABLE)
async def test_cold_on_a_second_turn_and_by_every_method(name, tmp_path_factory):
    async with local_cluster(saved(name, tmp_path_factory)) as cluster:
        backend = "tuned" if name in TUNED else "general"
        assert {worker.backend for worker in (await cluster.client.status()).workers} == {backend}
        first = await answered(cluster, name, PROMPT, 30, **SPLIT)
        assert (first.report.tokens.kv, first.report.decode_worker) == (70, "decode-0")
        second = await answered(cluster, name, [*PROMPT, *first.choices[0].token_ids, 1, 2, 3], 6, **SPLIT)
        assert (second.report.tokens.resident, second.report.tokens.kv, second.usage.cached_tokens) == (96, 7, 96)
        for length, way in ((1, "kv"), (16, "auto"), (33, "hidden"), (32, "recompute")):
            report = (await answered(cluster, name, tiny.prompt(length, way), 4, route="remote", restore=way)).report
            assert way == "auto" or report.tokens.computed == (length if way == "recompute" else 0)
            assert report.tokens.hidden == (length if way == "hidden" and name in ("deepseek_v3", "gemma3_text") else 0)
        await assert_all_clean(cluster)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", MOVABLE)
async def test_an_answer_goes_on_when_its_worker_is_lost(name, tmp_path_factory):
    async with local_cluster(saved(name, tmp_path_factory)) as cluster:
        brake = Brake(cluster.workers["decode-0"], steps=12)
        answer = asyncio.create_task(answered(cluster, name, PROMPT, 30, **SPLIT))
        await brake.held()
        cluster.workers["decode-0"].close()
        brake.release()
        report = (await answer).report
        assert (report.recoveries, report.decode_worker, report.tokens.resident) == (1, "prefill-0", 64)
        await assert_clean(cluster.client)


async def test_only_the_latent_crosses_the_link(tmp_path_factory, uncompressed):
    async with local_cluster(saved("deepseek_v3", tmp_path_factory)) as cluster:
        report = (await cluster.client.generate(PROMPT, max_tokens=2, **SPLIT)).report
    config = FAMILIES["deepseek_v3"][1]
    assert report.wire_bytes == len(PROMPT) * 3 * (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * 4


@pytest.mark.slow
async def test_a_recurrent_models_transfer_does_not_grow_with_the_prompt(tmp_path_factory, uncompressed):
    async with local_cluster(saved("mamba", tmp_path_factory)) as cluster:
        reports = [(await answered(cluster, "mamba", tiny.prompt(n, n), 2, **SPLIT)).report for n in (64, 1024)]
        tested = [result async for result in cluster.client.test_links([4096])]
    assert [(report.wire_bytes, report.tokens.kv) for report in reports] == [
        (3 * 104 * (4 + 8) * 4, n) for n in (64, 1024)
    ]
    assert {result.layout for result in tested} == {"contiguous", "paged", "runs"}


@pytest.mark.parametrize(("name", "allowed"), [("mamba", 5000), ("qwen3_next", 5000), ("qwen3_next", 21_000)])
async def test_a_transfer_that_is_cut_leaves_no_part_of_its_state_in_use(name, allowed, tmp_path_factory):
    valve = Valve()
    async with local_cluster(saved(name, tmp_path_factory), valve=valve) as cluster:
        valve.allow(allowed)
        answer = asyncio.create_task(answered(cluster, name, PROMPT, 8, **SPLIT))
        await valve.holding.wait()
        valve.cut()
        assert (await answer).report.tokens.computed == len(PROMPT)
        await answered(cluster, name, PROMPT, 8, route="local")
        await assert_all_clean(cluster)


@pytest.mark.parametrize("name", ["qwen3_next", "mamba"])
async def test_a_snapshot_is_copied_to_the_worker_that_needs_it(name, tmp_path_factory):
    prompt = tiny.prompt(200, "copied")
    async with local_cluster(saved(name, tmp_path_factory)) as cluster:
        await answered(cluster, name, prompt, 1, route="stay")
        report = (await answered(cluster, name, [*prompt, 1, 2], 4, route="local", restore="kv")).report
        assert report.tokens.kv + report.tokens.computed == 202 and report.tokens.kv in (0, 192)
        await assert_all_clean(cluster)


async def test_a_model_with_no_attention_is_loaded_from_disk_and_then_from_host_memory(tmp_path_factory, tmp_path):
    folder, prompt, loads = saved("mamba", tmp_path_factory), PROMPT[:35], []
    for requests in (1, 2):
        async with local_cluster(
            folder, prefill=0, host_cache="8MiB", disk_cache="8MiB", state_dir=tmp_path
        ) as cluster:
            for _ in range(requests):
                loaded = (await answered(cluster, "mamba", prompt, 2, restore="kv")).report.loaded
                loads.append((loaded.disk, loaded.host))
                await empty_pools(cluster)
    assert loads == [(0, 0), (32, 0), (0, 32)]


async def test_blocks_without_a_snapshot_do_not_count_as_cached(tmp_path_factory):
    prompt = tiny.prompt(600, "no snapshot")
    async with local_cluster(saved("qwen3_next", tmp_path_factory)) as cluster:
        counts = count_prompt_tokens(cluster)
        await cluster.client.generate(prompt, max_tokens=2, n=3, **SPLIT)
        assert (await answered(cluster, "qwen3_next", [*prompt, 1, 2], 4, restore="kv")).usage.cached_tokens == 592
    assert sum(counts) == 600 + 8 + 8 + 10


async def test_state_that_cannot_be_moved_is_served_locally_with_the_reason(tmp_path_factory):
    async with local_cluster(saved("recurrent_gemma", tmp_path_factory)) as cluster:
        for _ in range(2):
            answer = await answered(cluster, "recurrent_gemma", PROMPT, 4, **SPLIT)
            assert (answer.report.route, answer.report.wire_bytes, answer.usage.cached_tokens) == ("local", 0, 0)
            assert "state cannot be moved, since" in answer.report.reason
        await assert_clean(cluster.client)


def test_lower_tiers_are_refused_for_state_that_cannot_be_moved(tmp_path_factory):
    settings = Settings(model=str(saved("recurrent_gemma", tmp_path_factory)), host_cache="64MiB")
    with pytest.raises(SetupError, match="host_cache cannot keep this model's state, since"):
        load_engine("decode-0", settings, ResourceShare("cpu", (), 16 << 30, 0.0))
