"""Adapters give peft's tokens on every route, and stay in step on every worker and gateway."""

import asyncio
import functools
import gc
import shlex
import weakref

import pytest

from kvrelay import InvalidRequestError, UnavailableError
from kvrelay.api import lora
from kvrelay.distributed.messages import LoadVersion
from kvrelay.models.config import read_spec
from kvrelay.models.sites import lora_sites
from kvrelay.routing.costs import CHUNK_TOKENS
from kvrelay.worker.weights import loader as weight_loader
from kvrelay.worker.weights.saved import describe_saved_update
from tests.support import clusters, families, tiny
from tests.support.adapters import cluster_with, peft_tokens, save_adapter
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    empty_pools,
    eventually,
    rest_of,
    tokens,
    until_ready,
    watch_steps,
)
from tests.support.drafts import make_drafts_cheap
from tests.support.engines import fix_costs
from tests.support.updates import detached_gateway, find_files

MODEL = tiny.random_model(num_key_value_heads=4)
PROMPT = tiny.prompt(70, "adapters")
LENGTH = 12
OPTIONS = {
    "a": {},
    "b": {"r": 16, "use_rslora": True, "lora_alpha": 2},
    "c": {"r": 1, "target_modules": ["k_proj", "v_proj"]},
    "d": {"target_modules": ["o_proj", "down_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_adapter(MODEL, tmp_path_factory.mktemp(name), seed, **options)
        for seed, (name, options) in enumerate(OPTIONS.items())
    }


@pytest.fixture(scope="module")
def expected(folders):
    """peft's tokens for each adapter, and the base model's under None."""
    answers = {name: peft_tokens(MODEL, folders.get(name), PROMPT, LENGTH) for name in (None, *folders)}
    assert len(set(answers.values())) == len(answers)
    return answers


@pytest.fixture
def serving(multi_head_folder, folders):
    return lambda names, **options: cluster_with(multi_head_folder, {n: folders[n] for n in names}, **options)


async def ask_all(client, expected, **options):
    """Send one prompt to every adapter and the base model at once, check the tokens, and return the answers."""
    asking = (client.generate(PROMPT, model=name, max_tokens=LENGTH, **GREEDY | options) for name in expected)
    answers = await asyncio.gather(*asking)
    assert {answer.report.adapter: answer.choices[0].token_ids for answer in answers} == expected
    return answers


async def answer_of(client, model, **options):
    return await tokens(client, PROMPT, model=model, max_tokens=LENGTH, **options)


def in_memory(cluster):
    return [len(worker.engine.model.adapters) for worker in cluster.workers.values()]


async def test_four_adapters_and_the_base_model_share_a_batch_and_no_kv_cache(serving, expected):
    async with serving("abcd", prefill=0) as cluster:
        worker, sizes = cluster.workers["decode-0"], []
        watch_steps(worker, lambda step: sizes.append(len(step.sequences)))
        brake = Brake(worker)
        asking = asyncio.create_task(ask_all(cluster.client, expected))
        await eventually(lambda: len([*worker.engine.scheduler.sequences]) == 5, "all five had arrived")
        brake.release()
        assert [answer.usage.cached_tokens for answer in await asking] == [0] * 5
        assert max(sizes) == 5
        assert [answer.usage.cached_tokens for answer in await ask_all(cluster.client, expected)] == [64] * 5


@pytest.mark.parametrize("method", ["kv", "hidden"])
async def test_a_hand_off_applies_the_adapter(serving, expected, method):
    async with serving("abcd") as cluster:
        answers = await ask_all(cluster.client, expected, route="remote", restore=method)
        assert [getattr(answer.report.tokens, method) for answer in answers] == [len(PROMPT)] * 5


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("same_host", [False, True])
async def test_every_rank_gets_its_shard_and_drops_it(serving, expected, monkeypatch, same_host):
    if not same_host:
        monkeypatch.setattr(weight_loader, "LoadVersion", lambda q, version, _, m: LoadVersion(q, version, "/none", m))
    async with serving("abcd", prefill_tp=2, decode_tp=2) as cluster:
        for method in ("kv", "hidden"):
            answers = await ask_all(cluster.client, expected, route="remote", restore=method, cache_salt=method)
            assert [getattr(answer.report.tokens, method) for answer in answers] == [len(PROMPT)] * 5
        await cluster.client.unload_lora("a")
        shards = [shard for [follower] in cluster.followers.values() for shard in follower.versions.values()]
        await eventually(lambda: [len(shard.adapters) for shard in shards] == [3, 3], "every rank dropped it")


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_tier_keeps_each_contents_kv_cache_whatever_its_name(serving, folders, expected, tier):
    async with serving("abcd", prefill=0, **{f"{tier}_cache": "8MiB"}) as cluster:
        await ask_all(cluster.client, expected)
        await empty_pools(cluster)
        await cluster.client.load_lora("a", folders["b"])
        await cluster.client.load_lora("b", folders["a"])
        answers = await ask_all(cluster.client, expected | {"a": expected["b"], "b": expected["a"]}, restore="kv")
        assert [getattr(answer.report.loaded, tier) for answer in answers] == [64] * 5


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3_5", 1), ("gemma3_text", 1), ("qwen3_next", 2), ("gpt_oss", 2), ("deepseek_v3", 2)]
)
async def test_each_kind_of_state_is_handed_off_and_kept_for_its_adapter(family, ranks, tmp_path, tmp_path_factory):
    folder, peer = families.saved(family, tmp_path_factory), families.peer(family)
    save_adapter(peer, tmp_path, target_modules=[f"model.{module}" for module in lora_sites(read_spec(folder))])
    expected = {name: peft_tokens(peer, path, PROMPT, LENGTH) for name, path in ((None, None), ("a", tmp_path))}
    async with cluster_with(folder, {"a": tmp_path}, prefill_tp=ranks, decode_tp=ranks) as cluster:
        for _ in ("cold", "cached"):
            await ask_all(cluster.client, expected, **SPLIT)


async def test_a_pipeline_and_a_prefix_copy_keep_to_the_adapter(serving, folders, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.stage_restore.MIN_PATIENCE_S", 60)
    monkeypatch.setattr("kvrelay.gateway.pipeline.COPY_RESERVE_TIMEOUT_S", 60)
    prompt = tiny.prompt(3 * CHUNK_TOKENS + 100, "pipeline")
    async with serving("ab", pipelines=True) as cluster:
        for name, worker in cluster.workers.items():  # A tiny model is done before a pipeline could start.
            fix_costs(worker.engine, step_s=1e-3, token_s=1e-3, pair_s=1e-9)
            cluster.service.gateway.workers[name].costs = worker.engine.scheduler.costs
        for name in "ab":
            pipelined = await cluster.client.generate(prompt, model=name, max_tokens=4, **GREEDY)
            copied = await cluster.client.generate(prompt, model=name, max_tokens=4, route="stay", **GREEDY)
            assert pipelined.choices == copied.choices
            assert copied.choices[0].token_ids == peft_tokens(MODEL, folders[name], prompt, 4)
            assert (len(pipelined.report.prefill_workers), pipelined.usage.cached_tokens) == (2, 0)
            assert copied.report.wire_bytes > 0


@pytest.mark.parametrize("drafter", ["suffix", "model"])
async def test_drafts_are_verified_with_the_adapter(serving, expected, multi_head_folder, drafter):
    settings = {"draft_model": str(multi_head_folder)} if drafter == "model" else {}
    async with serving("abcd", prefill=0, speculation="auto", **settings) as cluster:
        make_drafts_cheap(cluster)
        for name, answer in expected.items():
            # The first drafts are another adapter's or the base model's. The next can come from the first answer.
            [first], [second] = [await ask_all(cluster.client, {name: answer}) for _ in range(2)]
            assert first.report.speculation.drafted + second.report.speculation.drafted > 0


async def test_requests_finish_on_adapters_that_are_gone_even_if_their_worker_dies(serving, folders, expected):
    async with serving("abcd") as cluster:
        client, survivor = cluster.client, cluster.workers["prefill-0"]
        loaded = [weakref.ref(adapter) for adapter in survivor.engine.model.adapters.values()]
        brake = Brake(cluster.workers["decode-0"], steps=1)
        streams = {name: client.stream(PROMPT, model=name, max_tokens=LENGTH, **SPLIT) for name in expected}
        firsts = {name: await anext(stream) for name, stream in streams.items()}
        await client.unload_lora("a")
        await client.load_lora("b", folders["c"])
        with pytest.raises(InvalidRequestError, match="model: this server has tiny, b, c, d, not a"):
            await answer_of(client, "a")
        assert await answer_of(client, "b", route="stay") == expected["c"]
        assert in_memory(cluster) == [4, 4]
        cluster.workers["decode-0"].close()
        brake.release()
        for name, stream in streams.items():
            answer, report = await rest_of(stream, firsts[name])
            assert (answer, report.recoveries) == (expected[name], 1)
        await eventually(lambda: len(survivor.engine.model.adapters) == 2, "the two old adapters were dropped")
        await answer_of(client, None)  # The executor may hold its last batch.
        gc.collect()
        assert [reference() is None for reference in loaded] == [True, True, False, False]
        await eventually(lambda: len(find_files(cluster.state, "weights/*prefill-0/lora-*")) == 2, "the files went")


async def test_workers_and_gateways_that_come_later_get_the_adapters(serving, expected):
    async with serving("abcd", prefill=0) as cluster:
        cluster.workers["decode-0"].close()
        cluster.service.gateway.close()
        await cluster.start("decode-0")
        await cluster.start("prefill-0")
        client = (await cluster.add_gateway()).client
        await until_ready(client, 30)
        assert {answer.report.route for answer in await ask_all(client, expected, route="remote")} == {"remote"}


async def test_no_change_is_lost_when_two_gateways_make_theirs_together(serving, folders, expected):
    async with serving("ab") as cluster:
        clients = [cluster.client, (await cluster.add_gateway()).client]
        await asyncio.gather(
            *(client.load_lora(name, folders[name]) for client, name in zip(clients, "cd", strict=True))
        )
        await ask_all(clients[1], expected)
        fronts = [cluster, await cluster.add_gateway()]
        await asyncio.gather(*(front.service.adapters.unload(name) for front, name in zip(fronts, "ac", strict=True)))
        for client in clients:
            assert [adapter.name for adapter in await client.list_loras()] == ["b", "d"]


async def test_an_adapter_outlives_a_weight_update_on_every_rank(serving, folders):
    new = tiny.random_model(seed=1, num_key_value_heads=4)
    async with serving("a", decode_tp=2) as cluster:
        await answer_of(cluster.client, "a", **SPLIT)
        await cluster.client.update_weights(new.state_dict())
        assert await answer_of(cluster.client, "a", **SPLIT) == peft_tokens(new, folders["a"], PROMPT, LENGTH)


async def test_a_load_that_one_worker_cannot_make_changes_nothing(serving, folders, expected, monkeypatch):
    monkeypatch.setattr("kvrelay.gateway.weights.versions.RETRY_S", 0.01)
    async with serving("a") as cluster:
        client, spare = cluster.client, [1 << 30]
        await cluster.start("decode-1", spare_bytes=lambda: spare[0])
        await eventually(lambda: in_memory(cluster) == [1, 1, 1], "the new worker had the adapter")
        spare[0] = 1000
        with pytest.raises(UnavailableError, match=r"not loaded: decode-1: the adapter takes .* to spare"):
            await client.load_lora("a", folders["b"])
        spare[0] = cluster.workers["decode-1"].engine.step_bytes = 1 << 30
        with pytest.raises(UnavailableError, match="it has 0 MiB to spare"):
            await client.load_lora("a", folders["b"])
        monkeypatch.setattr(lora, "MAX_ADAPTERS", 1)
        with pytest.raises(InvalidRequestError, match="the limit of 1 adapters is reached"):
            await client.load_lora("b", folders["b"])
        await eventually(lambda: in_memory(cluster) == [1, 1, 1], "the others dropped it")
        assert await answer_of(client, "a") == expected["a"]


async def test_an_upload_that_breaks_off_changes_nothing(serving, folders, expected):
    def interrupt(sent, size):
        raise RuntimeError("the caller gave up")

    async with serving("a") as cluster:
        with pytest.raises(RuntimeError, match="gave up"):
            await cluster.client.load_lora("a", folders["b"], on_progress=interrupt)
        await eventually(lambda: not find_files(cluster.state, "weights/*/incoming-*"), "the upload was deleted")
        assert await answer_of(cluster.client, "a") == expected["a"]


async def test_a_worker_that_cannot_get_an_adapter_serves_only_the_others(serving, expected):
    async with serving("bc", prefill=0) as cluster:
        client = cluster.client
        await cluster.start("prefill-0", spare_bytes=lambda: 100_000)
        await eventually(lambda: in_memory(cluster) == [2, 1], "it had the smaller adapter")

        async def says_why():
            return "prefill-0 is getting the adapter b; last time" in " ".join((await client.status()).missing)

        await eventually(says_why, "the status named what it lacks")
        answers = await ask_all(client, {name: expected[name] for name in "cb"}, route="remote")
        assert [answer.report.route for answer in answers] == ["remote", "local"]


async def test_deleting_a_context_purges_it_under_every_adapter(serving, folders, expected):
    async with serving("ab", host_cache="8MiB", disk_cache="8MiB") as cluster:
        client = cluster.client
        await client.create_context(PROMPT[:64], name="book")
        for name, cached in (("a", 0), ("b", 0), ("a", 64)):
            answer = await client.generate(PROMPT[64:], model=name, context="book", max_tokens=LENGTH, **SPLIT)
            assert (answer.choices[0].token_ids, answer.usage.cached_tokens) == (expected[name], cached)
        await client.unload_lora("a")
        await client.load_lora("b", folders["c"])
        await client.append_context("book", PROMPT[:16])
        await client.generate([1], model="b", context="book", max_tokens=1, **SPLIT)
        await client.delete_context("book")
        for worker in (await client.status()).workers:
            assert not worker.blocks_cached and not any(tier.tokens for tier in worker.tiers)
        await client.create_context(PROMPT[:64], name="small", compact=4)
        with pytest.raises(InvalidRequestError, match="context: is compacted for the base model"):
            await client.generate([1], model="b", context="small")


async def test_a_server_that_cannot_apply_adapters_says_why(serving, folders, tmp_path_factory):
    general = families.saved("llama with mish", tmp_path_factory)
    for starting, complaint in (
        (serving("", prefill=0, pool_form="hidden"), "not supported with --pool-form hidden"),
        (cluster_with(general, {}, prefill=0), "need the tuned back end, and .*mish"),
    ):
        async with starting as cluster:
            with pytest.raises(InvalidRequestError, match=complaint):
                await cluster.client.load_lora("a", folders["a"])


@pytest.fixture
def next_service(serving, tmp_path, monkeypatch):
    """Each call starts another service on one state folder, with a secret of its own as a real one has."""
    monkeypatch.setattr(weight_loader, "LINGER_S", 0.2)

    def start(names="", **options):
        monkeypatch.setattr(clusters, "SECRET", clusters.SECRET + b"+")
        return serving(names, state_dir=tmp_path, **options)

    return start


async def test_serve_names_the_command_that_restores_an_adapter(next_service, expected):
    async with next_service("a") as cluster:
        await cluster.client.stop()
    async with next_service() as cluster:
        assert await cluster.client.list_loras() == []
        assert not [path for path in cluster.state.rglob("*") if path.stat().st_mode & 0o077]
        _, command = describe_saved_update(cluster.roster().workers)
        await cluster.client.load_lora(*shlex.split(command.removeprefix("kvrelay lora load ")))
        assert await answer_of(cluster.client, "a") == expected["a"]
        await cluster.client.unload_lora("a")
        await eventually(lambda: not find_files(cluster.state, "adapters/*/lora-*"), "the saved copy was deleted")


async def test_a_detached_service_resumes_its_adapters_and_loads_its_settings_once(
    next_service, multi_head_folder, folders, expected
):
    detached = functools.partial(detached_gateway, folder=multi_head_folder)
    given = {name: folders[name] for name in "bc"}
    async with next_service() as cluster:
        async with detached(cluster, lora_modules=given) as client:
            await until_ready(client, 30)
            await client.load_lora("a", folders["a"])
            await client.unload_lora("b")
        async with detached(cluster, lora_modules=given) as client:
            await until_ready(client, 30)
            await ask_all(client, {name: expected[name] for name in "ac"})
            assert len(await client.list_loras()) == 2
    async with next_service() as cluster, detached(cluster, lora_modules={"d": multi_head_folder}) as client:
        assert await answer_of(client, "a") == expected["a"]
        assert [adapter.name for adapter in await client.list_loras()] == ["a"]

        async def says_why():
            return "is a whole model" in " ".join((await client.status()).missing)

        await eventually(says_why, "it said why it lacks the adapter")
        with pytest.raises(UnavailableError, match="d is not loaded yet"):
            await answer_of(client, "d")
        await client.load_lora("d", folders["d"])
        await until_ready(client, 30)


async def test_a_detached_service_that_cannot_apply_adapters_leaves_them_for_the_next(
    next_service, multi_head_folder, folders
):
    async with next_service() as cluster, detached_gateway(cluster, multi_head_folder) as client:
        await client.load_lora("a", folders["a"])
    for form, names in (("hidden", []), ("kv", ["a"])):
        async with (
            next_service(pool_form=form) as cluster,
            detached_gateway(cluster, multi_head_folder, pool_form=form) as client,
        ):
            assert [adapter.name for adapter in await client.list_loras()] == names
            await until_ready(client, 30)


async def test_an_unload_that_was_not_recorded_is_recorded_when_it_is_repeated(
    next_service, multi_head_folder, folders, monkeypatch
):
    def fail(*_):
        raise UnavailableError("the disk is full")

    async with next_service() as cluster, detached_gateway(cluster, multi_head_folder) as client:
        await client.load_lora("a", folders["a"])
        with monkeypatch.context() as patch:
            patch.setattr("kvrelay.gateway.weights.adapters.record_adapters", fail)
            with pytest.raises(UnavailableError, match="repeat the call"):
                await client.unload_lora("a")
        with pytest.raises(InvalidRequestError, match="no adapter is named 'a'"):
            await client.unload_lora("a")
    async with next_service() as cluster, detached_gateway(cluster, multi_head_folder) as client:
        assert await client.list_loras() == []
