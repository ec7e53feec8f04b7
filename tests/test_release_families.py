"""Release 718e64b's blocks and contexts of the families that have since become tuned, or have got a window pool."""

import asyncio
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers

from kvrelay.cache.files import DISK_BLOCK_BYTES, BlockFiles
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.kv_transfer import disk_upgrade
from kvrelay.models.config import read_spec
from kvrelay.models.general.former_name import former_cache_name
from kvrelay.protocol.job import Job, Sampling
from tests.support import tiny
from tests.support.clusters import empty_pools, eventually, local_cluster
from tests.test_release_fixtures import RELEASE, ask, assert_same_answer, block_files

FAMILIES = RELEASE / "families"
EXPECTED = json.loads((FAMILIES / "expected.json").read_text())
PROMPT, ANSWERS = EXPECTED["prompt"], EXPECTED["answers"]


@pytest.fixture(autouse=True)
def releases_transformers():
    """The general back end's keys cover transformers' version, and what that version makes of a config."""
    if transformers.__version__ != EXPECTED["transformers"]:
        pytest.skip(f"the fixtures were written with transformers {EXPECTED['transformers']}")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = shutil.copytree(FAMILIES / "models", tmp_path_factory.mktemp("release") / "models")
    for folder in root.iterdir():
        shutil.copytree(RELEASE / "tokenizer", folder, dirs_exist_ok=True)
    return root


def state_of(tmp_path, fixture):
    return shutil.copytree(FAMILIES / fixture, tmp_path / "state")


def serve(folder, state, **settings):
    return local_cluster(folder, state_dir=state, **{"prefill": 0, "disk_cache": "1MiB"} | settings)


def forbid_hashing(monkeypatch):
    monkeypatch.setattr(disk_upgrade, "former_cache_name", lambda *_: pytest.fail("the weights were hashed"))


def assert_close_answer(answer, released):
    assert answer.choices[0].logprobs[0].logprob == pytest.approx(released["logprobs"][0], abs=0.05)


@pytest.mark.parametrize("case", EXPECTED["cache_names"])
def test_a_checkpoint_gives_the_cache_name_that_the_release_had_for_it(models, case):
    name, dtype = case.rsplit("-", 1)
    folder = models / name
    assert former_cache_name(folder, read_spec(folder), getattr(torch, dtype)) == EXPECTED["cache_names"][case]


@pytest.mark.parametrize("case", ANSWERS)
async def test_the_releases_blocks_hit_and_give_its_answer(models, tmp_path, case):
    name, dtype = case.rsplit("-", 1)
    state = state_of(tmp_path, f"blocks/{case}")
    async with serve(models / name, state, dtype=dtype) as cluster:
        assert cluster.workers["decode-0"].engine.model.backend == "tuned"
        answer = await ask(cluster.client, PROMPT)
    assert answer.report.loaded.disk == 4 * B
    (assert_same_answer if dtype == "float32" else assert_close_answer)(answer, ANSWERS[case])


async def test_float32_blocks_serve_a_worker_whose_default_is_now_bfloat16(models, tmp_path):
    async with serve(models / "mixtral", state_of(tmp_path, "blocks/mixtral-float32"), dtype="bfloat16") as cluster:
        answer = await ask(cluster.client, PROMPT)
    assert answer.report.loaded.disk == 4 * B
    assert_close_answer(answer, ANSWERS["mixtral-float32"])


