"""Transfers from a mapped pool, between two agents on one host."""

import asyncio
import contextlib
import ctypes
import gc
import os
import zlib
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from kvrelay.kernels.shared_memory import CAN_SHARE, charged_bytes
from kvrelay.transport import agent
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.mapping import MappedPools, export_pool
from kvrelay.transport.outbound import OfferedBlocks, RateLimiter
from kvrelay.transport.wire import Identity

pytestmark = pytest.mark.skipif(not CAN_SHARE, reason="shared memory needs Linux")

CPU = torch.device("cpu")
STATES = [LayerState(2, 2, 8, torch.float32), LayerState(1, 1, 6, torch.float32)]
THERE, HERE, TOKENS = [7, 2], [0, 3], 20


@contextlib.asynccontextmanager
async def linked(receiver_host="127.0.0.1"):
    source, target = (PageStore(STATES, blocks, CPU, shared=True) for blocks in (8, 5))
    for layer in source.layers:
        layer.uniform_(1, 2)
    offer = SimpleNamespace(watchers=set(), offered_blocks=lambda _: pair.offered)
    limiter, ended = RateLimiter(), asyncio.Queue()
    agents = [agent.TransferAgent(Identity("", "", "", ""), b"secret", lambda _: offer, limiter) for _ in range(2)]
    agents[0].share_pool(source)
    agents[1].share_pool(target)
    peer = await agents[0].start("source", "127.0.0.1", None)
    await agents[1].start("receiver", receiver_host, None)
    link = await agents[1].link_to(peer)

    async def fetch(encoding="plain"):
        link.fetch(Transfer("", "kv", 0, TOKENS, target, HERE, lambda _, why: ended.put_nowait(why), encoding))
        return await ended.get()

    def arrived():
        layers = zip(target.layers, source.layers, strict=True)
        return all(torch.equal(a[HERE, :, :, :4], b[THERE, :, :, :4]) and not a[1:3].any() for a, b in layers)

    offered = OfferedBlocks(source, THERE, [TOKENS] * 2, TOKENS)
    pair = SimpleNamespace(link=link, fetch=fetch, arrived=arrived, offer=offer, offered=offered, target=target)
    with contextlib.closing(agents[0]), contextlib.closing(agents[1]):
        yield pair


@pytest.mark.parametrize("compiled", [True, False])
async def test_blocks_are_copied_once_every_layer_is_written_and_none_is_packed(monkeypatch, compiled):
    if not compiled:
        monkeypatch.setattr("kvrelay.kernels.copying.native_copy", None)
    monkeypatch.delattr(PageStore, "read")
    async with linked() as pair:
        pair.offered.written[1] = TOKENS - 1
        fetching = asyncio.create_task(pair.fetch())
        for _ in range(2):
            await pair.link.probe(0)
        assert not any(layer[HERE].any() for layer in pair.target.layers)
        pair.offered.written[1] = TOKENS
        for watcher in pair.offer.watchers:
            watcher()
        assert await fetching is None and pair.arrived()
        assert (pair.link.transport, pair.link.wire_bytes) == ("shm", TOKENS * pair.target.bytes_per_token)


async def test_a_copy_is_not_used_if_the_source_released_its_blocks_meanwhile(monkeypatch):
    async with linked() as pair:
        monkeypatch.setattr(pair.target, "copy_from_pool", lambda *_: setattr(pair, "offered", None))
        assert await pair.fetch() == "the source no longer holds the KV cache"
        assert pair.link.alive


async def test_a_block_outside_the_sources_pool_is_never_read():
    async with linked() as pair:
        pair.offered = OfferedBlocks(pair.offered.store, [7, 8], [TOKENS] * 2, TOKENS)
        assert "cannot be copied" in await pair.fetch()
        assert not pair.link.alive and not pair.link.mapped.layers


