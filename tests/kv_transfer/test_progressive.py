"""`codec=progressive`, through real workers and sockets."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.gateway.inbox import Inbox
from kvrelay.protocol.job import Job, Sampling
from kvrelay.transport.outbound import OutboundLink
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, eventually, local_cluster, pages_of, rest_of, tokens
from tests.support.engines import fix_costs, reference
from tests.support.updates import until_only

PROMPT = tiny.prompt(21 * B + 1, 0)
OPTIONS = GREEDY | {"restore": "kv", "codec": "progressive", "logprobs": 0}
slow_cluster = partial(local_cluster, link_limit=2e6)
ROUTES = ["remote", "local"]
"""The first hands the prompt off, and the second copies its cached prefix."""


@pytest.fixture
def residuals(monkeypatch):
    """Sources hold their residuals back until the test sets this event."""
    released, next_payload = asyncio.Event(), OutboundLink._next_payload

    async def held_back(link, pending, *rest):
        if pending.fetch.encoding == "residual" and not released.is_set():
            asyncio.get_running_loop().call_later(0.01, link._changed.set)
            return None
        return await next_payload(link, pending, *rest)

    monkeypatch.setattr(OutboundLink, "_next_payload", held_back)
    return released


async def prepare(cluster):
    """Cache the prompt on the prefill worker, and set prices at which copying its coarse form pays."""
    await tokens(cluster.client, PROMPT, max_tokens=1, route="stay")
    for name, worker in cluster.workers.items():
        scheduler, client = worker.engine.scheduler, cluster.service.gateway.workers[name]
        scheduler.sizes = replace(scheduler.sizes, coarse=scheduler.sizes.coarse._replace(byte_s=0.0))
        fix_costs(worker.engine, step_s=1e-4, token_s=4e-3, pair_s=1e-9)
        client.costs = scheduler.costs
        client.info = replace(client.info, sizes=scheduler.sizes)
    return cluster.workers["prefill-0"], cluster.workers["decode-0"]


def cached_blocks(worker):
    return len(worker.engine.cache.pool.cached_keys())


@pytest.mark.parametrize(
    ("route", "settings"),
    [
        ("remote", {}),
        ("local", {"overlap": True, "speculation": "auto"}),
        pytest.param("remote", {"decode_tp": 2}, marks=pytest.mark.slow),
    ],
)
async def test_logits_are_exact_from_the_reported_token(tiny_folder, residuals, route, settings):
    async with slow_cluster(tiny_folder, **settings) as cluster:
        _, receiver = await prepare(cluster)
        brake = Brake(receiver, steps=4)
        request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=40, route=route, **OPTIONS))
        await brake.held()
        assert not cached_blocks(receiver)
        residuals.set()
        await eventually(lambda: cached_blocks(receiver) == 21, "the residual arrived")
        brake.release()
        answer = await request
        [choice], exact_from = answer.choices, answer.report.exact_from_token
        scored = await cluster.client.generate([*PROMPT, *choice.token_ids], max_tokens=1, prompt_logprobs=0)
        pairs = zip(choice.logprobs, scored.choices[0].prompt_logprobs[-40:], strict=True)
        errors = [abs(sampled.logprob - exact.logprob) for sampled, exact in pairs]
        assert 4 < exact_from < 30 and max(errors[exact_from:]) < 2e-5 < max(errors[:exact_from]) < 0.5
        assert answer.report.tokens.kv >= 21 * B and answer.usage.cached_tokens == 21 * B
        await assert_clean(cluster.client)


@pytest.mark.parametrize("route", ROUTES)
async def test_the_state_ends_bit_identical_after_a_short_answer(tiny_folder, residuals, route):
    async with slow_cluster(tiny_folder, dtype="bfloat16") as cluster:
        source, receiver = await prepare(cluster)
        report = (await cluster.client.generate(PROMPT, max_tokens=3, route=route, **OPTIONS)).report
        assert report.exact_from_token is None and report.wire_bytes < 0.6 * len(PROMPT) * 384
        assert source.engine.cache.pool.held and not cached_blocks(receiver)
        residuals.set()
        await assert_clean(cluster.client)
        assert pages_of(receiver, PROMPT) == pages_of(source, PROMPT)
        counted = cluster.service.gateway.metrics.registry.get_sample_value("kvrelay_state_bytes_total", {"way": "kv"})
        assert counted > 1.5 * report.wire_bytes
        again = (await cluster.client.generate(PROMPT, max_tokens=3, route="local", **GREEDY)).report
        assert (again.tokens.resident, again.exact_from_token) == (21 * B, 0)


@pytest.mark.parametrize("route", ROUTES)
async def test_an_exact_request_neither_gets_the_coarse_form_nor_waits_for_it(tiny_folder, residuals, route):
    async with slow_cluster(tiny_folder) as cluster:
        await prepare(cluster)
        await cluster.client.generate(PROMPT, max_tokens=3, route=route, **OPTIONS)
        exact = await cluster.client.generate(PROMPT, max_tokens=9, route=route, **GREEDY, restore="kv")
        assert exact.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=9)
        assert (exact.report.tokens.resident, exact.report.exact_from_token) == (0, 0)
        assert [s.job.id for s in cluster.workers["decode-0"].engine.scheduler.sequences if s.restore]


@pytest.mark.parametrize("route", ROUTES)
async def test_if_the_source_dies_the_answer_ends_lossy_and_nothing_is_kept(tiny_folder, residuals, route):
    async with slow_cluster(tiny_folder) as cluster:
        source, receiver = await prepare(cluster)
        brake = Brake(receiver, steps=2)
        chunks = cluster.client.stream(PROMPT, max_tokens=2 * B, route=route, **OPTIONS)
        first = await anext(chunks)
        await brake.held()
        source.close()
        await eventually(lambda: len(receiver.engine.scheduler.sequences) == 1, "the residual was given up")
        brake.release()
        answer, report = await rest_of(chunks, first)
        assert (len(answer), report.exact_from_token) == (2 * B, None) and "residual did not arrive" in report.reason
        await eventually(lambda: not receiver.engine.cache.pool.held, "the blocks were let go")
        assert not cached_blocks(receiver)


@pytest.mark.parametrize("route", ROUTES)
async def test_a_residual_takes_no_slot_and_no_blame_for_a_workers_failure(tiny_folder, residuals, route):
    async with slow_cluster(tiny_folder) as cluster:
        await prepare(cluster)
        source, receiver = cluster.service.gateway.workers.values()
        await cluster.client.generate(PROMPT, max_tokens=3, route=route, **OPTIONS)
        assert receiver.load_tracker.free_slots == receiver.load_tracker.reported.slots
        for worker in (source, receiver):
            worker.assign(Job("suspect", [1], Sampling(1)), [], inbox := Inbox())
            worker.close()
            assert not (await inbox.get())[1].had_new_job


async def test_old_weights_are_dropped_after_a_residual_that_outlived_its_request(tiny_folder, later, residuals):
    async with slow_cluster(tiny_folder) as cluster:
        await prepare(cluster)
        await cluster.client.generate(PROMPT, max_tokens=3, route="remote", **OPTIONS)
        await cluster.client.update_weights(later[0])
        assert {len(worker.weights_versions) for worker in (await cluster.client.status()).workers} == {2}
        residuals.set()
        await until_only(cluster, later[0])


async def test_later_choices_share_the_one_transfer(tiny_folder):
    async with slow_cluster(tiny_folder) as cluster:
        await prepare(cluster)
        answer = await cluster.client.generate(PROMPT, max_tokens=5, n=3, route="remote", **OPTIONS)
        assert {choice.token_ids for choice in answer.choices[1:]} == {reference(tiny_folder, PROMPT, max_tokens=5)}
        assert (await cluster.client.status()).links[0].wire_bytes < 1.1 * len(PROMPT) * 768
        await assert_clean(cluster.client)


@pytest.mark.parametrize("case", ["hidden states", "fp8", "shared memory"])
async def test_it_is_exact_where_it_would_gain_nothing(tiny_folder, residuals, case):
    settings = {"fp8": {"kv_cache_dtype": "fp8"}, "shared memory": {"shares_pools": True}}.get(case, {})
    async with local_cluster(tiny_folder, link_limit=None if case == "shared memory" else 2e6, **settings) as cluster:
        options = OPTIONS | {"restore": "hidden" if case == "hidden states" else "kv"}
        report = (await cluster.client.generate(PROMPT, max_tokens=3, route="remote", **options)).report
        assert report.exact_from_token == 0 and cached_blocks(cluster.workers["decode-0"]) == 21
        await assert_clean(cluster.client)
