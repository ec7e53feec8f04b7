"""Every restore method, through real workers and sockets."""

import asyncio
import random

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import restore
from kvrelay.kernels.select import vector_sets
from kvrelay.routing.costs import LinkCosts
from kvrelay.routing.restore import RestorePlan
from kvrelay.transport import inbound
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, Valve, assert_clean, eventually, local_cluster, pages_of, tokens
from tests.support.engines import fix_costs, reference

MODELS = {
    "multi-head": ("llama", {"num_key_value_heads": 4}),
    "grouped-query": ("llama", {"num_key_value_heads": 1}),
    "gpt2": ("gpt2", {}),
}
LENGTH = 21 * B + 5
REMOTE = GREEDY | {"route": "remote"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.save(tiny.random_model(family, **changes), tmp_path_factory.mktemp(family))
        for name, (family, changes) in MODELS.items()
    }


@pytest.fixture(params=MODELS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def erratic_planner(monkeypatch):
    """Changes its mind at random each time it is asked, which no measurement would be as harsh as."""
    chance = random.Random(0)

    def plan(inputs, restore_method="auto"):
        recompute = min(inputs.tokens, chance.choice([0, B, 2 * B]))
        hidden = (inputs.tokens - recompute) // 2 * bool(inputs.hidden_tokens)
        return RestorePlan(chance.random(), 0, recompute, hidden, inputs.tokens - recompute - hidden, 0, 0)

    monkeypatch.setattr(restore, "plan_restore", plan)
    monkeypatch.setattr("kvrelay.routing.costs.StateSizes.hidden_is_smaller", True)
    monkeypatch.setattr(inbound.InboundLink, "blocks_per_fetch", lambda *_: chance.choice([1, 2, 3]))


@pytest.mark.parametrize("method", ["kv", "hidden", "recompute"])
async def test_each_method_gives_the_reference_cold_and_partly_cached(folder, method):
    async with local_cluster(folder) as cluster:
        for cached_on, cached in [(None, 0), ("stay", LENGTH - 1), ("stay", 5 * B), ("local", 5 * B)]:
            prompt = tiny.prompt(LENGTH, (cached_on, cached))
            if cached_on:
                await tokens(cluster.client, prompt[:cached], max_tokens=1, route=cached_on)
            answer = await cluster.client.generate(prompt, max_tokens=9, restore=method, **REMOTE)
            assert answer.choices[0].token_ids == reference(folder, prompt, max_tokens=9)
            counts = answer.report.tokens
            assert getattr(counts, method.replace("recompute", "computed")) == LENGTH - counts.resident
        await assert_clean(cluster.client)
        assert not any(worker.engine.cache.hidden.pool.held for worker in cluster.workers.values())


async def test_hidden_states_need_no_bytes_for_the_first_layer(folders, uncompressed):
    async with local_cluster(folders["gpt2"]) as cluster:
        answer = await cluster.client.generate(tiny.prompt(40, 0), max_tokens=2, restore="hidden", **REMOTE)
        assert answer.report.wire_bytes == 40 * 2 * 64 * 4


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_mixed_plans_give_the_reference(folder, dtype, erratic_planner):
    mixed = False
    async with local_cluster(folder, dtype=dtype, link_limit=4e6) as cluster:
        cluster.workers["prefill-0"].engine.cache.hidden.smaller_than_kv = True  # Even larger ones join the mix.
        for number in range(6):
            prompt = tiny.prompt(LENGTH, number)
            options = {"max_tokens": 6, "logprobs": 0}
            plain = await cluster.client.generate(prompt, **options | GREEDY, route="stay", restore="hidden")
            if number % 2:  # computed again, and sent as it is
                cluster.workers["prefill-0"].engine.cache.pool.evict_idle()
            answer = await cluster.client.generate(prompt, **options | REMOTE)
            counts = answer.report.tokens
            mixed |= bool(counts.kv and counts.hidden and counts.computed)
            if dtype == "float32":
                assert answer.choices[0].token_ids == reference(folder, prompt, max_tokens=6)
            elif vector_sets():
                assert answer.choices == plain.choices
                assert pages_of(cluster.workers["decode-0"], prompt) == pages_of(cluster.workers["prefill-0"], prompt)
        await assert_clean(cluster.client)
    assert mixed


async def test_auto_never_takes_hidden_states_that_are_larger(folders):
    async with local_cluster(folders["grouped-query"], link_limit=2e6) as cluster:
        prompt = tiny.prompt(LENGTH, 0)
        await tokens(cluster.client, prompt, max_tokens=1, route="stay", restore="hidden")
        assert (await cluster.client.generate(prompt, max_tokens=2, **REMOTE)).report.tokens.hidden == 0


async def test_a_link_that_stalls_halfway_is_overtaken_not_waited_for(tiny_folder, monkeypatch):
    monkeypatch.setattr(restore, "STALL_S", 1e9)
    monkeypatch.setattr(inbound.InboundLink, "blocks_per_fetch", lambda *_: 4)
    valve, prompt = Valve(), tiny.prompt(900, 0)
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        await tokens(cluster.client, prompt, max_tokens=1, route="stay")
        [link] = cluster.workers["decode-0"].agent.links.values()
        link.meter.costs = LinkCosts(1e-6, 1e-12)
        valve.allow(300_000)
        answer = await cluster.client.generate(prompt, max_tokens=5, **REMOTE)
        assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=5)
        assert valve.holding.is_set() and 0 < answer.report.tokens.computed < 900


