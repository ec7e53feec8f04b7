"""Every way of restoring a prompt, for windowed models and prompts of several windows."""

import asyncio
import random

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import restore, stage_restore
from kvrelay.routing.restore import RestorePlan
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    assert_clean,
    count_prompt_tokens,
    eventually,
    local_cluster,
    price_as_a_large_model,
    tokens,
)
from tests.support.state_kinds import WINDOW, WINDOWED, expected, saved, small_pools

LENGTH = 6 * WINDOW + 5
pytestmark = pytest.mark.parametrize("kind", [WINDOWED[0], pytest.param(WINDOWED[1], marks=pytest.mark.slow)])


@pytest.fixture
def folder(kind, tmp_path_factory):
    with small_pools():
        yield saved(kind, tmp_path_factory)


async def handed_off(cluster, kind, prompt, **options):
    answer = await cluster.client.generate(prompt, max_tokens=6, **SPLIT | options)
    assert {choice.token_ids for choice in answer.choices} == {await asyncio.to_thread(expected, kind, prompt, 6)}
    assert sum(vars(answer.report.tokens).values()) == len(prompt)
    return answer.report


async def test_each_restore_method_gives_transformers_tokens(kind, folder, monkeypatch):
    chance = random.Random(0)

    def erratic_plan(inputs, restore_method="auto"):
        recompute = min(inputs.tokens, chance.choice([0, B, 2 * B]))
        hidden = (inputs.tokens - recompute) // 2 * bool(inputs.hidden_tokens)
        return RestorePlan(chance.random(), 0, recompute, hidden, inputs.tokens - recompute - hidden, 0, 0)

    async with local_cluster(folder) as cluster:
        for method, source in {"kv": "kv", "hidden": "hidden", "recompute": "computed"}.items():
            prompt = tiny.prompt(LENGTH, method)
            for asked in (prompt[: 2 * WINDOW + 1], prompt):
                counts = (await handed_off(cluster, kind, asked, restore=method)).tokens
                assert getattr(counts, source) == len(asked) - counts.resident
            assert counts.resident == 2 * WINDOW
        monkeypatch.setattr(restore, "plan_restore", erratic_plan)
        mixed = [(await handed_off(cluster, kind, tiny.prompt(LENGTH, n), restore="auto")).tokens for n in range(6)]
        assert any(counts.computed for counts in mixed) and any(counts.kv for counts in mixed)
        await assert_clean(cluster.client)


async def test_choices_share_one_prefill(kind, folder):
    async with local_cluster(folder) as cluster:
        counts = count_prompt_tokens(cluster)
        await handed_off(cluster, kind, tiny.prompt(LENGTH, "choices"), n=3)
        assert LENGTH <= sum(counts) <= LENGTH + 2 * B
        await assert_clean(cluster.client)


@pytest.mark.slow
async def test_a_lossy_codec_shrinks_the_window_and_leaves_nothing_in_the_cache(kind, folder, uncompressed):
    async with local_cluster(folder) as cluster:
        exact = await handed_off(cluster, kind, tiny.prompt(LENGTH, "exact"))
        for codec in ("int8", "fp8"):
            prompt = tiny.prompt(LENGTH, codec)
            report = (await cluster.client.generate(prompt, max_tokens=6, codec=codec, **SPLIT)).report
            assert report.tokens.kv == LENGTH and report.wire_bytes < 0.3 * exact.wire_bytes
            assert (await handed_off(cluster, kind, prompt)).tokens.resident == 0
        await assert_clean(cluster.client)


@pytest.mark.slow
async def test_an_fp8_kv_cache_is_handed_off_as_it_is(kind, folder):
    prompt = tiny.prompt(LENGTH, "fp8")
    async with local_cluster(folder, kv_cache_dtype="fp8") as cluster:
        remote = await cluster.client.generate(prompt, max_tokens=8, **SPLIT)
        assert remote.report.tokens.kv == LENGTH
        assert remote.choices[0].token_ids == await tokens(cluster.client, prompt, max_tokens=8, route="stay")


@pytest.mark.parametrize("first_stage", ["lives", pytest.param("dies", marks=pytest.mark.slow)])
async def test_a_pipelined_prefill_gives_transformers_tokens(kind, folder, first_stage, monkeypatch):
    monkeypatch.setattr(stage_restore, "MIN_PATIENCE_S", 60)
    monkeypatch.setattr("kvrelay.gateway.pipeline.COPY_RESERVE_TIMEOUT_S", 60)
    prompt = tiny.prompt(15 * WINDOW + 5, "pipeline")
    async with local_cluster(folder, prefill=2, pipelines=True) as cluster:
        price_as_a_large_model(cluster)
        brake = Brake(cluster.workers["prefill-0"], steps=8)
        request = asyncio.create_task(cluster.client.generate(prompt, max_tokens=6, **GREEDY))
        await eventually(lambda: brake.holding, "the first stage was past its first windows")
        if first_stage == "dies":
            cluster.workers["prefill-0"].close()
        brake.release()
        answer = await request
        # The second stage lacks the first one's earlier windows, so it takes over from the start of the prompt.
        workers = ("prefill-0", "prefill-1", "decode-0") if first_stage == "lives" else ("prefill-1", "decode-0")
        assert (answer.report.prefill_workers, answer.report.recoveries) == (workers, 0)
        assert answer.choices[0].token_ids == await asyncio.to_thread(expected, kind, prompt, 6)
        await assert_clean(cluster.client)
