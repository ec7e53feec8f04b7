"""Every wait ends in progress or recompute, and a worker that fails its steps does not keep its requests."""

import asyncio

import pytest

from kvrelay import KvrelayError
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import executor as runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.gateway import attempt, gateway
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job, Sampling
from kvrelay.worker import connection
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    SPLIT,
    Brake,
    assert_clean,
    eventually,
    local_cluster,
    own_model,
    states,
    tokens,
)
from tests.support.engines import reference

PROMPT = tiny.prompt(20 * B, "progress")


def fail_forward(worker, when):
    """Make the worker's forward pass raise whenever `when` holds for its tokens."""
    model = own_model(worker)
    forward = model.forward

    def failing(step_tokens, *rest):
        if when([int(token) for token in step_tokens]):
            raise RuntimeError("illegal memory access")
        return forward(step_tokens, *rest)

    model.forward = failing


async def test_reservations_in_both_directions_do_not_deadlock_when_roles_are_swapped(tiny_folder, monkeypatch):
    monkeypatch.setattr(attempt, "GRACE_S", 600)  # so that the workers must end it, and not the deadline
    prompts = [tiny.prompt(20 * B, seed) for seed in range(8)]
    async with local_cluster(tiny_folder, pool_tokens=32 * B) as cluster:
        first, second = (cluster.workers[name].engine.scheduler for name in ("decode-0", "prefill-0"))

        def ask(some):
            return asyncio.gather(*(tokens(cluster.client, p, max_tokens=4, timeout=60, **SPLIT) for p in some))

        brake = Brake(cluster.workers["prefill-0"])
        before = ask(prompts[:4])
        await eventually(lambda: brake.holding and len(first.waiting) == 3, "three waited for a reservation")
        await cluster.client.set_role("prefill-0", "decode")
        await cluster.client.set_role("decode-0", "prefill")
        after = ask(prompts[4:])
        await eventually(lambda: len(second.waiting) == 4, "four waited for one on the other worker")
        brake.release()
        assert [*await before, *await after] == [reference(tiny_folder, p, max_tokens=4) for p in prompts]
        await assert_clean(cluster.client)


def limit_sequences(worker, count):
    with worker.engine.commands() as scheduler:
        scheduler.config = scheduler.config._replace(max_sequences=count)


@pytest.mark.parametrize("withheld", ["offer", "first token"])
async def test_the_decode_worker_recomputes_when_a_hand_off_is_overdue(tiny_folder, monkeypatch, withheld):
    monkeypatch.setattr(attempt, "GRACE_S", 0.2)
    async with local_cluster(tiny_folder) as cluster:
        if withheld == "offer":
            limit_sequences(cluster.workers["prefill-0"], 0)
        else:
            cluster.workers["prefill-0"].engine.scheduler.schedule = lambda: None
        answer = await cluster.client.generate(PROMPT, max_tokens=4, **SPLIT)
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=4)
        assert "prefill-0 took far longer than predicted" in answer.report.reason
        await eventually(
            lambda: not any(w.engine.cache.pool.held for w in cluster.workers.values()), "no block was held"
        )


async def test_a_request_stops_waiting_for_a_shared_prefix_that_is_overdue(tiny_folder, monkeypatch):
    monkeypatch.setattr(attempt, "GRACE_S", 0.2)
    async with local_cluster(tiny_folder) as cluster:
        stuck = cluster.workers["decode-0"].engine.scheduler
        limit_sequences(cluster.workers["decode-0"], 0)
        first = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=4, route="local"))
        await eventually(lambda: stuck.waiting, "the first request was queued")
        second = await tokens(cluster.client, PROMPT, max_tokens=4, route="stay", timeout=30)
        assert second == reference(tiny_folder, PROMPT, max_tokens=4) and not first.done()
        first.cancel()


async def test_a_service_with_work_and_no_progress_is_stalled_and_an_idle_one_is_not(tiny_folder, monkeypatch):
    monkeypatch.setattr(gateway, "STALLED_S", 0.3)
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        hub, worker = cluster.service.gateway, cluster.workers["decode-0"]
        await eventually(lambda: hub.workers["decode-0"].load_tracker.reported.idle_s > 0.3, "the worker was idle")
        assert not hub.stalled
        limit_sequences(worker, 0)
        request = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=4))
        await eventually(lambda: hub.stalled, "the stall was noticed")
        brake = Brake(worker)
        limit_sequences(worker, 1)
        await eventually(lambda: not hub.stalled, "a running step counted as progress")
        brake.release()
        assert len(await request) == 4