async def test_a_codec_uses_the_pipe_and_leaves_the_pools_rate_alone(monkeypatch):
    async with linked() as pair:
        monkeypatch.delattr(PageStore, "copy_from_pool")
        byte_s = pair.link.costs.byte_s
        assert await pair.fetch("lossless") is None and pair.arrived() and pair.link.costs.byte_s == byte_s


def test_a_cuda_handle_reaches_the_importer_whole(monkeypatch):
    """The handle's type is the real one. The calls that need a GPU are simulated."""
    runtime = pytest.importorskip("cuda.bindings.runtime")
    exported, opened, success = runtime.cudaIpcMemHandle_t(), [], runtime.cudaError_t.cudaSuccess
    ctypes.memmove(exported.getPtr(), bytes(range(64)), 64)
    cuda = SimpleNamespace(
        cuMemGetAddressRange=lambda address: (success, address - 512, 0),
        cudaIpcGetMemHandle=lambda _: (success, exported),
        cudaIpcOpenMemHandle=lambda handle, _: opened.append(ctypes.string_at(handle.getPtr(), 64)) or (success, 4096),
        cudaIpcCloseMemHandle=opened.append,
        cudaIpcMemHandle_t=runtime.cudaIpcMemHandle_t,
        cudaIpcMemLazyEnablePeerAccess=runtime.cudaIpcMemLazyEnablePeerAccess,
    )
    monkeypatch.setattr("kvrelay.transport.mapping._cuda", lambda: (cuda, cuda))
    pool = PageStore(STATES, 2, CPU)
    pool.device = torch.device("cuda")
    mapped = MappedPools({"kv": export_pool(pool)}, pool.device)
    assert [layer.address for layer in mapped.layers["kv"]] == [4608, 4608 + pool.layers[0].nbytes]
    mapped.close()
    assert opened == [bytes(range(64)), 4096]


def test_a_pool_is_private_where_shared_memory_is_refused(monkeypatch, caplog):
    monkeypatch.setattr("kvrelay.kernels.shared_memory.libc.memfd_create", lambda *_: -1)
    with pytest.raises(LinkError, match="not in shared memory"):
        export_pool(PageStore(STATES, 2, CPU, shared=True))
    assert "cannot create shared memory" in caplog.text


async def test_a_pool_on_another_host_is_not_mapped():
    async with linked("127.0.0.2") as pair:
        assert (pair.link.transport, pair.link.fallback) == ("tcp", None)


async def test_a_pool_in_another_container_is_sent_through_the_pipe_and_the_link_says_why(monkeypatch):
    monkeypatch.setattr(agent, "export_pool", lambda pool: replace(export_pool(pool), pid=os.getppid(), descriptor=1))
    async with linked() as pair:
        assert pair.link.transport == "tcp" and "shared memory cannot be opened" in pair.link.fallback
        assert await pair.fetch() is None and pair.arrived()


def test_a_peers_pool_is_not_charged_to_the_worker_that_reads_it():
    def charged():
        return charged_bytes(psutil.Process().memory_info().rss) >> 20

    gc.collect()
    before, pool = charged(), PageStore(STATES, 50_000, CPU, shared=True)
    size, mapped = len(pool.shared.bytes) >> 20, MappedPools({"kv": export_pool(pool)}, CPU)
    for layer in mapped.layers["kv"]:
        zlib.crc32((ctypes.c_char * layer.size).from_address(layer.address))
    assert charged() - before == pytest.approx(size, rel=0.4)
    del pool
    assert charged() - before < 0.4 * size


def test_a_pool_is_closed_to_other_users_and_is_freed_with_its_last_mapping():
    def mappings():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return maps.read().count(handle.name)

    pool = PageStore(STATES, 2, CPU, shared=True)
    handle = export_pool(pool)
    assert os.fstat(handle.descriptor).st_mode & 0o777 == 0o600
    with pytest.raises(LinkError, match="smaller than its pool"):
        MappedPools({"kv": replace(handle, layer_bytes=[1 << 30])}, CPU)
    mapped = MappedPools({"kv": handle}, CPU)
    del pool
    assert mappings() == 1
    mapped.close()
    assert mappings() == 0
