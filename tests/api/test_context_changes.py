"""Contexts that have names, and that change."""

import asyncio
import json
import sqlite3
from contextlib import ExitStack, closing
from hashlib import sha256

import pytest

from kvrelay import (
    AsyncClient,
    InvalidRequestError,
    NameTakenError,
    NotFoundError,
    QuotaExceededError,
    VersionConflictError,
)
from kvrelay.gateway.contexts.content import as_bytes
from tests.support import tiny
from tests.support.clusters import Brake, count_prompt_tokens, eventually, local_cluster, tokens
from tests.support.contexts import cached_blocks, command_runner, until_cached_blocks
from tests.support.engines import reference
from tests.support.http import exchange

BOOK, OTHER = tiny.prompt(320, "book"), tiny.prompt(160, "other")
SYSTEM = [{"role": "system", "content": "Tea is at noon. "}]
TURN = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Here."}]
ASK = [{"role": "user", "content": "When?"}]


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, context_quota=1200) as cluster:
        yield cluster


async def prompt_on(client, context, prompt):
    answer = await client.generate(prompt, context=context, max_tokens=1, return_token_ids=True)
    return answer.choices[0].prompt_token_ids


async def test_a_name_is_unique_in_its_tenant_and_stands_for_the_id(tiny_folder):
    keys = {"api_key": ["a:one", "b:two"], "operator_key": ["boss"], "client_options": {"api_key": "one"}}
    async with (
        local_cluster(tiny_folder, prefill=0, **keys) as cluster,
        AsyncClient(cluster.address, api_key="two") as other,
        AsyncClient(cluster.address, api_key="boss") as operator,
    ):
        client, name = cluster.client, "é" * 200
        made = await asyncio.gather(*(client.create_context([n], name=name) for n in (1, 2)), return_exceptions=True)
        [refusal], [context] = [one for one in made if isinstance(one, NameTakenError)], await client.list_contexts()
        assert context.id in str(refusal) and await client.get_context(name) == context
        await other.create_context([3], name=name)
        assert await prompt_on(other, name, [4]) == (3, 4)
        for call in (operator.delete_context(name), operator.append_context(context.id, [1]), client.get_context("")):
            with pytest.raises(NotFoundError):
                await call
        for bad in (context.id, "usage", ".."):
            with pytest.raises(InvalidRequestError, match=r"name: .* (form of an id|is reserved)"):
                await client.create_context([1], name=bad)
        assert (await client.extend_context(name, 10**6)).id == context.id
        await client.delete_context(name)
        assert (await client.create_context([1], name=name)).id != context.id


async def test_contexts_of_the_release_that_share_a_name_open_by_id_and_the_name_lists_them(cluster):
    first, second = [await cluster.client.create_context([n]) for n in (1, 2)]
    with closing(sqlite3.connect(cluster.state / "contexts.sqlite")) as database, database:
        database.execute("UPDATE contexts SET name = 'book'")
    with pytest.raises(InvalidRequestError, match=f"2 contexts .* named 'book'.* {second.id}, {first.id}$"):
        await cluster.client.delete_context("book")
    await cluster.client.append_context(first.id, [5])
    await cluster.client.delete_context(second.id)
    assert await prompt_on(cluster.client, "book", [6]) == (1, 5, 6)


async def test_appending_gives_what_creating_the_whole_does_with_a_hash_that_a_user_can_reproduce(cluster):
    client = cluster.client
    for first, added, whole, hashed in [
        ([1, 2], [3], [1, 2, 3], "[1,2,3]"),
        ("a </", "s> b", "a </s> b", "a </s> b"),  # The join falls inside a token.
        (SYSTEM, "Or not.", [{"role": "system", "content": "Tea is at noon. Or not."}], "Tea is at noon. Or not."),
        (TURN[:1], TURN[1:], TURN, '[{"content":"Où?","role":"user"},{"content":"Here.","role":"assistant"}]'),
    ]:
        grown = await client.append_context((await client.create_context(first)).id, added)
        made = await client.create_context(whole)
        assert (grown.version, made.version, grown.tokens, grown.kind) == (2, 1, made.tokens, made.kind)
        assert grown.sha256 == made.sha256 == sha256(hashed.encode()).hexdigest()
        for prompt in ("Then", ASK):
            assert await prompt_on(client, grown.id, prompt) == await prompt_on(client, made.id, prompt)
        for context in (grown, made):
            await client.delete_context(context.id)


