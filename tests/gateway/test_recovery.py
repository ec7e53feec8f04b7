"""Recovery from lost workers, in one process. tests/e2e/test_faults.py kills real worker processes."""

import asyncio
import time

import pytest

from kvrelay import DeadlineExceededError, KvrelayError
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import watchdog
from kvrelay.gateway import worker_client
from kvrelay.worker import connection
from tests.support import tiny
from tests.support.clusters import (
    SPLIT,
    Brake,
    assert_clean,
    eventually,
    local_cluster,
    states,
    tokens,
    until_ready,
    watch_steps,
)
from tests.support.engines import fix_costs, reference

PROMPT = tiny.prompt(20 * B, "recovery")
SAMPLED = {"temperature": 1.5, "seed": 7, "presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return reference(tiny_folder, PROMPT, max_tokens=40)


async def held_mid_stream(cluster, steps=10, **options):
    brake = Brake(cluster.workers["decode-0"], steps)
    request = asyncio.create_task(cluster.client.generate(PROMPT, **{"max_tokens": 40} | SPLIT | options))
    await brake.held()
    return request, brake


def kill(cluster, name, brake):
    cluster.workers[name].close()
    brake.release()


@pytest.mark.parametrize("steps", [0, 10, 38])
async def test_a_sampled_answer_goes_on_from_the_tokens_sent_and_the_kv_cache_that_is_left(cluster, tiny_folder, steps):
    request, brake = await held_mid_stream(cluster, steps, logprobs=1, **SAMPLED)
    kill(cluster, "decode-0", brake)
    answer = await request
    [choice], report = answer.choices, answer.report
    assert choice.token_ids == reference(tiny_folder, PROMPT, max_tokens=40, **SAMPLED)
    assert (len(choice.logprobs), choice.finish_reason) == (40, "length")
    assert (report.recoveries, report.decode_worker, report.tokens.resident) == (1, "prefill-0", len(PROMPT))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.cached_tokens) == (20 * B, 40, 0)
    await assert_clean(cluster.client)


async def test_every_choice_goes_on_and_its_text_is_whole(cluster):
    options = {"n": 3, "max_tokens": 40} | SPLIT | SAMPLED
    request, brake = await held_mid_stream(cluster, **options)
    kill(cluster, "decode-0", brake)
    assert (await request).choices == (await cluster.client.generate(PROMPT, **options)).choices


async def test_a_hung_engine_is_left_although_its_heartbeats_go_on(cluster, expected, monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_S", 1.0)
    request, brake = await held_mid_stream(cluster)
    answer = await request
    assert answer.choices[0].token_ids == expected and "decode-0 stopped making progress" in answer.report.reason
    assert cluster.service.gateway.workers["decode-0"].alive
    assert (await states(cluster.client))["decode-0"] == "unresponsive"
    brake.release()
    await until_ready(cluster.client)
    await assert_clean(cluster.client)


async def test_a_step_that_is_as_long_as_predicted_is_no_hang(cluster, monkeypatch):
    monkeypatch.setattr(watchdog, "HANG_S", 0.5)
    fix_costs(cluster.workers["prefill-0"].engine, step_s=2.0)
    watch_steps(cluster.workers["prefill-0"], lambda _: time.sleep(2))
    answer = await cluster.client.generate(PROMPT[:B], max_tokens=2, **SPLIT)
    assert (answer.report.prefill_worker, answer.report.recoveries) == ("prefill-0", 0)


async def test_a_stall_of_the_gateway_is_not_held_against_its_workers(cluster, monkeypatch):
    monkeypatch.setattr(worker_client, "PING_EVERY_S", 0.1)
    request, brake = await held_mid_stream(cluster)
    time.sleep(2 * worker_client.MAX_UNANSWERED_PINGS * worker_client.PING_EVERY_S)
    brake.release()
    assert (await request).report.recoveries == 0


async def test_with_no_worker_at_all_requests_wait_for_one_up_to_their_deadlines(cluster, expected):
    running, brake = await held_mid_stream(cluster)
    cluster.workers["prefill-0"].close()
    kill(cluster, "decode-0", brake)
    await eventually(lambda: not cluster.service.serving, "both were missed")
    new = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=40))
    with pytest.raises(DeadlineExceededError):
        await cluster.client.generate(PROMPT, timeout=0.3)
    await cluster.start("decode-0")
    assert (await running).choices[0].token_ids == await new == expected
    await assert_clean(cluster.client)


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_one_side_restarts_on_its_address_and_hand_offs_resume(cluster, expected, name, monkeypatch):
    loop, old = asyncio.get_running_loop(), cluster.workers[name].info
    ports, create = [0, old.peer.port, old.control_port], loop.create_server  # the first is for weights
    monkeypatch.setattr(
        loop, "create_server", lambda protocol, host, _, **tls: create(protocol, host, ports.pop(0), **tls)
    )
    await tokens(cluster.client, PROMPT[:B], max_tokens=2, **SPLIT)
    cluster.workers[name].close()
    await eventually(lambda: cluster.service.missing(), "it was missed")
    assert name in (await cluster.client.status()).missing[0]
    assert (await cluster.start(name)).info.peer.port == old.peer.port
    await until_ready(cluster.client)
    answer = await cluster.client.generate(PROMPT, max_tokens=40, **SPLIT)
    assert answer.choices[0].token_ids == expected and answer.report.tokens.computed == 0