async def test_chains_are_converted_as_prompts_reach_them_and_the_weights_are_hashed_once(
    models, tmp_path, monkeypatch
):
    state = state_of(tmp_path, "blocks/gemma3-float32")
    released = block_files(state)
    async with serve(models / "gemma3", state) as cluster:
        assert (await ask(cluster.client, PROMPT[: 2 * B + 1])).report.loaded.disk == 2 * B
        await empty_pools(cluster)
    assert released < block_files(state)
    forbid_hashing(monkeypatch)
    monkeypatch.setattr(disk_upgrade, "BATCH_BYTES", 1)
    for has_former_blocks in (True, False):
        async with serve(models / "gemma3", state) as cluster:
            assert bool(cluster.workers["decode-0"].info.former_cache_names) == has_former_blocks
            answer = await ask(cluster.client, PROMPT)
            await empty_pools(cluster)
        assert answer.report.loaded.disk == 4 * B
        assert_same_answer(answer, ANSWERS["gemma3-float32"])
        assert len(block_files(state)) == 4 and not block_files(state) & released


async def test_a_cache_that_the_release_never_used_costs_no_hashing(models, tmp_path, monkeypatch):
    forbid_hashing(monkeypatch)
    for cached in (0, 4 * B):
        async with serve(models / "mixtral", tmp_path) as cluster:
            assert (await ask(cluster.client, PROMPT)).report.loaded.disk == cached
            await empty_pools(cluster)


async def test_the_router_finds_the_one_worker_that_has_the_blocks(models, tmp_path):
    state = state_of(tmp_path, "blocks/gemma3-float32")
    (state / "cache" / "decode-0").rename(state / "cache" / "prefill-1")
    async with serve(models / "gemma3", state, prefill=2) as cluster:
        answer = await ask(cluster.client, PROMPT, route="remote")
    assert answer.usage.cached_tokens == 4 * B
    assert_same_answer(answer, ANSWERS["gemma3-float32"])


async def test_two_ranks_load_the_blocks(models, tmp_path):
    async with serve(models / "gpt_oss", state_of(tmp_path, "blocks/gpt_oss-float32"), decode_tp=2) as cluster:
        answer = await ask(cluster.client, PROMPT)
    assert answer.report.loaded.disk == 4 * B
    assert_same_answer(answer, ANSWERS["gpt_oss-float32"])