async def test_a_change_that_is_refused_computes_and_changes_nothing(cluster):
    client = cluster.client
    made = [await client.create_context(content) for content in (BOOK, "Text", TURN)]
    book, text, chat = (context.id for context in made)
    computed = count_prompt_tokens(cluster)
    for call, error, message in [
        (client.append_context(book, "a"), InvalidRequestError, "takes tokens, not text"),
        (client.append_context(text, ASK), InvalidRequestError, "takes text, not messages"),
        (client.append_context(chat, "a"), InvalidRequestError, "takes messages, not text"),
        (client.append_context(text, ""), InvalidRequestError, "text: is empty"),
        (client.append_context(book, [tiny.VOCAB_SIZE]), InvalidRequestError, "not in the vocabulary"),
        (client.append_context(book, [1] * 704), InvalidRequestError, "has 1024 tokens"),
        (client.append_context(book, [1] * 400), QuotaExceededError, "take 720 .* other contexts take 512"),
        (client.replace_context(book, [1], expected_version=2), VersionConflictError, "is at version 1"),
        (client.replace_context("absent", [1]), NotFoundError, "there is no 'absent'"),
    ]:
        with pytest.raises(error, match=message):
            await call
    assert await client.replace_context(book, BOOK) == made[0]
    assert await client.list_contexts() == made and not computed


async def test_only_what_changed_is_computed_and_only_what_the_old_version_had_is_purged(cluster):
    client, seen = cluster.client, []
    context = await client.create_context(BOOK)
    computed = count_prompt_tokens(cluster)
    await client.append_context(context.id, OTHER, on_progress=lambda *now: seen.append(now))
    assert (computed, seen[-1], await cached_blocks(client)) == ([160], (480, 480), 30)
    await client.generate([7] * 40, context=context.id, max_tokens=1)
    computed.clear()
    changed = await client.replace_context(context.id, BOOK[:160] + OTHER[:32])
    assert (computed, changed.version, await cached_blocks(client)) == ([32], 3, 12)
    assert as_bytes(BOOK[160:176]) not in (cluster.state / "contexts.sqlite").read_bytes()
    assert changed.expires_at == context.expires_at and changed.state_bytes == context.state_bytes * 12 // 20
    await client.delete_context(context.id)
    assert await cached_blocks(client) == 0


async def test_going_back_to_earlier_content_keeps_its_kv_cache(cluster):
    client, contexts = cluster.client, cluster.service.contexts
    context = await client.create_context(BOOK)
    with ExitStack() as running_request:
        await contexts.read(context.id, "anonymous", "", running_request)
        await client.replace_context(context.id, OTHER)
        await client.replace_context(context.id, BOOK)
    await eventually(lambda: not contexts.purger._reads, "the first version was looked at again")
    await contexts.purger.purge_now(context.id)
    assert (await client.generate([7], context=context.id, max_tokens=1)).usage.cached_tokens == len(BOOK)


