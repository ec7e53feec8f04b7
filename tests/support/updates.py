"""What a cluster serves and keeps, around an update of its weights."""

import asyncio
import gc
import glob
import weakref
from contextlib import asynccontextmanager

from kvrelay import AsyncClient
from kvrelay.api.listeners import listen
from kvrelay.api.server import follow_roster, new_detached_service
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.settings import Settings
from tests.support import clusters, tiny
from tests.support.clusters import GREEDY, eventually, local_cluster
from tests.support.engines import load, reference

PROMPT = tiny.prompt(70, "weights")


def version_of(folder):
    return load(folder).fingerprint.weights[:16]


async def assert_serves(client, folder, prompt=PROMPT, **options):
    answer = await client.generate(prompt, max_tokens=6, **GREEDY | options)
    assert answer.choices[0].token_ids == reference(folder, prompt, max_tokens=6)
    assert answer.report.weights_version == version_of(folder) == (await client.status()).weights_version
    return answer


async def until_only(cluster, folder):
    async def settled():
        return {w.weights_versions for w in (await cluster.client.status()).workers} == {(version_of(folder),)}

    await eventually(settled, "every other version was dropped")


def find_files(folder, pattern):
    """Search a folder that a worker may be changing. Unlike this, `Path.glob` raises if a subfolder vanishes."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207


def shelved(cluster):
    return sorted(path.name[:16] for path in find_files(cluster.state, "weights/*/*/"))


async def assert_updates_spread(first, later, ucx=None):
    async with local_cluster(first, decode=3, ucx=ucx) as cluster:
        await assert_serves(cluster.client, first)
        assert not (cluster.state / "weights").exists()
        models = []
        for folder in (*later, first):
            update = await cluster.client.update_weights(folder)
            assert update.weights_version == version_of(folder) and set(update.workers) == set(cluster.workers)
            assert update.size_bytes == sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            assert folder == first or (update.transport.startswith("ucx" if ucx else "tcp") and update.bytes_per_s > 0)
            for route in ("remote", "local", "stay"):
                await assert_serves(cluster.client, folder, route=route)
            await until_only(cluster, folder)
            models += [weakref.ref(worker.engine.model) for worker in cluster.workers.values()]
        gc.collect()
        assert [model() is not None for model in models] == [False] * 8 + [True] * 4
        await eventually(lambda: set(shelved(cluster)) == {version_of(first)}, "the old files were deleted")
        await cluster.client.stop()
        assert not list(cluster.state.glob("weights/*"))


@asynccontextmanager
async def detached_gateway(cluster, folder, **settings):
    """Yield a client of a gateway that is set up as `host_gateway` sets one up."""
    cluster.service.gateway.close()
    settings = Settings(model="tiny", grpc_port=0, http_port=0, detach=True, ray_address="auto", **settings)
    service = new_detached_service(settings, Tokenizer(folder), clusters.SECRET, cluster)
    tasks = [
        asyncio.create_task(follow_roster(service.gateway, service.directory)),
        asyncio.create_task(service.adapters.keep_loading_from_settings()),
    ]
    try:
        async with listen(service) as addresses, AsyncClient(addresses.grpc) as client:
            await eventually(lambda: len(service.gateway.workers) == 2, "it found the workers")
            yield client
    finally:
        for task in tasks:
            task.cancel()
        service.gateway.close()