async def test_a_dial_that_hangs_is_not_waited_for(tiny_folder, monkeypatch):
    monkeypatch.setattr(restore, "STALL_S", 1e9)
    valve, prompt = Valve(), tiny.prompt(100, 0)
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        cluster.workers["decode-0"].agent.links.popitem()[1].close()
        valve.allow(0)
        answer = await cluster.client.generate(prompt, max_tokens=5, **REMOTE)
        assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=5)
        assert answer.report.tokens.computed == 100 and "because" not in answer.report.reason


async def test_lossless_compression_is_used_when_it_pays_and_changes_nothing(tiny_folder, monkeypatch):
    async with local_cluster(tiny_folder, dtype="bfloat16", link_limit=1e6) as cluster:
        prompt = tiny.prompt(LENGTH, 0)
        report = (await cluster.client.generate(prompt, max_tokens=2, **SPLIT)).report
        assert report.wire_bytes < 0.8 * LENGTH * 384 and "lossless" in report.reason
        assert pages_of(cluster.workers["decode-0"], prompt) == pages_of(cluster.workers["prefill-0"], prompt)


@pytest.mark.parametrize("codec", ["int8", "fp8"])
@pytest.mark.parametrize("method", ["kv", "hidden"])
async def test_lossy_state_is_smaller_and_never_serves_another_request(tiny_folder, uncompressed, codec, method):
    async with local_cluster(tiny_folder) as cluster:
        prompt, options = tiny.prompt(LENGTH, 0), REMOTE | {"max_tokens": 2 * B, "restore": method, "logprobs": 0}
        lossy = await cluster.client.generate(prompt, codec=codec, **options)
        assert (await cluster.client.status()).workers[1].blocks_cached == 0
        exact = await cluster.client.generate(prompt, **options)
        assert exact.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=2 * B)
        assert (lossy.report.exact_from_token, exact.report.exact_from_token) == (None, 0)
        assert lossy.report.wire_bytes < 0.35 * exact.report.wire_bytes
        assert 0 < abs(lossy.choices[0].logprobs[1].logprob - exact.choices[0].logprobs[1].logprob) < 0.5


def make_computing_dear(cluster):
    """On a tiny model, a message costs as much as a prompt. A real model's prices are nearer these."""
    for worker, client in zip(cluster.workers.values(), cluster.service.gateway.workers.values(), strict=True):
        fix_costs(worker.engine, token_s=0.1, project_s=0.1)
        client.costs = worker.engine.scheduler.costs


@pytest.mark.parametrize("route", ["remote", "stay"])
async def test_the_next_turn_takes_generated_tokens_from_the_decode_worker(tiny_folder, route):
    async with local_cluster(tiny_folder) as cluster:
        make_computing_dear(cluster)
        first = tiny.prompt(2 * B, 0)
        second = [*first, *await tokens(cluster.client, first, max_tokens=6 * B + 1, route="local"), *first]
        answer = await cluster.client.generate(second, max_tokens=5, **GREEDY, route=route)
        assert answer.choices[0].token_ids == reference(tiny_folder, second, max_tokens=5)
        assert f"taking {8 * B} cached tokens from decode-0" in answer.report.reason
        counts, rest = answer.report.tokens, 2 * B + 1
        assert (counts.resident, counts.kv, counts.computed) == (
            (8 * B, rest, 0) if route == "remote" else (0, 8 * B, rest)
        )
        assert answer.usage.cached_tokens == 8 * B
        await assert_clean(cluster.client)


@pytest.mark.parametrize("fault", ["evicted", "lost", "cancelled"])
async def test_a_copy_that_falls_through_costs_only_time(tiny_folder, fault):
    valve, prompt = Valve(), tiny.prompt(LENGTH, 0)
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        make_computing_dear(cluster)
        await tokens(cluster.client, prompt, max_tokens=1, route="stay")
        if fault == "evicted":
            cluster.workers["prefill-0"].engine.cache.pool.evict_idle()
        valve.allow(50_000)
        request = asyncio.create_task(tokens(cluster.client, prompt, max_tokens=5, route="local", restore="kv"))
        if fault != "evicted":
            await valve.holding.wait()
            request.cancel() if fault == "cancelled" else cluster.workers["prefill-0"].close()
        valve.open()
        if fault != "cancelled":
            assert await request == reference(tiny_folder, prompt, max_tokens=5)
        await assert_clean(cluster.client)


async def test_the_link_limit_is_found_by_measuring_and_so_is_its_lifting(tiny_folder, monkeypatch):
    monkeypatch.setattr(inbound, "REFRESH_AFTER_S", 0)
    async with local_cluster(tiny_folder, link_limit=250e3) as cluster:
        [link] = (await cluster.client.status()).links
        assert link.bytes_per_s < 2 * 250e3
        cluster.workers["prefill-0"].rate_limiter.bytes_per_s = None
        costs = cluster.workers["decode-0"].engine.scheduler.costs
        for name, worker in cluster.workers.items():  # Noise in the prices could make the prefill worker seem faster.
            fix_costs(worker.engine, **costs._asdict())
            cluster.service.gateway.workers[name].costs = costs

        async def noticed():
            report = (await cluster.client.generate(tiny.prompt(200, random.random()), max_tokens=2, **GREEDY)).report
            assert report.route == "local"
            return (await cluster.client.status()).links[0].bytes_per_s > 4 * 250e3

        await eventually(noticed, "the avoided link was measured again")
