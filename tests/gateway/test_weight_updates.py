import asyncio
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file

import kvrelay
from kvrelay.distributed.messages import LoadVersion
from kvrelay.worker.weights import loader as weight_loader
from tests.support import families, tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    assert_clean,
    empty_pools,
    eventually,
    local_cluster,
    rest_of,
    watch_steps,
)
from tests.support.engines import reference
from tests.support.updates import PROMPT, assert_serves, assert_updates_spread, until_only, version_of


async def test_new_weights_reach_every_worker_and_the_old_are_dropped(tiny_folder, later):
    await assert_updates_spread(tiny_folder, later)


async def test_a_running_answer_ends_on_its_own_weights_beside_new_ones(tiny_folder, later):
    async with local_cluster(tiny_folder, pool_tokens=2048) as cluster:
        client, decode = cluster.client, cluster.workers["decode-0"]
        seen = []
        watch_steps(decode, lambda step: seen.append(step.version[:16]))
        brake = Brake(decode, steps=3)
        chunks = client.stream(PROMPT, max_tokens=900, n=2, **SPLIT)
        first = await anext(chunks)
        await brake.held()
        await client.update_weights(later[0])
        assert {len(worker.weights_versions) for worker in (await client.status()).workers} == {2}
        newer = asyncio.create_task(assert_serves(client, later[0], **SPLIT))
        await eventually(lambda: len(decode.engine.scheduler.admitted) == 3, "the new request arrived")
        brake.release()
        rest = [first] + [chunk async for chunk in chunks]
        for index in range(2):
            tokens = tuple(token for chunk in rest if chunk.index == index for token in chunk.token_ids)
            assert tokens == reference(tiny_folder, PROMPT, max_tokens=900)
        assert rest[-1].report.weights_version == version_of(tiny_folder)
        assert (await newer).usage.cached_tokens == 0
        assert seen[-1] == version_of(tiny_folder) and version_of(later[0]) in seen
        await until_only(cluster, later[0])
        await assert_clean(client)


async def test_weights_whose_last_job_was_cancelled_in_a_step_are_dropped_when_that_step_ends(tiny_folder, later):
    async with local_cluster(tiny_folder) as cluster:
        prefill, decode = (worker.engine.executor.versions for worker in cluster.workers.values())
        brake = Brake(cluster.workers["decode-0"])
        request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=20, **SPLIT))
        await brake.held()
        await cluster.client.update_weights(later[0])
        request.cancel()
        await eventually(lambda: len(prefill) == 1, "the gateway no longer needed the old weights")
        assert len(decode) == 2
        brake.release()
        await until_only(cluster, later[0])


async def test_a_further_update_waits_for_the_requests_of_the_version_before(tiny_folder, later, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        brake = Brake(cluster.workers["decode-0"], steps=1)
        chunks = cluster.client.stream(PROMPT, max_tokens=20, **SPLIT)
        first = await anext(chunks)
        await cluster.client.update_weights(later[0])
        validate = Mock(wraps=weight_loader.validate_new_weights)
        monkeypatch.setattr(weight_loader, "validate_new_weights", validate)
        second = asyncio.create_task(cluster.client.update_weights(later[1]))
        await eventually(lambda: validate.called, "the upload was complete")
        assert not (await asyncio.wait([second], timeout=1))[0]
        assert len(cluster.workers["prefill-0"].engine.executor.versions) == 2
        await assert_serves(cluster.client, later[0], route="stay")
        brake.release()
        assert (await rest_of(chunks, first))[0] == reference(tiny_folder, PROMPT, max_tokens=20)
        await second
        await assert_serves(cluster.client, later[1])


async def test_no_tier_gives_old_kv_cache_to_new_weights_and_a_context_is_rebuilt(tiny_folder, later):
    async with local_cluster(tiny_folder, host_cache="8MiB", disk_cache="8MiB") as cluster:
        client = cluster.client
        context = await client.create_context(PROMPT[:64])

        async def cached(folder):
            answer = await client.generate(PROMPT[64:], context=context.id, max_tokens=6, **GREEDY)
            assert answer.choices[0].token_ids == reference(folder, PROMPT, max_tokens=6)
            return answer.usage.cached_tokens

        assert await cached(tiny_folder) == 64
        await client.update_weights(later[0])
        assert [await cached(later[0]), await cached(later[0])] == [0, 64]
        await empty_pools(cluster)
        await client.update_weights(later[1])
        assert await cached(later[1]) == 0
        await client.delete_context(context.id)
        for worker in (await client.status()).workers:
            assert not worker.blocks_cached and not any(tier.tokens for tier in worker.tiers)


async def test_a_state_dict_is_pushed_as_a_trainer_holds_it(tiny_folder, later):
    pushed = {f"module._orig_mod.{name}": t for name, t in tiny.random_model(seed=1).named_parameters()}
    progress = []
    async with local_cluster(tiny_folder) as cluster:
        with kvrelay.Client(cluster.address) as client:
            update = await asyncio.to_thread(client.update_weights, pushed, on_progress=lambda *at: progress.append(at))
        assert update.weights_version == version_of(later[0])
        assert progress[-1] == (sum(tensor.nbytes for tensor in pushed.values()),) * 2
        await assert_serves(cluster.client, later[0])
        assert (await cluster.client.update_weights(later[0])).transport is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("gpt_neox", {}), ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}), ("mistral", {})],
)
async def test_each_tuned_family_takes_its_state_dict(family, changes, tmp_path):
    old, new = (tiny.random_model(family, seed, **changes) for seed in (0, 1))
    async with local_cluster(tiny.save(old, tmp_path / "old")) as cluster:
        await cluster.client.update_weights(new.state_dict())
        answer = await cluster.client.generate(PROMPT, max_tokens=6, **SPLIT)
        assert answer.choices[0].token_ids == reference(tiny.save(new, tmp_path / "new"), PROMPT, max_tokens=6)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text", "lfm2", "olmoe"])
