"""Speculation in a cluster: the same answers on every route and through a worker's death, and what is reported."""

import asyncio

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from tests.support import tiny
from tests.support.clusters import SPLIT, Brake, assert_clean, empty_pools, eventually, local_cluster, pages_of
from tests.support.drafts import make_drafts_cheap
from tests.support.engines import reference
from tests.support.scheduling import KnowingDrafter

PROMPT = tiny.prompt(3 * B, "speculation")
SAMPLED = {"temperature": 1.0, "seed": 7, "frequency_penalty": 0.1}


@pytest.mark.parametrize("drafter", ["suffix", "model"])
async def test_every_route_gives_the_same_answer(tiny_folder, drafter):
    settings = {"draft_model": str(tiny_folder)} if drafter == "model" else {}
    async with local_cluster(tiny_folder, speculation="auto", **settings) as cluster:
        make_drafts_cheap(cluster)
        for sampling in ({"temperature": 0.0}, SAMPLED):
            expected = reference(tiny_folder, PROMPT, max_tokens=40, **sampling)
            for route in ("local", "stay", "remote"):
                for _ in range(2):  # The second answer can be drafted from the first.
                    answer = await cluster.client.generate(
                        PROMPT, max_tokens=40, route=route, ignore_eos=True, **sampling
                    )
                    assert answer.choices[0].token_ids == expected
                assert answer.report.speculation.drafted >= answer.report.speculation.accepted > 20
        await assert_clean(cluster.client)


async def test_an_answer_goes_on_when_its_worker_dies_in_a_step_with_drafts(tiny_folder):
    async with local_cluster(tiny_folder, speculation="auto", draft_model=str(tiny_folder)) as cluster:
        make_drafts_cheap(cluster)
        brake = Brake(cluster.workers["decode-0"], steps=3)
        request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=120, **SPLIT | SAMPLED))
        await brake.held()
        assert cluster.workers["decode-0"].engine.scheduler.admitted[0].scheduled.draft
        cluster.workers["decode-0"].close()
        brake.release()
        answer = await request
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=120, **SAMPLED)
        assert answer.report.recoveries == 1 and answer.report.speculation.accepted > 60


async def test_two_ranks_verify_drafts(tiny_folder):
    async with local_cluster(tiny_folder, decode_tp=2, speculation="auto", draft_model=str(tiny_folder)) as cluster:
        make_drafts_cheap(cluster)
        answer = await cluster.client.generate(PROMPT, max_tokens=40, **SPLIT)
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=40)
        assert answer.report.speculation.accepted > 20


async def test_a_stop_string_inside_a_draft_ends_the_answer_as_it_would_have(tiny_folder):
    options = {"max_tokens": 60, "logprobs": 1, "structured_outputs": {"regex": "[a-z]{60}"}} | SPLIT | SAMPLED
    async with local_cluster(tiny_folder, speculation="auto") as cluster:
        make_drafts_cheap(cluster)
        text = (await cluster.client.generate(PROMPT, **options)).choices[0].text
        stopped = await cluster.client.generate(PROMPT, stop=[text[25:31]], **options)
        cluster.workers["decode-0"].engine.scheduler.speculator.drafters.clear()
        plain = await cluster.client.generate(PROMPT, stop=[text[25:31]], **options)
    assert stopped.choices == plain.choices and stopped.usage.completion_tokens == plain.usage.completion_tokens
    assert stopped.report.speculation.accepted > 0 == plain.report.speculation.drafted


async def test_the_report_and_the_metrics_count_every_choice(tiny_folder):
    async with local_cluster(tiny_folder, speculation="auto", draft_model=str(tiny_folder)) as cluster:
        make_drafts_cheap(cluster)
        counts = (await cluster.client.generate(PROMPT, max_tokens=40, n=3, **SPLIT | SAMPLED)).report.speculation
        await eventually(
            lambda: not cluster.service.gateway.metrics.registry.get_sample_value("kvrelay_requests_in_flight"),
            "the request had ended",
        )
        value = cluster.service.gateway.metrics.registry.get_sample_value
        assert {kind: value("kvrelay_draft_tokens_total", {"kind": kind}) for kind in vars(counts)} == vars(counts)
        assert counts.accepted > 2 * 40
        assert {worker.drafters for worker in (await cluster.client.status()).workers} == {("suffix", "model")}


async def test_a_tier_keeps_the_hidden_states_of_accepted_tokens_alone(multi_head_folder):
    settings = {"prefill": 0, "host_cache": 1 << 24, "speculation": "auto"}
    async with local_cluster(multi_head_folder, **settings) as cluster:
        make_drafts_cheap(cluster)
        worker = cluster.workers["decode-0"]
        longer = PROMPT + list(reference(multi_head_folder, PROMPT, max_tokens=50))
        worker.engine.scheduler.speculator.drafters[:] = [KnowingDrafter(lambda s, n: longer[s.tokens.length :][:n])]
        answer = await cluster.client.generate(PROMPT, max_tokens=50, temperature=0.0, ignore_eos=True)
        assert answer.report.speculation.drafted > answer.report.speculation.accepted > 0
        computed = pages_of(worker, longer)
        await empty_pools(cluster)
        loaded = await cluster.client.generate(longer, max_tokens=1, restore="hidden")
        assert loaded.report.tokens.hidden == len(longer) // B * B and pages_of(worker, longer) == computed
