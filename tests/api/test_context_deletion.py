"""Who can delete a context, and that its KV cache then stays gone."""

import asyncio
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from kvrelay import AsyncClient, ContextUsage, NotFoundError, UnavailableError
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.gateway.contexts import store as context_store
from kvrelay.gateway.contexts import store_client
from kvrelay.gateway.contexts.content import Content
from kvrelay.gateway.contexts.purge_queue import queue_purges
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.store import ContextStore, Holders
from tests.support import tiny
from tests.support.clusters import GREEDY, eventually, local_cluster
from tests.support.contexts import add_context, cached_blocks
from tests.support.http import exchange

BOOK = tiny.prompt(160, "book")


@pytest.mark.parametrize("other_weights", [False, True])
async def test_deleting_on_one_server_purges_another_on_the_same_folder(tiny_folder, later, tmp_path, other_weights):
    async with (
        local_cluster(tiny_folder, prefill=0, state_dir=tmp_path, disk_cache="8MiB") as one,
        local_cluster(later[0] if other_weights else tiny_folder, prefill=0, state_dir=tmp_path) as two,
    ):
        for maker, deleter in ((one, two), (two, one)):
            context = await maker.client.create_context(BOOK)
            await deleter.client.generate([1], context=context.id, max_tokens=1)
            await deleter.client.delete_context(context.id)
            assert [await cached_blocks(one.client), await cached_blocks(two.client)] == [0, 0]
            assert not list(tmp_path.glob("cache/*/??/*"))


@pytest.mark.slow
async def test_a_disk_cache_that_was_off_at_the_deletion_is_purged_when_it_is_on_again(tiny_folder, later, tmp_path):
    async with local_cluster(tiny_folder, prefill=0, state_dir=tmp_path, disk_cache="8MiB") as cluster:
        context = await cluster.client.create_context(BOOK)
        await cluster.workers["decode-0"].connector.offloader.flush()
    async with local_cluster(later[0], prefill=0, state_dir=tmp_path) as cluster:
        await cluster.client.delete_context(context.id)
    assert list(tmp_path.glob("cache/*/??/*"))
    async with local_cluster(tiny_folder, prefill=0, state_dir=tmp_path, disk_cache="8MiB"):
        await eventually(lambda: not list(tmp_path.glob("cache/*/??/*")), "its files went")


async def test_a_request_that_reaches_its_worker_after_the_deletion_leaves_nothing_behind(tiny_folder, monkeypatch):
    async with local_cluster(tiny_folder, prefill=0, disk_cache="8MiB") as cluster:
        other, context = await cluster.add_gateway(prefill=0), await cluster.client.create_context(BOOK)
        read = cluster.service.contexts.read

        async def read_and_then_delete(*arguments, **options):
            content = await read(*arguments, **options)
            await other.client.delete_context(context.id)
            return content

        monkeypatch.setattr(cluster.service.contexts, "read", read_and_then_delete)
        answer = await cluster.client.generate([7] * 20, context=context.id, max_tokens=2, **GREEDY)
        assert answer.usage.cached_tokens == 0

        async def nothing_is_left():
            return not await cached_blocks(cluster.client) and not list(cluster.state.glob("cache/*/??/*"))

        await eventually(nothing_is_left, "its state went")


@pytest.mark.parametrize("asked_by_id", [True, False])
async def test_a_document_that_its_stored_tokens_lack_is_counted_and_purged(tiny_folder, asked_by_id):
    """Version 1 stored only a BOS for a system message that the template holds back until a user speaks."""
    system, question = [{"role": "system", "content": "Tea is at noon. " * 30}], [{"role": "user", "content": "When?"}]
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        client, owner = cluster.client, Owner("anonymous", Tokenizer(tiny_folder).fingerprint)
        stored = Content([tiny.BOS], system)
        context = add_context(ContextStore(cluster.state), owner, stored, Holders("earlier", []))
        if asked_by_id:
            await client.generate(question, context=context.id, max_tokens=1)
            assert (await client.context_usage())[0].charged_tokens > 480
        else:
            await client.generate(system + question, max_tokens=1)
        assert await cached_blocks(client) >= 30
        await client.delete_context(context.id)
        assert await cached_blocks(client) == 0


