"""What users see of compacted contexts."""

import asyncio
import json
from dataclasses import replace
from functools import partial

import pytest

from kvrelay import InvalidRequestError
from tests.support import tiny
from tests.support.clusters import GREEDY, count_prompt_tokens, local_cluster, tokens, watch_steps
from tests.support.contexts import cached_blocks, command_runner, until_cached_blocks
from tests.support.http import exchange

BOOK = tiny.prompt(640, "book")
TEXT = "It was a dark and stormy night. " * 8
ASK = [{"role": "user", "content": "When?"}]


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        yield cluster


async def test_it_is_built_by_a_prefill_worker_counted_in_real_tokens_and_charged_by_its_state(tiny_folder):
    async with local_cluster(tiny_folder, context_quota=1000, disk_cache="8MiB") as cluster:
        client, seen = cluster.client, []
        small = await client.create_context(BOOK, compact=2.5, on_progress=lambda *now: seen.append(now))
        assert seen == sorted(seen) and len(seen) > 2 and seen[-1] == (640, 640)
        assert [worker.blocks_cached + worker.blocks_held for worker in (await client.status()).workers] == [16, 0]
        exact = await client.create_context(BOOK)
        assert (small.compact, exact.compact, exact.loss) == (2.5, None, None) and small.loss > 0
        assert exact.state_bytes == 2.5 * small.state_bytes == 640 * 3 * 2 * 2 * 16 * 4
        assert (await client.context_usage())[0].charged_tokens == 640 + 256

        answer = await client.generate([7, 8], context=small.id, max_tokens=2, return_token_ids=True, **GREEDY)
        assert answer.choices[0].prompt_token_ids == (*BOOK, 7, 8)
        assert (answer.usage.prompt_tokens, answer.usage.cached_tokens) == (642, 640)
        for options, field in [({"prompt_logprobs": 0}, "prompt_logprobs"), ({"echo": True, "logprobs": 0}, "echo")]:
            with pytest.raises(InvalidRequestError, match=f"^{field}: .* compacted context"):
                await client.generate([7], context=small.id, **options)
        await client.delete_context(exact.id)
        assert max(worker.blocks_cached + worker.blocks_held for worker in (await client.status()).workers) == 16
        await client.delete_context(small.id)
        assert await cached_blocks(client) == 0