async def test_the_requests_of_a_broken_worker_move_and_it_ends_so_as_to_be_restarted(tiny_folder):
    prompts = [tiny.prompt(B, seed) for seed in range(40)]
    async with local_cluster(tiny_folder, prefill=0, decode=2) as cluster:
        fail_forward(broken := cluster.workers["decode-1"], lambda _: True)
        answers = await asyncio.gather(*(tokens(cluster.client, prompt, max_tokens=4) for prompt in prompts))
        assert answers == [reference(tiny_folder, prompt, max_tokens=4) for prompt in prompts]
        assert "illegal memory access" in repr(broken.stepping.exception())
        assert (await states(cluster.client))["decode-1"] == "dead"


@pytest.mark.parametrize(("overlap", "length"), [(False, B), (True, B), (True, 40 * B)])
async def test_a_worker_that_passes_its_own_check_but_fails_every_step_ends_too(
    tiny_folder, monkeypatch, overlap, length
):
    monkeypatch.setattr(runner, "MAX_FAILED_STEPS", 3)
    async with local_cluster(tiny_folder, overlap=overlap) as cluster:
        fail_forward(broken := cluster.workers["decode-0"], lambda step_tokens: len(step_tokens) > 1)
        for seed in range(3):
            assert not broken.stepping.done()
            answer = await cluster.client.generate(tiny.prompt(length, seed), max_tokens=2, route="local", **GREEDY)
            assert (answer.report.recoveries, answer.report.decode_worker) == (1, "prefill-0")
        assert "illegal memory access" in repr(broken.stepping.exception())


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_request_that_fails_every_step_is_refused_and_harms_no_neighbour_or_worker(tiny_folder, overlap):
    poison = [tiny.VOCAB_SIZE - 1] * 3
    async with local_cluster(tiny_folder, prefill=0, overlap=overlap) as cluster:
        worker = cluster.workers["decode-0"]
        fail_forward(worker, lambda step_tokens: step_tokens.count(poison[0]) >= len(poison))
        brake = Brake(worker, steps=5)
        neighbour = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=60, **GREEDY))
        await brake.held()
        refused = asyncio.create_task(cluster.client.generate(poison, max_tokens=5))
        await eventually(lambda: len(worker.engine.scheduler.admitted) == 2, "both were in the batch")
        brake.release()
        with pytest.raises(KvrelayError, match=r"decode-0 failed \(.*illegal memory access.*it may be the cause"):
            await refused
        answer = await neighbour
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=60)
        assert answer.report.recoveries and not worker.stepping.done()
        await assert_clean(cluster.client)


@pytest.mark.parametrize("same_gateway", [True, False], ids=["one gateway", "two gateways"])
async def test_a_request_is_not_sent_to_a_worker_whose_slots_are_full(tiny_folder, same_gateway):
    async with local_cluster(tiny_folder, pool_tokens=16_384) as cluster:
        front = cluster if same_gateway else await cluster.add_gateway()
        full, seen = cluster.workers["decode-0"].engine.scheduler, front.service.gateway.workers["decode-0"]
        limit_sequences(cluster.workers["decode-0"], 8)
        full.schedule = lambda: None if len(full.admitted) == 8 else Scheduler.schedule(full)
        long = asyncio.create_task(cluster.client.generate([1], n=8, max_tokens=900, route="local", **GREEDY))
        await eventually(lambda: seen.load_tracker.free_slots == 0, "the slots were reported to be full")
        hello = await front.client.generate("Hello", n=2, max_tokens=4, timeout=30)
        assert hello.report.decode_worker == "prefill-0"
        long.cancel()


async def test_questions_on_one_long_prefix_are_not_predicted_to_wait_for_blocks(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, pool_tokens=4096) as cluster:
        context = await cluster.client.create_context(tiny.prompt(800, "document"))
        client = cluster.service.gateway.workers["decode-0"]
        brake = Brake(cluster.workers["decode-0"])
        asking = [tokens(cluster.client, [seed], context=context.id, max_tokens=3) for seed in range(14)]
        answers = asyncio.gather(*asking)
        await eventually(lambda: client.view([]).decoding == 14, "all were placed")
        assert client.view([]).free_tokens == 4096 - 800 - 14
        brake.release()
        await answers


async def test_steps_go_on_between_the_commands_of_a_burst(tiny_folder, monkeypatch):
    monkeypatch.setattr(connection, "COMMAND_BURST_S", 0)
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        engine, client = cluster.workers["decode-0"].engine, cluster.service.gateway.workers["decode-0"]
        stream = asyncio.create_task(tokens(cluster.client, [1], max_tokens=1000))
        await eventually(lambda: engine.scheduler.admitted, "the stream began")
        [sequence], submit, lengths = engine.scheduler.admitted, engine.submit, []
        engine.submit = lambda *other: lengths.append(sequence.tokens.length) or submit(*other)
        for number in range(40):
            client.send(messages.Lend(Job(str(number), [2], Sampling(1))))
        await eventually(lambda: len(lengths) == 40, "the burst was taken in")
        assert lengths[0] < lengths[-1]
        await stream