async def test_an_operator_lists_and_deletes_every_context_and_sees_usage_by_tenant(tiny_folder):
    keys = {"api_key": ["a:one", "b:two"], "operator_key": ["boss"], "context_quota": 5000}
    async with (
        local_cluster(tiny_folder, prefill=0, client_options={"api_key": "one"}, **keys) as cluster,
        AsyncClient(cluster.address, api_key="two") as other,
        AsyncClient(cluster.address, api_key="boss") as operator,
    ):
        store, tenant = ContextStore(cluster.state), cluster.client
        made = [await tenant.create_context(BOOK)]
        for owner in (Owner("anonymous", "an earlier tokenizer"), Owner("a", "an earlier tokenizer")):
            stored = add_context(store, owner, Content([1, 2, 3]), Holders("earlier", []))
            made.append(replace(stored, other_tokenizer=True))
        assert await operator.list_contexts() == made
        assert await tenant.list_contexts() == [made[0], made[2]] and await other.list_contexts() == []
        usage = ContextUsage(tenant="a", contexts=2, tokens=163, charged_tokens=256, quota_tokens=5000)
        assert await tenant.context_usage() == [usage]
        assert await other.context_usage() == [ContextUsage(tenant="b", quota_tokens=5000)]
        assert [row.tenant for row in await operator.context_usage()] == ["a", "anonymous"]
        _, _, text = await exchange(f"{cluster.url}/v1/contexts/usage", key="boss")
        assert json.loads(text)["data"][0] == {"object": "context.usage", **vars(usage)}

        with pytest.raises(NotFoundError, match="there is no"):
            await operator.generate([1], context=made[0].id)
        with pytest.raises(NotFoundError, match="made with another tokenizer"):
            await tenant.generate([1], context=made[2].id)
        for context in made:
            await operator.delete_context(context.id)
        assert await operator.list_contexts() == [] and await cached_blocks(operator) == 0


async def test_a_call_that_finds_the_disk_full_is_repeated_after_the_cache_can_evict(tiny_folder, monkeypatch):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        context = await cluster.client.create_context(BOOK)
        failures = [sqlite3.OperationalError("database or disk is full")] * 3

        def queue_on_a_full_disk(*arguments):
            queue_purges(*arguments)
            if failures:
                raise failures.pop()

        monkeypatch.setattr(store_client, "FULL_DISK_RETRY_S", 0)
        monkeypatch.setattr(context_store, "queue_purges", queue_on_a_full_disk)
        with pytest.raises(UnavailableError, match="disk is full"):
            await cluster.client.delete_context(context.id)
        await cluster.client.delete_context(context.id)
        assert await cluster.client.list_contexts() == []


async def test_a_frozen_store_holds_up_no_plain_request_and_its_calls_have_a_deadline(tiny_folder, monkeypatch):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        client, calls, thawed = cluster.client, [], threading.Event()
        monkeypatch.setattr(cluster, "contexts", lambda *_: calls.append(1) or (thawed.wait(60) and []))
        contexts = cluster.service.contexts
        monkeypatch.setattr(contexts, "describe", describe := AsyncMock(wraps=contexts.describe))
        try:
            waiting = [asyncio.create_task(client.list_contexts()) for _ in range(12)]
            # A call that reached the gateway later would get the shorter deadline that is set below.
            await eventually(lambda: describe.await_count == 12, "every call reached the gateway")
            await eventually(lambda: len(calls) >= 2, "the calls reached the store")
            assert (await client.generate("Hello", max_tokens=2, **GREEDY)).usage.completion_tokens == 2
            assert not any(call.done() for call in waiting)
            monkeypatch.setattr(store_client, "STORE_DEADLINE_S", 0.05)
            with pytest.raises(UnavailableError, match="store of contexts did not answer"):
                await client.generate("Hello", context="ctx-1")
        finally:
            thawed.set()
        await asyncio.gather(*waiting)