async def test_only_its_slots_must_fit_the_pool_and_its_tokens_must_fit_the_model(tiny_folder):
    async with local_cluster(tiny_folder, pool_tokens=160, max_model_len=700) as cluster:
        client = cluster.client
        await client.create_context(BOOK[:512], compact=8, name="book")
        ask = partial(tokens, client, [7], context="book", route="remote")
        assert len(await ask()) == 160 - 512 // 8 - 1
        await client.append_context("book", BOOK[512:])
        assert len(await ask()) == 700 - 640 - 1
        for call, message in [
            (client.create_context(BOOK), "has 640 tokens, .* is 160"),
            (client.create_context(BOOK, compact=2), "has 640 tokens, .* room of 320, .* holds 160"),
            (client.append_context("book", BOOK[:60]), "has 700 tokens, .* is 700"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                await call


async def test_a_bad_ratio_is_refused_and_so_is_a_model_that_cannot_serve_it(cluster):
    client = cluster.client
    for ratio in (1, 0, -8, 33, float("nan"), float("inf"), True, "8"):
        with pytest.raises(InvalidRequestError, match=r"^compact: "):
            await client.create_context(BOOK, compact=ratio)
        body = json.dumps({"text": "a", "compact": ratio}).encode()
        assert (await exchange(f"{cluster.url}/v1/contexts", body))[0] == 400
    stored = await client.create_context(BOOK[:100], compact=4)
    worker = cluster.service.gateway.workers["decode-0"]
    worker.info = replace(worker.info, cannot_compact="it has sliding windows")
    for call in (client.create_context(BOOK, compact=4), client.generate([1], context=stored.id)):
        with pytest.raises(InvalidRequestError, match="cannot serve a compacted context, because it has sliding"):
            await call
    await client.delete_context(stored.id)


async def test_both_forms_of_a_text_are_compacted_shared_across_salts_and_purged(cluster):
    client = cluster.client
    context = await client.create_context(TEXT, compact=4)
    await client.generate(ASK, context=context.id, max_tokens=1)
    assert await cached_blocks(client) <= 2 * (context.tokens // 16 // 4 + 2)
    for prompt in ("Then " * 8, ASK):
        answer = await client.generate(prompt, context=context.id, max_tokens=1, cache_salt="someone")
        assert answer.usage.cached_tokens > context.tokens - 16
    await client.delete_context(context.id)
    assert await cached_blocks(client) == 0


@pytest.mark.parametrize("spaces", [20, 40])
async def test_a_text_that_the_template_trims_is_compacted_and_measured_without_the_question(tmp_path, spaces):
    folder, following = tiny.save(tiny.random_model(), tmp_path), set()
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content | trim }}"))
    async with local_cluster(folder, prefill=0) as cluster:
        context = await cluster.client.create_context(TEXT + " " * spaces, compact=4)
        watch_steps(
            cluster.workers["decode-0"],
            lambda step: following.update(part.compaction.following for part in step.sequences if part.compaction),
        )
        await cluster.client.generate(ASK, context=context.id, max_tokens=1)
        assert following == {tuple(b"rmy night.[user]")}


async def test_as_it_grows_and_shrinks_the_pool_holds_only_its_current_state(cluster):
    client = cluster.client
    context = await client.create_context(BOOK[:32], compact=4)
    block_bytes = context.state_bytes // 2
    assert context.loss is None
    for start, end in [(32, 160), (160, 624)]:
        context = await client.append_context(context.id, BOOK[start:end])
        assert context.loss > 0 and context.state_bytes <= end / 16 / 4 * block_bytes
        assert await cached_blocks(client) == context.state_bytes // block_bytes
    computed = count_prompt_tokens(cluster)
    assert (await client.append_context(context.id, BOOK[624:])).loss == context.loss
    assert computed == [16]
    context = await client.replace_context(context.id, BOOK[:608])  # This ends where the stored segment does.
    assert await cached_blocks(client) == context.state_bytes // block_bytes


async def test_a_change_waits_behind_other_requests_only_if_it_compacts(cluster):
    client, worker, in_background = cluster.client, cluster.workers["decode-0"], set()
    await client.create_context(BOOK[:256], compact=4, name="book")
    watch_steps(worker, lambda _: in_background.update(s.job.background for s in worker.engine.scheduler.sequences))
    for change, content, compacts in [(client.append_context, [1], False), (client.replace_context, [1] * 256, True)]:
        in_background.clear()
        await change("book", content)
        assert in_background == {compacts}


async def test_a_request_on_a_replaced_version_rebuilds_it_and_leaves_nothing_of_it(tiny_folder, monkeypatch):
    async with local_cluster(tiny_folder) as cluster:
        client, read, other = cluster.client, cluster.service.contexts.read, await cluster.add_gateway()
        await client.create_context(BOOK[:256], compact=4, name="book")
        ask = partial(tokens, client, [7], context="book", max_tokens=20, route="remote")
        before = await ask()

        async def read_and_then_replace(*arguments, **options):
            version = await read(*arguments, **options)
            await other.client.replace_context("book", [1])
            return version

        monkeypatch.setattr(cluster.service.contexts, "read", read_and_then_replace)
        assert await ask() == before
        await until_cached_blocks(client, 0)


async def test_a_creation_that_fails_after_computing_leaves_no_state(cluster):
    creations = (cluster.client.create_context(BOOK[:256], compact=4, name="book") for _ in range(2))
    await asyncio.gather(*creations, return_exceptions=True)
    assert len(await cluster.client.list_contexts()) == 1
    await until_cached_blocks(cluster.client, 4)


async def test_a_batch_compacts_its_shared_text_for_the_run_and_resumes_only_on_the_same(cluster, tmp_path):
    kvrelay, lines, prefix = command_runner(cluster), tmp_path / "lines.txt", tmp_path / "prefix.txt"
    prefix.write_text(TEXT)
    flags = (lines, "--max-tokens=1", f"--prefix={prefix}")
    for text, summary in [("a\n", "1 answered, 0 already"), ("a\nb\n", "1 answered, 1 already")]:
        lines.write_text(text)
        result = await kvrelay("batch", *flags, "--compact=4")
        assert summary in result.stderr and "Compacted 257 tokens" in result.stderr
    rows = map(json.loads, (tmp_path / "lines.txt.results.jsonl").read_text().splitlines())
    assert [row["response"]["body"]["usage"]["prompt_tokens"] for row in rows] == [258, 258]
    assert (await kvrelay("batch", *flags, "--chat", "--compact=4", "-o", tmp_path / "chat")).exit_code == 0
    assert await cluster.client.list_contexts() == [] and await cached_blocks(cluster.client) == 0

    await cluster.client.create_context("Exact", name="exact")
    on_context = (lines, "--max-tokens=1", "--context=exact", "-o", tmp_path / "on-context")
    assert (await kvrelay("batch", *on_context)).exit_code == 0
    await cluster.client.replace_context("exact", [{"role": "system", "content": "Exact"}])  # The hash is the same.
    assert "is no answer to this batch" in str((await kvrelay("batch", *on_context)).exception)
    await cluster.client.replace_context("exact", "Changed")
    for arguments, message in [
        ((*flags, "--compact=8"), "is no answer to this batch"),
        (on_context, "is no answer to this batch"),
        ((lines, "--compact=4"), "has nothing to compact"),
        ((*on_context, "--compact=4"), "cannot change exact, which was made exact"),
    ]:
        assert message in str((await kvrelay("batch", *arguments)).exception)
