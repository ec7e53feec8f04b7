"""KV cache in host memory and on disk."""

import asyncio
import errno
import shutil
import threading
from pathlib import Path

import pytest

from kvrelay import AsyncClient
from kvrelay.cache.files import BlockFiles
from kvrelay.cache.tiers import DiskTier
from kvrelay.engine.events import OpenTier
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import SetupError
from kvrelay.protocol.job import Job, Sampling
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, empty_pools, eventually, local_cluster
from tests.support.engines import fix_costs, load, reference

PROMPT = tiny.prompt(200, "tiers")
CACHED = 192
DISK = {"disk_cache": "8MiB", "prefill": 0}


async def checked(client, folder, prompt=PROMPT, **options):
    """All that a tier has is loaded unless the options say otherwise, because a tiny model is quick to recompute."""
    answer = await client.generate(prompt, max_tokens=6, **GREEDY | {"restore": "kv"} | options)
    assert answer.choices[0].token_ids == reference(folder, prompt, max_tokens=6)
    return answer


def files(state):
    return sorted(state.glob("cache/*/??/*"))


@pytest.fixture(scope="module", params=["llama", "multi-head", "gpt2"])
def folder(request, tiny_folder, multi_head_folder, tmp_path_factory):
    known = {"llama": tiny_folder, "multi-head": multi_head_folder}
    return known.get(request.param) or tiny.save(tiny.random_model("gpt2"), tmp_path_factory.mktemp("gpt2"))


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("route", ["local", "remote"])
async def test_a_load_gives_the_reference_and_is_reported(folder, tier, route):
    async with local_cluster(folder, **{f"{tier}_cache": "8MiB"}) as cluster:
        assert (await checked(cluster.client, folder, route=route)).usage.cached_tokens == 0
        await empty_pools(cluster)
        again = await checked(cluster.client, folder, route=route)
        assert getattr(again.report.loaded, tier) == again.usage.cached_tokens == CACHED
        assert sum(vars(again.report.tokens).values()) == len(PROMPT)
        await empty_pools(cluster)
        await checked(cluster.client, folder, route=route, restore="auto")
        await assert_clean(cluster.client)


async def test_stored_hidden_states_are_loaded_by_a_worker_that_keeps_none(multi_head_folder, tmp_path, monkeypatch):
    async with local_cluster(multi_head_folder, state_dir=tmp_path, **DISK) as cluster:
        await checked(cluster.client, multi_head_folder)
        await empty_pools(cluster)
    assert {path.suffix for path in files(tmp_path)} == {".hidden"}
    monkeypatch.setattr("kvrelay.routing.costs.MAX_HIDDEN_SHARE", 0)
    async with local_cluster(multi_head_folder, state_dir=tmp_path, **DISK) as cluster:
        assert (await checked(cluster.client, multi_head_folder)).report.loaded.disk == CACHED


async def test_a_peers_disk_is_a_source_and_a_drained_workers_too(tiny_folder):
    async with local_cluster(tiny_folder, disk_cache="8MiB") as cluster:
        await checked(cluster.client, tiny_folder, route="stay")
        await cluster.client.drain("prefill-0")
        await empty_pools(cluster)
        for worker in cluster.workers.values():
            fix_costs(worker.engine, token_s=0.01)
        await cluster.client.generate([1], max_tokens=1)
        answer = await checked(cluster.client, tiny_folder, route="local", restore="auto")
        assert answer.report.wire_bytes and "192 cached tokens from prefill-0" in answer.report.reason


async def test_what_was_generated_is_kept_too_and_disk_moves_up_to_host_memory(multi_head_folder, tmp_path):
    tiers = {"host_cache": "8MiB", "state_dir": tmp_path, **DISK}
    async with local_cluster(multi_head_folder, **tiers) as cluster:
        answer = await cluster.client.generate(PROMPT, max_tokens=60, **GREEDY)
        await empty_pools(cluster)
    turn = [*PROMPT, *answer.choices[0].token_ids]
    assert {path.suffix for path in files(tmp_path)} == {".hidden"}
    async with local_cluster(multi_head_folder, **tiers) as cluster:
        for tier in ("disk", "host"):
            report = (await checked(cluster.client, multi_head_folder, turn)).report
            assert getattr(report.loaded, tier) == report.tokens.hidden == 256
            await empty_pools(cluster)


