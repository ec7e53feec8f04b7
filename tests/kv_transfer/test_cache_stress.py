"""Everything that touches the caches at once, in pools and tiers that are far too small."""

import asyncio
import contextlib
import random

import pytest

from kvrelay import NotFoundError
from tests.support import tiny
from tests.support.clusters import GREEDY, assert_clean, local_cluster
from tests.support.engines import reference


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(4))
async def test_every_answer_is_the_reference_and_its_report_adds_up(multi_head_folder, tiny_folder, seed, caplog):
    chance, folder, answers = random.Random(seed), (tiny_folder, multi_head_folder)[seed % 2], []
    books = [tiny.prompt(length, length) for length in (40, 150, 260)]

    def prompt():
        return chance.choice(books) + tiny.prompt(chance.randint(1, 40), chance.randrange(4))

    def options():
        ways = {
            "route": chance.choice(["auto", "local", "remote", "stay"]),
            "restore": chance.choice(["auto", "kv", "hidden"]),
        }
        return GREEDY | ways | {"max_tokens": chance.choice([1, 5, 30])}

    async def ask(client):
        answers.append((asked := prompt(), await client.generate(asked, **options())))

    async def batch(client):
        prompts = [prompt() for _ in range(5)]
        answers.extend([(prompts[r.index], r.completion) async for r in client.generate_batch(prompts, **options())])

    async def hang_up(client):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(client.generate(prompt(), **options()), chance.random() / 50)

    async def delete_in_use(client):
        context = await client.create_context(book := chance.choice(books))
        asking = asyncio.create_task(client.generate([1], context=context.id, **options()))
        await asyncio.sleep(chance.random() / 100)
        await client.delete_context(context.id)
        with contextlib.suppress(NotFoundError):
            answers.append(([*book, 1], await asking))

    async def user(client):
        for _ in range(12):
            await chance.choice([ask, ask, ask, batch, batch, hang_up, delete_in_use])(client)

    async with local_cluster(folder, pool_tokens=400, host_cache="200KiB", disk_cache="600KiB") as cluster:
        await asyncio.gather(*(user(cluster.client) for _ in range(5)))
        await assert_clean(cluster.client)
    assert "internal error" not in caplog.text and any(sum(vars(a.report.loaded).values()) for _, a in answers)
    for asked, answer in answers:
        got, sources = answer.choices[0].token_ids, vars(answer.report.tokens).values()
        assert got == reference(folder, asked, max_tokens=len(got))
        assert min(sources) >= 0 and sum(sources) == len(asked) > answer.usage.cached_tokens
