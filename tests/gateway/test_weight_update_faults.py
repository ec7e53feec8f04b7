import asyncio
import math
import shutil
import threading
from contextlib import aclosing
from unittest.mock import Mock

import grpc
import pytest
import torch

import kvrelay
from kvrelay.distributed.messages import Sync, UnloadVersion
from kvrelay.transport import checkpoint_transfer
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2_grpc import ClusterServiceStub
from kvrelay.worker.weights import loader as weight_loader
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    eventually,
    local_cluster,
    rest_of,
    until_ready,
)
from tests.support.engines import load, reference
from tests.support.updates import PROMPT, assert_serves, shelved, until_only, version_of


@pytest.fixture(autouse=True)
def _short_linger(monkeypatch):
    monkeypatch.setattr(weight_loader, "LINGER_S", 3.0)


class Breakpoint:
    """Holds every call of an async method, so that a test can act in the middle of an update."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.resumed = asyncio.Event(), asyncio.Event()
        method = getattr(owner, name)

        async def held(*arguments):
            self.reached.set()
            await self.resumed.wait()
            return await method(*arguments)

        monkeypatch.setattr(owner, name, held)


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])


def editing(edit):
    return lambda folder: tiny.edit_tensors(folder, edit)


BAD = {
    "lacks the tensor layers.1.mlp.up_proj.weight": editing(lambda tensors: tensors.pop(tiny.UP)),
    r"up_proj.weight has shape \(3, 64\)": editing(lambda t: t.update({tiny.UP: torch.zeros(3, 64)})),
    "no use for, such as lora": editing(lambda tensors: tensors.update(lora=torch.zeros(1))),
    "up_proj.weight holds a NaN": editing(lambda tensors: tensors[tiny.UP][5].fill_(math.nan)),
    "up_proj.weight holds a NaN or an infinity": editing(lambda tensors: tensors[tiny.UP][0, :1].fill_(-math.inf)),
    "quantized": editing(lambda tensors: tensors.update({tiny.UP: tensors[tiny.UP].to(torch.int8)})),
    "its norm_eps is 0.5, and the running one's is 1e-06": lambda folder: tiny.edit_config(folder, rms_norm_eps=0.5),
    "cannot read .*model.safetensors": truncate,
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "is not a folder": shutil.rmtree,
}


async def test_bad_weights_are_refused_by_name_and_change_nothing(tiny_folder, later, tmp_path):
    async with local_cluster(tiny_folder) as cluster:
        bad = {"the checkpoint has no tensors": {}, "'x' is a list": {"x": [1]}, "not int": 3}
        bad["cannot read x, which must be whole"] = {"y": torch.zeros(1), "x": torch.zeros(1, device="meta")}
        bad["has two values for one tensor"] = {"x": torch.zeros(1), "module.x": torch.ones(1)}
        for number, (problem, spoil) in enumerate(BAD.items()):
            bad[problem] = shutil.copytree(later[0], tmp_path / str(number))
            spoil(bad[problem])
        for problem, weights in bad.items():
            with pytest.raises(kvrelay.InvalidRequestError, match=f"^weights: .*{problem}") as refusal:
                await cluster.client.update_weights(weights)
            assert str(cluster.state) not in str(refusal.value)
        await assert_serves(cluster.client, tiny_folder)
        await eventually(lambda: not shelved(cluster), "the refused files were deleted")


async def test_an_upload_that_is_cut_short_damaged_or_rewritten_changes_nothing(tiny_folder, later, tmp_path):
    content = (later[0] / "model.safetensors").read_bytes()
    chunk = pb.UpdateWeightsRequest
    calls = {
        "last: was never set": [chunk(data=content)],
        "did not arrive as it was sent": [chunk(data=content, crc32=1, last=True)],
        "cannot read file-0.safetensors": [chunk(data=content[:-1], last=True)],
    }
    async with local_cluster(tiny_folder) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        for problem, chunks in calls.items():
            with pytest.raises(grpc.RpcError, match=problem):
                await ClusterServiceStub(channel).UpdateWeights(iter(chunks))
        folder = shutil.copytree(later[0], tmp_path / "busy")
        with pytest.raises(kvrelay.InvalidRequestError, match="changed during the update"):
            await cluster.client.update_weights(folder, on_progress=lambda *_: truncate(folder))
        tensors = tiny.random_model(seed=1).state_dict()
        with pytest.raises(kvrelay.InvalidRequestError, match=f"{tiny.UP} changed during the update"):
            await cluster.client.update_weights(tensors, on_progress=lambda *_: tensors[tiny.UP].add_(1))
        await assert_serves(cluster.client, tiny_folder)
        await eventually(lambda: not shelved(cluster), "the partial files were deleted")


async def test_an_update_that_is_cancelled_on_its_way_changes_nothing(tiny_folder, later, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        fetching = Breakpoint(monkeypatch, checkpoint_transfer.CheckpointTransfer, "fetch")
        update = asyncio.create_task(cluster.client.update_weights(later[0]))
        await fetching.reached.wait()
        await assert_serves(cluster.client, tiny_folder)
        update.cancel()
        await until_only(cluster, tiny_folder)
        fetching.resumed.set()
        await assert_serves(cluster.client, tiny_folder)
        await eventually(lambda: not shelved(cluster), "its files were deleted")


async def test_weights_that_are_damaged_between_workers_are_fetched_again_or_given_up(tiny_folder, later, monkeypatch):
    fetch, spoilt = checkpoint_transfer.CheckpointTransfer.fetch, [1]

    async def fetch_and_flip_a_bit(transfer, manifest, folder):
        transport = await fetch(transfer, manifest, folder)
        if spoilt and spoilt.pop():
            file = min(folder.glob("*.safetensors"))
            content = file.read_bytes()
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        return transport

    monkeypatch.setattr(checkpoint_transfer.CheckpointTransfer, "fetch", fetch_and_flip_a_bit)
    async with local_cluster(tiny_folder) as cluster:
        await cluster.client.update_weights(later[0])
        assert not spoilt
        await assert_serves(cluster.client, later[0], route="local")
        spoilt += [1] * 100
        with pytest.raises(kvrelay.UnavailableError, match=r"not updated: decode-0: .* not those of version"):
            await cluster.client.update_weights(later[1])
        await until_only(cluster, later[0])
        await assert_serves(cluster.client, later[0])


async def test_a_worker_without_the_memory_ends_the_update(tiny_folder, later):
    async with local_cluster(tiny_folder, decode=0) as cluster:
        await cluster.start("decode-0", spare_bytes=lambda: 1000)
        await eventually(lambda: len(cluster.service.gateway.registry.available) == 2, "it had joined")
        with pytest.raises(kvrelay.UnavailableError, match=r"decode-0: new weights take .* lower --pool-tokens"):
            await cluster.client.update_weights(later[0])
        await until_only(cluster, tiny_folder)
        await assert_serves(cluster.client, tiny_folder)


async def test_a_worker_that_is_lost_during_an_update_gets_it_before_any_work(tiny_folder, later, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        fetching = Breakpoint(monkeypatch, checkpoint_transfer.CheckpointTransfer, "fetch")
        update = asyncio.create_task(cluster.client.update_weights(later[0]))
        await fetching.reached.wait()
        cluster.workers["decode-0"].close()
        assert (await update).workers == ("prefill-0",)
        fetching.reached.clear()
        await cluster.start("decode-0")
        await fetching.reached.wait()
        status = await cluster.client.status()
        assert f"decode-0 is getting the weights {version_of(later[0])}" in status.missing
        assert status.workers[1].state == "updating"
        assert (await assert_serves(cluster.client, later[0], route="local")).report.route == "stay"
        fetching.resumed.set()
        await until_ready(cluster.client)
        assert (await assert_serves(cluster.client, later[0], tiny.prompt(40, 1), **SPLIT)).report.tokens.kv == 40


@pytest.mark.slow
async def test_losing_the_only_worker_that_has_the_new_weights_ends_the_update(tiny_folder, later, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        fetching = Breakpoint(monkeypatch, checkpoint_transfer.CheckpointTransfer, "fetch")
        update = asyncio.create_task(cluster.client.update_weights(later[0]))
        await fetching.reached.wait()
        cluster.workers["prefill-0"].close()
        fetching.resumed.set()
        with pytest.raises(kvrelay.UnavailableError, match="the weights were not updated"):
            await update
        await cluster.start("prefill-0")
        await until_ready(cluster.client)
        await assert_serves(cluster.client, tiny_folder, **SPLIT)
        await eventually(lambda: not shelved(cluster), "its files were deleted")


@pytest.mark.parametrize("older", ["the first", "an update"])
async def test_a_lone_worker_comes_back_with_the_current_weights_and_those_of_its_answers(tiny_folder, later, older):
    old = tiny_folder if older == "the first" else later[0]
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        await cluster.client.update_weights(old)
        await until_only(cluster, old)
        brake = Brake(cluster.workers["decode-0"], steps=3)
        async with aclosing(cluster.client.stream(PROMPT, max_tokens=20, **GREEDY)) as chunks:
            first = await anext(chunks)
            await cluster.client.update_weights(later[1])
            cluster.workers["decode-0"].close()
            brake.release()
            await cluster.start("decode-0")
            tokens, report = await rest_of(chunks, first)
        assert tokens == reference(old, PROMPT, max_tokens=20)
        assert (report.weights_version, report.recoveries) == (version_of(old), 1)
        await assert_serves(cluster.client, later[1])


async def test_the_current_weights_outlast_every_process_and_the_models_own_folder(later, tmp_path):
    served = tiny.save(tiny.random_model(), tmp_path / "served")
    async with local_cluster(served) as cluster:
        await cluster.client.update_weights(later[0])
        cluster.service.gateway.close()
        for name in list(cluster.workers):
            cluster.workers[name].close()
        await cluster.start("prefill-0")
        await cluster.start("decode-0", model=load(later[1]))  # as if a trainer had saved over the folder
        front = await cluster.add_gateway()
        assert (await assert_serves(front.client, later[0], **SPLIT)).report.tokens.kv == len(PROMPT)


async def test_a_worker_whose_files_are_gone_holds_up_no_other(tiny_folder, later):
    async with local_cluster(tiny_folder, decode=2) as cluster:
        await cluster.client.update_weights(later[0])
        cluster.workers["decode-1"].close()
        for store in (*cluster.state.glob("weights/*-prefill-0"), *cluster.state.glob("weights/*-decode-1")):
            shutil.rmtree(store)
        restarted = await cluster.start("decode-1")
        await eventually(lambda: restarted.engine.model.fingerprint == load(later[0]).fingerprint, "it caught up")
        await cluster.client.update_weights(later[0])
        assert shelved(cluster).count(version_of(later[0])) == 3


async def test_two_updates_that_start_on_different_workers_do_not_wait_for_each_other(tiny_folder, later, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        other = await cluster.add_gateway()
        fetching = Breakpoint(monkeypatch, checkpoint_transfer.CheckpointTransfer, "fetch")
        updates = [asyncio.create_task(cluster.client.update_weights(later[0]))]
        await fetching.reached.wait()
        await other.client.drain("prefill-0")
        fetching.reached.clear()
        updates.append(asyncio.create_task(other.client.update_weights(later[1])))
        await fetching.reached.wait()
        fetching.resumed.set()
        outcomes = await asyncio.gather(*updates, return_exceptions=True)
        assert any("another update is under way" in str(outcome) for outcome in outcomes)
        await cluster.client.update_weights(later[1])
        await assert_serves(cluster.client, later[1])


async def test_a_rank_drops_weights_that_were_cancelled_while_it_loaded(multi_head_folder, monkeypatch):
    async with local_cluster(multi_head_folder, prefill=0, decode_tp=2) as cluster:
        [follower], loading, may_end = cluster.followers["decode-0"], threading.Event(), threading.Event()
        [shard], followers = follower.versions.values(), cluster.workers["decode-0"].followers

        def load_slowly(folder, reading, with_weights=shard.with_weights):
            model = with_weights(folder, reading)  # A cancelled update's files are deleted, so they are read first.
            loading.set()
            may_end.wait(60)
            return model

        monkeypatch.setattr(shard, "with_weights", load_slowly)
        monkeypatch.setattr(followers, "broadcast", broadcast := Mock(wraps=followers.broadcast))
        replies, call = [], followers.call
        monkeypatch.setattr(followers, "call", lambda *arguments: replies.append(call(*arguments)) or replies[-1])
        tensors = tiny.random_model(seed=1, num_key_value_heads=4).state_dict()
        update = asyncio.create_task(cluster.client.update_weights(tensors))
        await eventually(loading.is_set, "the rank began to load")
        update.cancel()
        await eventually(lambda: any(type(c.args[0]) is UnloadVersion for c in broadcast.mock_calls), "it was told")
        await asyncio.wrap_future(call(Sync(followers.new_query())))
        may_end.set()
        assert (await asyncio.wrap_future(replies[-1]))[0].problem is None
        await assert_serves(cluster.client, multi_head_folder)
        assert len(follower.versions) == 1


async def test_no_step_is_begun_behind_a_load_that_was_cancelled(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        worker, began, may_end = cluster.workers["decode-0"], threading.Event(), threading.Event()
        load = asyncio.create_task(worker.engine.between_steps(worker.compute, lambda: began.set() or may_end.wait(60)))
        await eventually(began.is_set, "the load began")
        load.cancel()
        answer = asyncio.create_task(assert_serves(cluster.client, tiny_folder))
        await eventually(lambda: worker.engine.scheduler.admitted, "a request came")
        assert worker.engine.scheduler.running_step is None
        may_end.set()
        await answer


async def test_a_restarted_worker_keeps_its_files_until_every_gateway_has_attached(tiny_folder, later, monkeypatch):
    monkeypatch.setattr(weight_loader, "LINGER_S", 60.0)
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        await cluster.client.update_weights(later[0])
        with cluster.service.gateway.versions.pinned():
            await cluster.client.update_weights(later[1])
            cluster.workers["decode-0"].close()
            cluster.service.gateway.close()
        await cluster.start("decode-0")
        await assert_serves((await cluster.add_gateway()).client, later[1])
        assert shelved(cluster) == sorted(map(version_of, later))


def test_a_new_service_starts_afresh_and_clears_only_what_no_worker_is_using(tmp_path):
    def store(secret):
        return weight_loader.CheckpointStore(tmp_path, secret, "decode-0", "first", tmp_path / "model")

    running, ended = store(b"running"), store(b"ended")
    for one in (running, ended):
        one.add("second", one.new_folder())
    kept, left = running.folders["second"], ended.folders["second"]
    ended.close()
    (users_own := tmp_path / "weights" / "my-finetune").mkdir()
    assert list(store(b"new").folders) == ["first"]
    assert kept.exists() and users_own.exists() and not left.exists()
    running.close()