async def test_a_chain_may_span_tiers_and_forms(multi_head_folder):
    async with local_cluster(multi_head_folder, host_cache=4 * 16 * 3 * 128 * 4, disk_cache="8MiB") as cluster:
        await checked(cluster.client, multi_head_folder, PROMPT[:100], route="remote")
        await checked(cluster.client, multi_head_folder, route="local")
        await empty_pools(cluster)
        report = (await checked(cluster.client, multi_head_folder, route="local")).report
        assert (report.loaded.host, report.loaded.disk, report.tokens.kv, report.tokens.hidden) == (64, 128, 96, 96)


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_hidden_states_double_what_fits_however_small_the_pool(tmp_path, tier):
    folder = tiny.save(tiny.random_model("gpt2", n_layer=12), tmp_path)
    async with local_cluster(folder, pool_tokens=256, prefill=0, **{f"{tier}_cache": 8 << 20}) as cluster:
        await asyncio.gather(
            *(cluster.client.generate(tiny.prompt(200, n), max_tokens=20, **GREEDY) for n in range(16))
        )
        await empty_pools(cluster)
        [[held]] = (worker.tiers for worker in (await cluster.client.status()).workers)
        assert held.tokens >= 1.9 * (8 << 20) / cluster.workers["decode-0"].engine.storage.kv.bytes_per_token


async def test_a_tenants_state_on_disk_is_a_miss_for_another_and_a_hit_for_its_owner(tiny_folder):
    async with local_cluster(tiny_folder, api_key=["a:one", "b:two"], **DISK) as cluster:
        for key, cached in (("one", 0), ("two", 0), ("one", CACHED)):
            async with AsyncClient(cluster.address, api_key=key) as client:
                assert (await checked(client, tiny_folder)).usage.cached_tokens == cached
            await empty_pools(cluster)


async def test_new_weights_under_the_same_name_and_path_are_a_miss(tmp_path):
    for seed, cached in ((0, 0), (1, 0), (0, CACHED)):
        folder = tiny.save(tiny.random_model(seed=seed), tmp_path / "model")
        load.cache_clear()
        async with local_cluster(folder, state_dir=tmp_path, **DISK) as cluster:
            assert (await checked(cluster.client, folder)).usage.cached_tokens == cached
            await empty_pools(cluster)


@pytest.mark.slow
async def test_the_cap_holds_at_every_write_across_a_restart_and_when_it_is_lowered(tiny_folder, tmp_path, monkeypatch):
    write, sizes = BlockFiles.write, []

    def measured(*arguments):
        write(*arguments)
        sizes.append(sum(path.stat().st_blocks * 512 for path in files(tmp_path)))

    monkeypatch.setattr(BlockFiles, "write", measured)
    for run, cap in enumerate((600_000, 600_000, 300_000)):
        async with local_cluster(tiny_folder, prefill=0, disk_cache=cap, state_dir=tmp_path) as cluster:
            if run:
                latest = tiny.prompt(200, (run - 1, 15))
                assert (await checked(cluster.client, tiny_folder, latest)).report.loaded.disk == CACHED
            for number in range(16):
                await checked(cluster.client, tiny_folder, tiny.prompt(200, (run, number)))
            await empty_pools(cluster)
        assert len(sizes) * 16 * 512 >= 2.5 * cap and cap / 2 < max(sizes) <= cap
        sizes.clear()


async def test_a_full_disk_is_shown_fails_nothing_and_is_used_again_later(tiny_folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with local_cluster(tiny_folder, **DISK) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", full)
            await checked(cluster.client, tiny_folder)
            await empty_pools(cluster)
            [tier] = (await cluster.client.status()).workers[0].tiers
            assert "No space left" in tier.problem and tier.tokens == 0
            assert [path.name for path in cluster.state.rglob("*") if path.is_file()] == ["lock"]
        for cached in (0, CACHED):
            assert (await checked(cluster.client, tiny_folder)).usage.cached_tokens == cached
            await empty_pools(cluster)
        assert (await cluster.client.status()).workers[0].tiers[0].problem is None


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "deleted": lambda path, _: path.unlink(),
    "a dangling link": lambda path, _: path.unlink() or path.symlink_to("nowhere"),
    "a flipped bit": lambda path, _: flip(path, -100),
    "another version": lambda path, _: flip(path, 8),
    "another block's": lambda path, other: shutil.copy(other, path),
    "all gone": lambda path, _: shutil.rmtree(path.parents[2]),
}


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("restart", [False, True])
async def test_a_damaged_file_is_a_miss_and_is_written_again(multi_head_folder, tmp_path, damage, restart):
    async def miss_then_hit(cluster):
        assert (await checked(cluster.client, multi_head_folder)).report.loaded.disk < CACHED
        await empty_pools(cluster)
        assert (await checked(cluster.client, multi_head_folder)).report.loaded.disk == CACHED
        await assert_clean(cluster.client)

    async with local_cluster(multi_head_folder, state_dir=tmp_path, **DISK) as cluster:
        await checked(cluster.client, multi_head_folder)
        await empty_pools(cluster)
        DAMAGE[damage](*files(tmp_path)[4:6])
        if not restart:
            return await miss_then_hit(cluster)
    async with local_cluster(multi_head_folder, state_dir=tmp_path, **DISK) as cluster:
        return await miss_then_hit(cluster)


