"""Tensor-parallel workers, tested through real sockets and gloo."""

import asyncio
import itertools
import random
import time

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.slices import shares, slices_for
from kvrelay.errors import SetupError
from kvrelay.models.select import check_tp_degree, select_spec
from tests.support import families, tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    Valve,
    assert_clean,
    empty_pools,
    eventually,
    local_cluster,
    states,
    tokens,
)
from tests.support.engines import reference
from tests.support.writes import FrozenWrites, never_pack

BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
MODELS = {
    "multi-head": ("llama", {"num_key_value_heads": 4} | BIASED),
    "grouped-query": ("llama", {}),
    "multi-query": ("qwen3", {"num_key_value_heads": 1, "head_dim": 16}),
    "six heads": ("qwen2", {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 6}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "deepseek_v3": families.FAMILIES["deepseek_v3"],
    "deepseek_v2 lite": families.FAMILIES["deepseek_v2 lite"],
}
PAIRS = [(name, *degrees) for name in ("multi-head", "grouped-query") for degrees in ((2, 1), (1, 2), (2, 2))]
PAIRS += [("grouped-query", 4, 2), ("multi-query", 2, 2), ("six heads", 2, 3), ("gpt2", 2, 2), ("gpt_neox", 2, 1)]
PAIRS += [("deepseek_v3", 2, 2), ("deepseek_v2 lite", 2, 1)]
LENGTH = 18 * B + 5
REMOTE = GREEDY | {"route": "remote"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.save(tiny.random_model(family, **changes), tmp_path_factory.mktemp(family))
        for name, (family, changes) in MODELS.items()
    }


async def generate_and_check(cluster, folder, prompt, count=6, **options):
    answer = await cluster.client.generate(prompt, max_tokens=count, **REMOTE | options)
    assert answer.choices[0].token_ids == await asyncio.to_thread(reference, folder, prompt, max_tokens=count)
    return answer.report


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("name", "prefill_tp", "decode_tp"), PAIRS)
async def test_every_restore_method_matches_the_reference_between_any_two_degrees(folders, name, prefill_tp, decode_tp):
    folder = folders[name]
    shares_pools = PAIRS.index((name, prefill_tp, decode_tp)) % 2 == 1
    async with local_cluster(folder, prefill_tp=prefill_tp, decode_tp=decode_tp, shares_pools=shares_pools) as cluster:
        assert [len(worker.ranks) for worker in (await cluster.client.status()).workers] == [prefill_tp, decode_tp]
        for method, cached_on in itertools.product(("kv", "hidden", "recompute", "auto"), (None, "stay")):
            prompt = tiny.prompt(LENGTH, (method, cached_on))
            if cached_on:
                await tokens(cluster.client, prompt[: 5 * B], max_tokens=1, route=cached_on)
            report = await generate_and_check(cluster, folder, prompt, restore=method)
            assert method == "auto" or getattr(report.tokens, method.replace("recompute", "computed")) == LENGTH
        await assert_clean(cluster.client)


@pytest.mark.parametrize("name", ["multi-head", "multi-query"])
async def test_each_rank_takes_only_its_heads_and_hidden_states_cross_once(folders, name, uncompressed):
    async with local_cluster(folders[name], prefill_tp=2, decode_tp=2) as cluster:
        kv, hidden = [
            await generate_and_check(cluster, folders[name], tiny.prompt(40, method), restore=method)
            for method in ("kv", "hidden")
        ]
        [link] = (await cluster.client.status()).links
    assert kv.wire_bytes == 40 * 3 * 2 * MODELS[name][1]["num_key_value_heads"] * 16 * 4
    assert hidden.wire_bytes == 40 * 2 * 64 * 4
    assert link.wire_bytes == kv.wire_bytes + hidden.wire_bytes


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 2), (1, 2), (2, 1)])
async def test_every_rank_receives_long_runs_unpacked(folders, monkeypatch, uncompressed, prefill_tp, decode_tp):
    """Unequal degrees cut these pages into slices, which go unpacked only because the test has no shortest message."""
    never_pack(monkeypatch)
    async with local_cluster(folders["multi-head"], prefill_tp=prefill_tp, decode_tp=decode_tp) as cluster:
        monkeypatch.delattr(PageStore, "read")
        report = await generate_and_check(cluster, folders["multi-head"], tiny.prompt(LENGTH, "runs"), restore="kv")
        assert report.tokens.kv == LENGTH
        await assert_clean(cluster.client)