@pytest.mark.slow
@pytest.mark.parametrize("tries", [1, 3])
async def test_a_request_that_kills_workers_is_failed_and_its_neighbour_is_not(tiny_folder, tries):
    poison, deaths = [66] * 9, asyncio.Queue()

    def make_mortal(worker):
        loop = asyncio.get_running_loop()

        def die_of_poison(step):
            poisoned = {s.job.id for s in worker.engine.scheduler.sequences if s.job.prompt[:9] == poison}
            if any(part.job in poisoned for part in step.sequences):
                loop.call_soon_threadsafe(lambda: (worker.close(), deaths.put_nowait(worker.name)))
                time.sleep(0.2)
            time.sleep(0.002)

        watch_steps(worker, die_of_poison)

    async def restart_for_ever():
        while True:
            make_mortal(await cluster.start(await deaths.get()))

    async with local_cluster(tiny_folder, prefill=0) as cluster:
        make_mortal(cluster.workers["decode-0"])
        restarting = asyncio.create_task(restart_for_ever())
        neighbour = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=600, **SPLIT | {"route": "auto"}))
        await eventually(lambda: cluster.workers["decode-0"].engine.cache.pool.held, "the neighbour began")
        for _ in range(tries):
            with pytest.raises(KvrelayError, match=r"it may be the cause.*request \w{24}"):
                await cluster.client.generate(poison, max_tokens=5)
        answer = await neighbour
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=600)
        assert 2 * tries <= answer.report.recoveries <= 4 * tries
        await assert_clean(cluster.client)
        restarting.cancel()


async def test_suspects_wait_for_a_worker_side_by_side_and_not_in_turn(cluster, monkeypatch):
    monkeypatch.setattr("kvrelay.gateway.request_runner.TRIAL_SUSPICION", 1)
    brakes = [Brake(worker) for worker in cluster.workers.values()]
    asked = [asyncio.create_task(cluster.client.generate([n], max_tokens=5, route="local")) for n in range(3)]
    await eventually(lambda: len(cluster.workers["decode-0"].engine.scheduler.admitted) == 3, "all three began")
    for name in sorted(cluster.workers, reverse=True):
        cluster.workers[name].close()
        await eventually(lambda name=name: not cluster.service.gateway.workers[name].alive, "it was missed")
    metric = cluster.service.gateway.metrics.registry.get_sample_value
    await eventually(lambda: metric("kvrelay_recoveries_total", {"cause": "lost"}) == 3, "all moved")
    assert not cluster.service.gateway.suspect_lock.locked()
    for brake in brakes:
        brake.release()
    await cluster.start("decode-0")
    assert [answer.report.recoveries for answer in await asyncio.gather(*asked)] == [1, 1, 1]


async def test_a_worker_frees_what_a_silent_gateway_held(cluster, monkeypatch):
    request, brake = await held_mid_stream(cluster, max_tokens=700)
    monkeypatch.setattr(connection, "SILENT_GATEWAY_S", 1.0)
    decode, client = cluster.workers["decode-0"], cluster.service.gateway.workers["decode-0"]
    await cluster.client.status()
    monkeypatch.setattr(worker_client.WorkerClient, "send", lambda *_: None)
    await eventually(lambda: client.state == "dead", "the worker closed the connection")
    brake.release()
    await eventually(lambda: not decode.engine.cache.pool.held, "its blocks were freed")
    assert decode.engine.cache.pool.idle < 30
    request.cancel()