async def test_a_disk_that_hangs_is_overtaken_by_recomputing(tiny_folder, monkeypatch):
    async def never(*_):
        await asyncio.sleep(3600)

    async with local_cluster(tiny_folder, **DISK) as cluster:
        await checked(cluster.client, tiny_folder)
        await empty_pools(cluster)
        monkeypatch.setattr(DiskTier, "read", never)
        report = (await checked(cluster.client, tiny_folder, restore="auto")).report
        assert report.tokens.computed == len(PROMPT) and "nothing arrived" not in report.reason
        await assert_clean(cluster.client)


async def test_a_request_cancelled_while_it_loads_writes_nothing_into_its_successors_blocks(tiny_folder, monkeypatch):
    async with local_cluster(tiny_folder, pool_tokens=224, **DISK) as cluster:
        await checked(cluster.client, tiny_folder)
        await empty_pools(cluster)
        read, reading, go = BlockFiles.read, [], threading.Event()
        monkeypatch.setattr(BlockFiles, "read", lambda *a: reading.append(1) or (go.wait(60) and read(*a)))
        doomed = asyncio.create_task(checked(cluster.client, tiny_folder))
        await eventually(lambda: reading, "the load began")
        readers = [task for task in asyncio.all_tasks() if "TierReader" in repr(task)]
        doomed.cancel()
        other = tiny.prompt(200, "other")
        await checked(cluster.client, tiny_folder, other)
        go.set()
        await eventually(lambda: readers and all(task.done() for task in readers), "the load had ended")
        assert (await checked(cluster.client, tiny_folder, other)).report.tokens.resident == CACHED


async def test_a_queued_requests_state_is_loaded_while_it_waits(tiny_folder):
    async with local_cluster(tiny_folder, **DISK) as cluster:
        await checked(cluster.client, tiny_folder)
        await empty_pools(cluster)
        worker = cluster.workers["decode-0"]
        brake = Brake(worker)
        ahead = asyncio.create_task(checked(cluster.client, tiny_folder, tiny.prompt(900, "ahead")))
        await brake.held()
        queued = asyncio.create_task(checked(cluster.client, tiny_folder))
        await eventually(
            lambda: any(s.stats.loads for s in worker.engine.scheduler.admitted), "it was read with no step"
        )
        brake.release()
        await ahead
        assert (await queued).report.loaded.disk == CACHED


async def test_hundreds_of_loads_may_begin_at_once(tiny_folder):
    prompts = [tiny.prompt(17, seed) for seed in range(250)]
    async with local_cluster(tiny_folder, prefill=0, pool_tokens=16_384, host_cache="8MiB") as cluster:
        engine, events = cluster.workers["decode-0"].engine, []

        def submit_all(name):
            for number, prompt in enumerate(prompts):
                job = Job(f"{name}-{number}", prompt, Sampling(1), restore_method="kv")
                engine.submit(job, Purpose.GENERATE, events.append)

        submit_all("first")
        await eventually(lambda: len(events) == len(prompts), "the prompts were cached")
        await empty_pools(cluster)
        engine.submit(Job("whole pool", [1] * 16_380, Sampling(2)), Purpose.RECEIVE, lambda _: None)
        events.clear()
        submit_all("second")
        engine.cancel("whole pool")
        await eventually(lambda: len(events) == len(prompts), "every load ended")
        assert {load.kv + load.hidden for event in events for load in event.stats.loads} == {16}


def test_two_workers_cannot_share_a_folder(tmp_path):
    first = BlockFiles(tmp_path)
    with pytest.raises(SetupError, match="own --state-dir"):
        BlockFiles(tmp_path)
    first.close()


async def test_blocks_that_are_evicted_just_before_a_load_opens_are_recomputed(tiny_folder, monkeypatch):
    """Another load's promotion can evict them between the scheduler's choice and the connector's opening."""
    async with local_cluster(tiny_folder, host_cache="8MiB", prefill=0) as cluster:
        await checked(cluster.client, tiny_folder)
        await empty_pools(cluster)
        engine = cluster.workers["decode-0"].engine
        for layer in engine.storage.kv.layers:
            layer.zero_()
        handle = engine.connector.handle

        def evict_and_handle(request):
            if isinstance(request, OpenTier):
                engine.tiers[0].tree.remove(request.keys[3])
            handle(request)

        monkeypatch.setattr(engine.connector, "handle", evict_and_handle)
        assert (await checked(cluster.client, tiny_folder)).report.loaded.host <= 3 * 16
        await assert_clean(cluster.client)