async def test_other_families_take_a_folder_and_a_state_dict(family, tmp_path):
    models = [families.peer(family, seed) for seed in range(3)]
    folders = [tiny.save(model, tmp_path / str(number)) for number, model in enumerate(models)]
    async with local_cluster(folders[0]) as cluster:
        tiny.edit_config(folders[1], use_cache=False, pad_token_id=None)
        for weights, folder in ((folders[1], folders[1]), (models[2].state_dict(), folders[2])):
            await cluster.client.update_weights(weights)
            answer = await cluster.client.generate(PROMPT, max_tokens=6, **SPLIT)
            assert answer.choices[0].token_ids == reference(folder, PROMPT, max_tokens=6)
        tiny.edit_config(folders[1], vocab_size=300)
        with pytest.raises(kvrelay.InvalidRequestError, match="its vocab_size is 300"):
            await cluster.client.update_weights(folders[1])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("same_host", [True, False])
async def test_every_rank_gets_its_shard(multi_head_folder, tmp_path, monkeypatch, same_host):
    if not same_host:
        monkeypatch.setattr(
            weight_loader,
            "LoadVersion",
            lambda query, version, _, manifest: LoadVersion(query, version, "/none", manifest),
        )
    new = tiny.save(tiny.random_model(seed=1, num_key_value_heads=4), tmp_path)
    async with local_cluster(multi_head_folder, prefill_tp=2, decode_tp=4) as cluster:
        brake = Brake(cluster.workers["decode-0"], steps=2)
        chunks = cluster.client.stream(PROMPT, max_tokens=20, **SPLIT)
        first = await anext(chunks)
        await cluster.client.update_weights(new)
        brake.release()
        for method in ("kv", "hidden"):
            answer = await assert_serves(cluster.client, new, tiny.prompt(50, method), route="remote", restore=method)
            assert getattr(answer.report.tokens, method) == 50
        assert (await rest_of(chunks, first))[0] == reference(multi_head_folder, PROMPT, max_tokens=20)
        followers = [follower for group in cluster.followers.values() for follower in group]
        await eventually(lambda: all(len(f.versions) == 1 for f in followers), "every rank dropped the old one")


async def test_every_gateway_follows_and_two_updates_at_once_take_turns(tiny_folder, later):
    async with local_cluster(tiny_folder) as cluster:
        other = await cluster.add_gateway()
        await cluster.client.update_weights(later[0])
        await eventually(lambda: other.service.gateway.registry.release.number == 1, "the other gateway heard")
        await assert_serves(other.client, later[0])
        await asyncio.gather(cluster.client.update_weights(later[1]), other.client.update_weights(tiny_folder))
        releases = lambda: {front.service.gateway.registry.release for front in (cluster, other)}  # noqa: E731
        await eventually(lambda: [release.number for release in releases()] == [3], "both heard of both")
        last = {version_of(folder): folder for folder in (later[1], tiny_folder)}[releases().pop().version[:16]]
        await until_only(cluster, last)
        await assert_serves(other.client, last)


async def test_only_an_operator_may_update(tiny_folder, later):
    keys = {"api_key": ["user"], "operator_key": ["boss"], "client_options": {"api_key": "user"}}
    async with local_cluster(tiny_folder, **keys) as cluster:
        with pytest.raises(kvrelay.PermissionDeniedError):
            await cluster.client.update_weights(later[0])
        async with kvrelay.AsyncClient(cluster.address, api_key="boss") as operator:
            await operator.update_weights(load_file(later[0] / "model.safetensors"))
        await assert_serves(cluster.client, later[0])
