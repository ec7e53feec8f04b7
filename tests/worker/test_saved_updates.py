"""Updated weights survive the end of their service."""

import shlex
import shutil
import threading

import pytest

from kvrelay.errors import ModelError
from kvrelay.gateway.weights import versions
from kvrelay.models.decoder import Decoder
from kvrelay.protocol.messages import WeightsRelease
from kvrelay.worker.weights import loader as weight_loader
from kvrelay.worker.weights import saved
from kvrelay.worker.weights.store import CheckpointStore
from tests.support import clusters
from tests.support.clusters import eventually, local_cluster, until_ready
from tests.support.updates import assert_serves, detached_gateway, version_of


@pytest.fixture
def new_cluster(tmp_path, monkeypatch):
    """Each call starts another service on one state folder, with a secret of its own as a real one has."""
    monkeypatch.setattr(weight_loader, "LINGER_S", 0.5)

    def start(folder):
        monkeypatch.setattr(clusters, "SECRET", clusters.SECRET + b"+")
        return local_cluster(folder, state_dir=tmp_path)

    return start


def saved_versions(state):
    return sorted(path.name[17:33] for path in state.glob("updates/*"))


@pytest.mark.parametrize("ending", ["stop", "crash"])
async def test_serve_starts_on_the_model_and_names_the_command_that_restores_the_update(
    tiny_folder, later, new_cluster, ending
):
    async with new_cluster(tiny_folder) as cluster:
        assert saved.describe_saved_update(cluster.roster().workers) == []
        await cluster.client.update_weights(later[0])
        if ending == "stop":
            await cluster.client.stop()
    async with new_cluster(tiny_folder) as cluster:
        await assert_serves(cluster.client, tiny_folder)
        notice, command = saved.describe_saved_update(cluster.roster().workers)
        assert "update was in force" in notice and not list(cluster.state.glob("weights/*"))
        assert not [path for path in cluster.state.rglob("*") if path.stat().st_mode & 0o077]
        await cluster.client.update_weights(shlex.split(command.partition("kvrelay update-weights ")[2])[0])
        await assert_serves(cluster.client, later[0], route="remote")
        await cluster.client.update_weights(later[1])
        await eventually(lambda: not saved_versions(cluster.state), "the replaced update was deleted")


@pytest.mark.parametrize("ending", ["stop", "crash"])
@pytest.mark.slow_after(1)
async def test_a_detached_service_resumes_its_update(tiny_folder, later, new_cluster, ending):
    for expected, update in ((tiny_folder, later[0]), (later[0], None), (later[0], tiny_folder), (tiny_folder, None)):
        async with new_cluster(tiny_folder) as cluster, detached_gateway(cluster, tiny_folder) as client:
            await assert_serves(client, expected, route="remote")
            if update:
                await client.update_weights(update)
            if ending == "stop":
                await client.stop()


async def test_a_detached_service_never_falls_back_to_the_old_weights_in_silence(tiny_folder, later, new_cluster):
    async with new_cluster(tiny_folder) as cluster, detached_gateway(cluster, tiny_folder) as client:
        await client.update_weights(later[0])
    async with new_cluster(later[1]) as cluster, detached_gateway(cluster, later[1]) as client:
        await assert_serves(client, later[1])
    assert saved_versions(cluster.state) == [version_of(later[0])]
    shutil.rmtree(cluster.state / "updates")
    async with new_cluster(tiny_folder) as cluster, detached_gateway(cluster, tiny_folder) as client:

        async def says_why():
            return f"has the files of version {version_of(later[0])}" in " ".join((await client.status()).missing)

        await eventually(says_why, "it said what it lacks")
        await client.update_weights(later[0])
        await until_ready(client)
        await assert_serves(client, later[0])


async def test_an_error_while_loading_never_deletes_the_only_copy(tiny_folder, later, new_cluster, monkeypatch):
    async with new_cluster(tiny_folder) as cluster, detached_gateway(cluster, tiny_folder) as client:
        await client.update_weights(later[0])
    with_weights = Decoder.with_weights
    failed = set()

    def fail_once_per_worker(model, folder):
        if threading.current_thread() not in failed:  # Each worker loads on a thread of its own.
            failed.add(threading.current_thread())
            raise ModelError("out of memory")
        return with_weights(model, folder)

    monkeypatch.setattr(Decoder, "with_weights", fail_once_per_worker)
    monkeypatch.setattr(weight_loader, "RELIST_S", 0.1)
    monkeypatch.setattr(versions, "RETRY_S", 0.2)
    async with new_cluster(tiny_folder) as cluster, detached_gateway(cluster, tiny_folder) as client:
        await until_ready(client, 30)
        await assert_serves(client, later[0], route="remote")
        assert len(failed) == 2 and saved_versions(cluster.state) == [version_of(later[0])]


async def test_damaged_files_of_the_current_update_are_replaced_from_a_peer(tiny_folder, later, new_cluster):
    async with new_cluster(tiny_folder) as cluster:
        await cluster.client.update_weights(later[0])
        cluster.workers["decode-0"].close()
        [file] = cluster.state.glob("weights/*-decode-0/*/file-0.safetensors")
        file.write_bytes(b"damaged")
        await cluster.start("decode-0")
        await until_ready(cluster.client, 30)
        assert file.read_bytes() == (later[0] / "model.safetensors").read_bytes()


def test_only_the_latest_updates_of_each_model_are_kept(tmp_path):
    for number, first in enumerate("abbbbb"):
        store = CheckpointStore(tmp_path, bytes([number]), "decode-0", first * 64, tmp_path / "model")
        store.add(version := str(number) * 64, store.new_folder())
        store.record_release(WeightsRelease(1, version))
        store.erase()
        store.close()
    assert [version[0] for version in saved_versions(tmp_path)] == ["0", "3", "4", "5"]
