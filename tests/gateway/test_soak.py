"""Callers and an operator do everything at once to a cluster with small pools, in an order that a seed picks."""

import asyncio
import random
from contextlib import aclosing, suppress

import pytest

from kvrelay import NotFoundError
from kvrelay.engine import restore
from tests.support import tiny
from tests.support.clusters import assert_clean, eventually, local_cluster, own_model, until_ready
from tests.support.engines import fix_costs, reference
from tests.support.writes import FrozenWrites

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
POOL_TOKENS, CALLERS, CALLS_PER_OPERATION = 512, 8, 6
OPERATIONS = ["swap_roles"] * 4 + ["drain"] * 2 + ["fail_one_step"] * 2 + ["break_worker", "freeze_a_write"]
DEADLINE_S = 90
DOCUMENTS = [tiny.prompt(length, length) for length in (40, 150, 300)]


class Soak:
    def __init__(self, cluster, clients, writes):
        self.cluster = cluster
        self.writes = writes
        self.clients = clients
        self.answers = []
        self.calls = self.pipelined = 0
        self.done = False

    async def call_until_done(self, rng):
        while not self.done:
            [call] = rng.choices([self.generate, self.hang_up, self.use_context], [6, 2, 1])
            await call(rng, rng.choice(self.clients))
            self.calls += 1

    async def generate(self, rng, client, context=None):
        """Most prompts take over half of a pool, and they share a prefix or not."""
        document = rng.choice([*DOCUMENTS, tiny.prompt(300, rng.random())])
        question = tiny.prompt(rng.randint(1, 40), rng.random())
        sampling = {"max_tokens": rng.choice([1, 2, 9, 40]), "temperature": 1.0, "seed": rng.randrange(1000)}
        answer = await client.generate(
            question if context else document + question,
            **{"context": context[0]} if context else {},
            n=rng.choice([1, 1, 3]),
            route=rng.choice(["auto", "auto", "remote", "remote", "remote", "local", "stay"]),
            ignore_eos=True,
            timeout=DEADLINE_S,
            **sampling,
        )
        assert all(len(choice.token_ids) == sampling["max_tokens"] for choice in answer.choices)
        self.pipelined += len(answer.report.prefill_workers) > 1
        self.answers.append(((context[1] if context else document) + question, sampling, answer.choices[0].token_ids))

    async def hang_up(self, rng, client):
        """The caller leaves after a few chunks or after a moment, whichever comes first."""
        route, chunks = rng.choice(["auto", "remote"]), rng.randint(1, 3)
        stream = client.stream(tiny.prompt(300, rng.random()), max_tokens=150, ignore_eos=True, route=route)
        with suppress(TimeoutError):
            async with aclosing(stream), asyncio.timeout(rng.uniform(0, 0.3)):
                async for _ in stream:
                    if not (chunks := chunks - 1):
                        break

    async def use_context(self, rng, client):
        document = rng.choice(DOCUMENTS)
        context = await client.create_context(document, ttl_seconds=1, timeout=DEADLINE_S)
        await asyncio.sleep(rng.choice([0, 0, 1]))
        with suppress(NotFoundError):  # this is the one refusal that a caller may get
            await self.generate(rng, client, (context.id, document))

    async def operate(self, rng):
        for operation in rng.sample(OPERATIONS, len(OPERATIONS)):
            await self.some_calls_pass()
            await getattr(self, operation)(rng.choice(sorted(self.cluster.workers)))
        await self.some_calls_pass()
        self.done = True

    async def some_calls_pass(self):
        wanted = self.calls + CALLS_PER_OPERATION
        await eventually(lambda: self.calls >= wanted, "calls went on ending", DEADLINE_S)

    async def swap_roles(self, _):
        for worker in (await self.cluster.client.status()).workers:
            await self.cluster.client.set_role(worker.id, "decode" if worker.role == "prefill" else "prefill")

    async def drain(self, name):
        await self.cluster.client.drain(name)
        await self.cluster.client.drain(name, undo=True)

    async def freeze_a_write(self, _):
        """Freeze the next write from a link into a pool. Seeds whose workers map their pools have no such writes."""
        self.writes.freeze_next()
        await asyncio.sleep(0.5)
        await self.writes.thaw()

    async def fail_one_step(self, name):
        self.fail_forward_passes(name, iter([True]))

    async def break_worker(self, name):
        """Every forward pass fails from now on. The test stands in for Ray, and restarts the worker once it ends."""
        worker = self.cluster.workers[name]
        self.fail_forward_passes(name, iter(lambda: True, None))
        await eventually(worker.stepping.done, "the broken worker ended", DEADLINE_S)
        assert "device fault" in repr(worker.stepping.exception())
        worker.close()
        await self.cluster.start(name)
        await until_ready(self.cluster.client)

    def fail_forward_passes(self, name, failures):
        model = own_model(self.cluster.workers[name])

        def forward(*arguments):
            if next(failures, False):
                raise RuntimeError("device fault")
            return type(model).forward(model, *arguments)

        model.forward = forward


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_request_is_answered_exactly_or_clearly_refused_and_no_block_is_left_held(
    tiny_folder, monkeypatch, seed
):
    monkeypatch.setattr(restore, "STALL_S", 0.3)
    rng = random.Random(seed)
    shape = {
        "decode": rng.choice([1, 1, 2]),
        "host_cache": rng.choice([0, "1MiB"]),
        "shares_pools": seed % 3 == 1,
        "pipelines": seed % 4 < 2,
        "speculation": "auto",
    }
    async with local_cluster(tiny_folder, pool_tokens=POOL_TOKENS, overlap=seed % 2 == 0, **shape) as cluster:
        if shape["pipelines"]:  # At its own prices, a tiny model is never worth a pipeline.
            for worker in cluster.workers.values():
                fix_costs(worker.engine, token_s=1e-3, chunk_tokens=32)
        elif seed % 3:  # Nor does a draft pay.
            for worker in cluster.workers.values():
                fix_costs(worker.engine, stream_s=1e-6, context_s=1e-9)
        soak = Soak(cluster, [cluster.client, (await cluster.add_gateway()).client], FrozenWrites(monkeypatch))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(soak.operate(rng))
            for caller in range(2 if shape["pipelines"] else CALLERS):  # Only an idle worker takes a stage.
                tasks.create_task(soak.call_until_done(random.Random(f"{seed} {caller}")))
        for client in soak.clients:
            await assert_clean(client)
        engines = [worker.engine for worker in cluster.workers.values()]
        await eventually(
            lambda: not any(g.pool.held for e in engines for g in e.cache.groups.values()), "no block was held"
        )
    print(f"{len(soak.answers)} answers, {soak.pipelined} pipelined, {soak.writes.frozen} frozen writes")
    assert len(soak.answers) > len(OPERATIONS)
    for prompt, sampling, tokens in soak.answers:
        assert tokens == reference(tiny_folder, prompt, **sampling)