async def test_a_running_request_finishes_on_the_old_version_and_leaves_nothing_of_it(
    cluster, tiny_folder, monkeypatch
):
    client, read = cluster.client, cluster.service.contexts.read
    other, context = await cluster.add_gateway(prefill=0), await client.create_context(BOOK, name="book")

    async def read_and_then_replace(*arguments, **options):
        version = await read(*arguments, **options)
        await other.client.replace_context("book", OTHER)
        return version

    monkeypatch.setattr(cluster.service.contexts, "read", read_and_then_replace)
    assert await tokens(client, [7], context="book", max_tokens=20) == reference(tiny_folder, [*BOOK, 7], max_tokens=20)
    await until_cached_blocks(client, len(OTHER) // 16)
    assert await prompt_on(other.client, context.id, [7]) == (*OTHER, 7)


async def test_appends_through_two_gateways_at_once_all_arrive_and_an_expected_version_admits_one(cluster):
    clients = [cluster.client, (await cluster.add_gateway(prefill=0)).client] * 3
    await cluster.client.create_context([0], name="log")
    made = await asyncio.gather(*(client.append_context("log", [n]) for n, client in enumerate(clients, 1)))
    log = await prompt_on(cluster.client, "log", [9])
    assert [log[context.version - 1] for context in made] == [1, 2, 3, 4, 5, 6] and len(log) == 8
    retries = (client.append_context("log", [7], expected_version=7) for client in clients)
    outcomes = await asyncio.gather(*retries, return_exceptions=True)
    assert sum(isinstance(outcome, VersionConflictError) for outcome in outcomes) == 5
    assert (await cluster.client.get_context("log")).tokens == 8


async def test_a_change_to_a_context_that_is_deleted_meanwhile_does_not_bring_it_back(cluster):
    context = await cluster.client.create_context(BOOK)
    brake = Brake(cluster.workers["decode-0"])
    changing = asyncio.create_task(cluster.client.replace_context(context.id, OTHER))
    await brake.held()
    await cluster.client.delete_context(context.id)
    brake.release()
    with pytest.raises(NotFoundError):
        await changing
    await until_cached_blocks(cluster.client, 0)


async def test_over_http(cluster):
    async def call(path, body=None, method=None):
        status, _, text = await exchange(cluster.url + path, body and json.dumps(body).encode(), method=method)
        return status, text if body and body.get("stream") else json.loads(text)

    _, made = await call("/v1/contexts", {"text": "a", "name": "logs/1\né"})
    path = "/v1/contexts/logs%2F1%0A%C3%A9"
    assert (await call("/v1/contexts", {"text": "b", "name": "logs/1\né"}))[0] == 409
    _, grown = await call(f"{path}/append", {"text": "b", "on_new_line": True, "expected_version": 1})
    assert grown["sha256"] == sha256(b"a\nb").hexdigest() and (await call(path))[1] == grown
    status, refusal = await call(f"{path}/append", {"text": "b", "expected_version": 1, "stream": True})
    assert (status, json.loads(refusal)["error"]["code"]) == (409, "context_version_conflict")
    *events, _ = (await call(f"{path}/replace", {"messages": SYSTEM, "stream": True}))[1].strip().split("\n\n")
    assert [json.loads(event[6:]).get("kind") for event in events] == [None, "system"]
    for body, field in [({"text": "a", "compact": 8}, "compact"), ({"text": "a", "on_new_line": True}, "on_new_line")]:
        status, refusal = await call(f"{path}/replace", body)
        assert (status, refusal["error"]["param"]) == (400, field)
    assert (await call(f"{path}/append", {"text": "\ud800"}))[0] == 400
    assert len((await call("/v1/contexts/"))[1]["data"]) == 1
    assert (await call(path, method="DELETE"))[1]["id"] == made["id"]


async def test_the_commands_keep_a_logs_lines_apart_and_its_kind(cluster, tmp_path):
    kvrelay, file = command_runner(cluster), tmp_path / "app.log"

    async def run(command, text, *flags):
        file.write_text(text)
        result = await kvrelay("context", command, *["app.log"] * (command != "create"), file, "--json", *flags)
        return json.loads(result.stdout)

    await run("create", "one", "--as=system")
    await run("append", "two\n")
    await run("append", "\nthr")
    grown = await run("append", "ee\n", "--same-line", "--expected-version=3")
    assert grown["sha256"] == sha256(b"one\ntwo\n\nthree\n").hexdigest()
    assert (await run("replace", "four\n"))["kind"] == "system"
    assert (await run("create", "again"))["name"] == ""
    assert "is taken" in str((await kvrelay("context", "create", file, "--name=app.log")).exception)