async def test_other_weights_and_salts_miss(models, tmp_path):
    state, other = state_of(tmp_path, "blocks/mixtral-float32"), shutil.copytree(models / "mixtral", tmp_path / "other")
    tiny.edit_tensors(other, lambda tensors: tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"].neg_())
    async with serve(other, state) as cluster:
        assert (await ask(cluster.client, PROMPT)).usage.cached_tokens == 0
    async with serve(models / "mixtral", state) as cluster:
        assert (await ask(cluster.client, PROMPT, cache_salt="mine")).usage.cached_tokens == 0
        assert (await ask(cluster.client, PROMPT)).usage.cached_tokens == 4 * B


async def test_a_damaged_block_and_a_damaged_record_cost_only_the_blocks_from_there_on(models, tmp_path):
    state = state_of(tmp_path, "blocks/mixtral-float32")
    parents = {file.stem.split("-")[1] for file in state.glob("cache/*/??/*")}
    [last] = (file for file in state.glob("cache/*/??/*") if file.stem.split("-")[0] not in parents)
    last.write_bytes(last.read_bytes()[:-4] + b"oops")
    (state / "cache" / "decode-0" / "upgrade.json").write_text("{")
    async with serve(models / "mixtral", state) as cluster:
        answer = await ask(cluster.client, PROMPT)
    assert answer.report.loaded.disk == 3 * B
    assert_same_answer(answer, ANSWERS["mixtral-float32"])


async def test_a_cache_with_no_room_for_a_second_copy_still_answers(models, tmp_path):
    state = state_of(tmp_path, "blocks/mixtral-float32")
    async with serve(models / "mixtral", state, disk_cache=4 * DISK_BLOCK_BYTES) as cluster:
        answer = await ask(cluster.client, PROMPT)
    assert answer.report.loaded.disk == 4 * B
    assert_same_answer(answer, ANSWERS["mixtral-float32"])


@pytest.mark.parametrize(("name", "cached"), [("gemma3", 3 * B), ("qwen3_next", 0)])
async def test_the_releases_contexts_answer_and_their_deletion_leaves_no_block(models, tmp_path, name, cached):
    """The release had no disk cache for recurrent state, so those contexts are computed from their tokens."""
    state, contexts = state_of(tmp_path, f"contexts/{name}"), EXPECTED["contexts"][name]
    async with serve(models / name, state) as cluster:
        assert [context.name for context in await cluster.client.list_contexts()] == list(contexts)
        for index, context in enumerate(contexts.values()):
            answer = await ask(cluster.client, EXPECTED["question"], context=context["id"])
            assert_same_answer(answer, context["answer"])
            assert answer.report.loaded.disk == cached or (index and not cached)
            await empty_pools(cluster)
        for context in contexts.values():
            await cluster.client.delete_context(context["id"])
        await eventually(lambda: not block_files(state), "every block was purged")


async def test_deleting_a_context_purges_its_unconverted_blocks_and_keeps_those_it_shares(models, tmp_path):
    state, contexts = state_of(tmp_path, "contexts/gemma3"), EXPECTED["contexts"]["gemma3"]
    async with serve(models / "gemma3", state) as cluster:
        for context, left in zip(contexts.values(), (3, 0), strict=True):
            await cluster.client.delete_context(context["id"])
            assert len(block_files(state)) == left


async def test_deleting_a_new_context_purges_the_releases_blocks_that_extend_it(models, tmp_path):
    state = state_of(tmp_path, "blocks/gemma3-float32")
    async with serve(models / "gemma3", state) as cluster:
        context = await cluster.client.create_context(PROMPT[: 2 * B + 1])
        await cluster.client.delete_context(context.id)
        await eventually(lambda: not block_files(state), "every block was purged")


@pytest.fixture
def held_read(monkeypatch):
    """Hold the third read of a block's file, once it has the bytes, until `released` is set."""
    events, read = SimpleNamespace(reads=0, reached=threading.Event(), released=threading.Event()), BlockFiles.read

    def held(*arguments):
        content = read(*arguments)
        events.reads += 1
        if events.reads >= 3:
            events.reached.set()
            events.released.wait(60)
        return content

    monkeypatch.setattr(BlockFiles, "read", held)
    yield events
    events.released.set()


async def test_a_conversion_outlasts_a_request_that_is_cancelled(models, tmp_path, held_read):
    state = state_of(tmp_path, "blocks/mixtral-float32")
    released = block_files(state)
    async with serve(models / "mixtral", state) as cluster:
        asking = asyncio.create_task(ask(cluster.client, PROMPT))
        await eventually(held_read.reached.is_set, "the conversion began")
        asking.cancel()

        async def is_gone():
            return not (await cluster.client.status()).requests_in_flight

        await eventually(is_gone, "the request ended")
        held_read.released.set()
        await eventually(lambda: not block_files(state) & released, "the chain was converted")
        assert (await ask(cluster.client, PROMPT)).report.loaded.disk == 4 * B


async def test_a_purge_during_a_conversion_leaves_no_block(models, tmp_path, held_read):
    state, first = state_of(tmp_path, "contexts/gemma3"), EXPECTED["contexts"]["gemma3"]["first"]
    async with serve(models / "gemma3", state) as cluster:
        await cluster.client.delete_context(EXPECTED["contexts"]["gemma3"]["second"]["id"])
        job = Job(id="ended", prompt=PROMPT, sampling=Sampling(1), tenant="anonymous")
        conversion = cluster.workers["decode-0"].disk_upgrade.start(job)
        await eventually(held_read.reached.is_set, "the conversion began")
        deleting = asyncio.create_task(cluster.client.delete_context(first["id"]))
        await asyncio.wait([deleting], timeout=0.3)  # This is time for a purge that did not wait for the conversion.
        held_read.released.set()
        await asyncio.gather(conversion, deleting)
        await empty_pools(cluster)
    assert not block_files(state)