async def test_blocks_that_a_followers_frozen_sender_writes_are_replaced_and_stay_pinned(
    folders, monkeypatch, uncompressed
):
    monkeypatch.setattr("kvrelay.engine.restore.STALL_S", 0.5)
    folder, prompt, writes = folders["multi-head"], tiny.prompt(LENGTH, "frozen"), FrozenWrites(monkeypatch)
    async with local_cluster(folder, prefill_tp=2, decode_tp=2) as cluster:
        writes.freeze_next(cluster.followers["decode-0"][0].cache.pools["kv"])
        assert (await generate_and_check(cluster, folder, prompt, restore="kv")).tokens.computed
        engine = cluster.workers["decode-0"].engine
        await eventually(lambda: not engine.scheduler.sequences, "the request ended")
        assert writes.frozen and engine.cache.pool.held
        await writes.thaw()
        await assert_clean(cluster.client)
        again = await generate_and_check(cluster, folder, prompt, route="local")
        assert again.tokens.resident == LENGTH // B * B


async def test_fetches_that_no_rank_is_writing_are_recomputed_in_place_and_evict_nothing(folders, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.restorer.WRITE_END_S", 600)
    folder = folders["multi-head"]
    async with local_cluster(folder, decode_tp=2, pool_tokens=42 * B) as cluster:
        engine = cluster.workers["decode-0"].engine
        await tokens(cluster.client, tiny.prompt(LENGTH, "cached"), max_tokens=1, route="local")
        cached, brake = set(engine.cache.pool.cached_keys()), Brake(cluster.workers["prefill-0"])
        answer = asyncio.create_task(generate_and_check(cluster, folder, tiny.prompt(LENGTH, "new"), restore="kv"))
        [link] = cluster.workers["decode-0"].context.links.by_source.values()
        await eventually(lambda: link.pending_bytes, "the fetches were sent")
        cluster.workers["prefill-0"].close()
        assert (await answer).tokens.computed == LENGTH
        brake.release()
        assert cached <= set(engine.cache.pool.cached_keys())


@pytest.mark.parametrize("heads", [1, 2, 6, 8, 12])
def test_the_slices_that_a_rank_takes_are_its_own_heads(heads):
    def held(rank, degree):
        start = rank * heads // degree
        return list(range(start, max(start + 1, (rank + 1) * heads // degree)))

    def of(own, part):
        return own[part.index * len(own) // part.count : (part.index + 1) * len(own) // part.count]

    degrees = [degree for degree in range(1, 25) if 0 in (heads % degree, degree % heads)]
    for degree, source_degree in itertools.product(degrees, degrees):
        assert next(slices_for(0, degree, source_degree, heads)).source_rank == 0
        for rank in range(degree):
            slices = list(slices_for(rank, degree, source_degree, heads))
            sent = [of(held(part.source_rank, source_degree), part.in_source) for part in slices]
            assert sent == [of(held(rank, degree), part.in_receiver) for part in slices]
            assert list(itertools.chain(*sent)) == held(rank, degree)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("packs", [False, True])
async def test_requests_that_overlap_and_are_cancelled_on_a_slow_link_leave_nothing_wrong(
    folders, monkeypatch, request, packs
):
    folder, rng = folders["multi-head"], random.Random(0)
    if not packs:
        request.getfixturevalue("uncompressed")
        never_pack(monkeypatch)
    async with local_cluster(folder, prefill_tp=2, decode_tp=2, pool_tokens=1024, link_limit=3e6) as cluster:

        async def ask(index):
            await asyncio.sleep(rng.random())
            prompt = tiny.prompt(3 * B, index % 2) + tiny.prompt(rng.randrange(1, 200), index)
            asking = asyncio.create_task(
                generate_and_check(cluster, folder, prompt, restore=rng.choice(["auto", "kv", "hidden"]))
            )
            if index % 3:
                await asking
            else:
                await asyncio.sleep(rng.random() / 5)
                asking.cancel()

        await asyncio.gather(*map(ask, range(18)))
        await assert_clean(cluster.client)


async def test_a_link_that_is_cut_is_recomputed_and_dialled_again(folders):
    folder, valve = folders["multi-head"], Valve()
    async with local_cluster(folder, decode_tp=2, valve=valve) as cluster:
        valve.allow(60_000)
        answer = asyncio.create_task(generate_and_check(cluster, folder, tiny.prompt(LENGTH, "cut"), restore="kv"))
        await valve.holding.wait()
        valve.cut()
        assert (await answer).tokens.computed
        assert (await generate_and_check(cluster, folder, tiny.prompt(40, "again"), restore="kv")).tokens.kv == 40


async def test_a_followers_link_that_broke_while_idle_is_dialled_again_first(folders):
    async with local_cluster(folders["multi-head"], decode_tp=2) as cluster:
        [link] = cluster.followers["decode-0"][0].transport.agent.links.values()
        [whole] = cluster.workers["decode-0"].context.links.by_source.values()
        link.close()
        await eventually(lambda: not whole.alive, "the leader knew")
        assert (
            await generate_and_check(cluster, folders["multi-head"], tiny.prompt(40, "idle"), restore="kv")
        ).tokens.kv == 40


async def test_a_rank_whose_link_is_silent_is_given_up_while_the_others_are_busy(folders, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.restore.STALL_S", 1.0)
    async with local_cluster(folders["multi-head"], prefill_tp=2, decode_tp=2) as cluster:
        monkeypatch.setattr(cluster.followers["prefill-0"][0].cache.offers, "written_by", lambda _: [])
        answer = asyncio.create_task(
            generate_and_check(cluster, folders["multi-head"], tiny.prompt(40, "silent"), restore="kv")
        )
        [healthy] = cluster.workers["decode-0"].agent.links.values()
        async with asyncio.timeout(60):
            while healthy.alive:
                healthy.meter.last_arrival_at = time.monotonic()
                await asyncio.sleep(0.05)
        assert (await answer).tokens.computed == 40


@pytest.mark.parametrize(
    ("degree", "source_degree", "heads", "expected"),
    [
        (2, 2, 8, (1 / 2, 1 / 2)),
        (4, 1, 8, (1 / 4, 1)),
        (2, 8, 8, (1 / 8, 1 / 2)),
        (4, 1, 1, (1 / 4, 1)),
        (4, 4, 1, (1 / 4, 1 / 4)),
        (4, 2, 2, (1 / 4, 1 / 2)),
    ],
)
def test_a_link_is_priced_by_its_busier_end(degree, source_degree, heads, expected):
    assert shares(degree, source_degree, heads) == expected


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("name", "prefill_tp", "decode_tp"), PAIRS[:6])
async def test_a_lost_follower_is_a_lost_worker(folders, name, prefill_tp, decode_tp):
    folder = folders[name]
    lost, other = ("decode-0", "prefill-0") if decode_tp > 1 else ("prefill-0", "decode-0")
    async with local_cluster(folder, prefill_tp=prefill_tp, decode_tp=decode_tp) as cluster:
        brake = Brake(cluster.workers[lost], steps=1)
        answer = asyncio.create_task(generate_and_check(cluster, folder, tiny.prompt(LENGTH, "lost"), 20, **SPLIT))
        await brake.held()
        cluster.followers[lost][0].close()
        brake.release()
        assert (await answer).decode_worker == other
        # The answer can end before the gateway notices the loss.
        await eventually(lambda: not cluster.service.gateway.workers[lost].alive, "the gateway noticed the loss")
        assert (await states(cluster.client))[lost] == "dead"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["grouped-query", "multi-query", "multi-head"])
async def test_a_disk_cache_outlasts_a_change_of_degree(folders, name, tmp_path):
    folder, prompt = folders[name], tiny.prompt(200, "stored")
    for turn, degree in enumerate((4, 2, 1)):
        async with local_cluster(folder, prefill=0, decode_tp=degree, disk_cache="8MiB", state_dir=tmp_path) as cluster:
            report = await generate_and_check(cluster, folder, prompt, route="local", restore="kv")
            assert report.loaded.disk == (192 if turn else 0)
            await empty_pools(cluster)


def test_a_degree_that_does_not_divide_the_model_is_refused_with_those_that_do(folders, tmp_path_factory):
    with pytest.raises(SetupError, match=r"decode_tp is 4, which does not divide .* these do: 1, 2, 3, 6$"):
        check_tp_degree("decode_tp", 4, select_spec(folders["six heads"]), "kv")
    with pytest.raises(SetupError, match="every rank would hold the whole pool"):
        check_tp_degree("decode_tp", 2, select_spec(folders["multi-head"]), "hidden")
    with pytest.raises(SetupError, match=r"needs the tuned back end, and config\.json has model_type = mamba"):
        check_tp_degree("prefill_tp", 2, select_spec(families.saved("mamba", tmp_path_factory)), "kv")


async def test_ranks_with_different_weights_do_not_start(folders, tmp_path, monkeypatch):
    other = tiny.save(tiny.random_model(seed=1), tmp_path)
    places = iter([folders["grouped-query"], other])
    monkeypatch.setattr("kvrelay.worker.loading.locate", lambda *_, **__: next(places))
    with pytest.raises(SetupError, match="ranks 0 and 1 do not have the same model: they differ in weights"):
        async with local_cluster(folders["grouped-query"], prefill=0, decode_tp=2):
            pass
