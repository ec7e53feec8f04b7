"""Restores, driven only by progress reports and a clock that the test moves."""

from dataclasses import replace

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import events
from kvrelay.engine.load import receiver_load
from kvrelay.engine.restore import STALL_S
from kvrelay.engine.sequence import State
from kvrelay.protocol.job import Fetched, Settled
from kvrelay.routing.costs import LinkCosts
from tests.support.scheduling import COSTS, SIZES, FakeWorker, answer, prompt

PROMPT = prompt(12 * B + 5, 0)
CHEAP_STEPS = COSTS._replace(step_s=1e-4)


def restoring(worker, **fields):
    worker.reserve("job", PROMPT, 4, **fields)
    worker.restore("job")
    return worker


def test_a_hand_off_over_a_fast_link_computes_nothing_twice():
    worker = restoring(FakeWorker())
    worker.resume("job")
    assert worker.step() is None
    worker.deliver_all()
    assert [worker.step() for _ in range(4)] == [{"job": 1}] * 3 + [None]
    assert (worker.answers["job"], worker.events_of(Fetched)[0].kv) == (answer(PROMPT, 4), len(PROMPT))


def test_a_link_as_fast_as_recomputing_meets_it_near_the_middle():
    worker = FakeWorker(costs=CHEAP_STEPS)
    worker.link = LinkCosts(1e-4, COSTS.token_s / SIZES.kv)
    restoring(worker)
    while worker.restoring:
        worker.now += 2 * B * COSTS.token_s
        worker.step()
        if worker.fetches:
            worker.arrive(worker.fetches[0])
    [fetched] = worker.events_of(Fetched)
    assert 0.35 < fetched.kv / len(PROMPT) < 0.65
    assert min(fetch.start for fetch in worker.events_of(events.Fetch)) >= 4 * B


def test_hidden_states_are_projected_in_a_step():
    worker = FakeWorker()
    worker.reserve("job", PROMPT, 4, restore_method="hidden")
    worker.restore("job", hidden=len(PROMPT))
    worker.resume("job")
    worker.deliver_all()
    assert worker.schedule().work.projected == len(PROMPT)
    worker.complete()
    worker.finish()
    assert worker.answers["job"] == answer(PROMPT, 4)


@pytest.mark.parametrize("fault", ["broken", "silent"])
def test_what_a_failed_link_has_not_brought_is_recomputed(fault):
    worker = restoring(FakeWorker(), restore_method="kv")
    worker.resume("job")
    worker.arrive(arrived := worker.fetches[0])
    worker.now += STALL_S + 1 if fault == "silent" else 0
    worker.report("job", problem="it broke" if fault == "broken" else None)
    assert not worker.fetches
    worker.finish()
    [fetched] = worker.events_of(Fetched)
    assert fetched.problem == {"broken": "it broke", "silent": "nothing arrived for 5 s"}[fault]
    assert bool(worker.events_of(events.CloseLink)) == (fault == "silent")
    assert (worker.answers["job"], fetched.kv) == (answer(PROMPT, 4), arrived.end - arrived.start)


def test_a_source_that_is_still_computing_is_not_taken_for_silent():
    worker = FakeWorker()
    worker.reserve("job", PROMPT, 4, restore_method="kv")
    worker.restore("job", ready=0, ready_in_s=60)
    worker.now += 2 * STALL_S
    worker.report("job")
    assert sum(fetch.end - fetch.start for fetch in worker.fetches) == len(PROMPT)


def test_fetches_are_withdrawn_before_their_blocks_go_to_another_job():
    worker = restoring(FakeWorker(14))
    worker.reserve("next", prompt(10 * B, 1))
    worker.events.clear()
    worker.command("cancel", "job")
    kinds = [type(event).__name__ for event in worker.events]
    assert kinds[0] == "Withdraw" and kinds[-4:] == ["CloseRestore", "Ended", "Freed", "Reserved"]
    assert not worker.fetches


@pytest.mark.parametrize(("codec", "cached_blocks"), [("exact", 12), ("int8", 0)])
def test_only_an_exact_copy_enters_the_prefix_cache(codec, cached_blocks):
    worker = restoring(FakeWorker(), codec=codec)
    worker.command("settle", "job")
    worker.deliver_all()
    assert (len(worker.events_of(Settled)), worker.cache.pool.held, worker.cache.pool.idle) == (1, 0, cached_blocks)


def test_a_prompt_loads_what_a_tier_holds_and_computes_the_rest():
    worker = FakeWorker(tier=True)
    worker.submit("first", PROMPT)
    worker.finish()
    while worker.offloads:
        worker.finish_offload()
    worker.cache.evict_idle()
    worker.submit("second", PROMPT)
    worker.deliver_all()
    assert worker.step() == {"second": 5}
    assert [load.kv for load in worker.stats["second"].loads] == [12 * B]


@pytest.mark.parametrize("snapshot_arrives", [True, False])
def test_a_recurrent_models_blocks_count_only_with_their_snapshot(snapshot_arrives):
    worker = restoring(FakeWorker(sizes=replace(SIZES, snapshot=100), snapshot_slots=4))
    worker.resume("job")
    while worker.fetches[0].form != "snapshot":
        worker.arrive(worker.fetches[0])
    if snapshot_arrives:
        worker.deliver_all()
    else:
        worker.report("job", problem="it broke")
    assert worker.sequence("job").computed == (len(PROMPT) if snapshot_arrives else 0)
    worker.finish()
    assert worker.answers["job"] == answer(PROMPT, 4)


def test_a_recurrent_reservation_with_a_cached_prefix_can_fall_back_to_it_from_a_snapshot_that_is_half_written():
    worker = FakeWorker(sizes=replace(SIZES, snapshot=100), snapshot_slots=4)
    worker.submit("earlier", PROMPT[: 2 * B + 1])
    worker.finish()
    worker.reserve("job", PROMPT, 4)
    worker.restore("job")
    while worker.fetches[0].form != "snapshot":
        worker.arrive(worker.fetches[0])
    worker.command("resume", "job", None)
    worker.finish()
    assert (worker.stats["job"].resident, worker.answers["job"]) == (2 * B, answer(PROMPT, 4))


@pytest.mark.parametrize(("earlier", "expected"), [(0, {"job": B, "long": B}), (3, {"earlier": 3})])
def test_a_restore_leaves_its_spare_budget_to_a_long_prompt_and_waits_for_one_that_is_ending(earlier, expected):
    worker = FakeWorker()
    if earlier:
        worker.submit("earlier", prompt(earlier, "earlier"))
    worker.reserve("job", prompt(B, "job"), restore_method="recompute")
    worker.restore("job")
    worker.submit("long", prompt(9 * B, "long"))
    assert worker.step() == expected


def delayed_by(worker, name):
    scheduler = worker.scheduler
    return receiver_load(worker.sequence(name), scheduler.admitted, scheduler.waiting, COSTS, None, 0.0).delayed


def test_streams_and_later_prompts_are_delayed_by_a_restore_but_background_jobs_do_not_count():
    worker = FakeWorker()
    worker.submit("stream", [1, 2, 3], 50)
    worker.step()
    worker.submit("earlier", prompt(B, "earlier"))
    worker.reserve("job", prompt(B, "job"))
    assert delayed_by(worker, "job") == 1
    worker.submit("later", prompt(B, "later"))
    worker.submit("background", prompt(B, "background"), background=True)
    assert delayed_by(worker, "job") == 2


def test_prompts_that_wait_for_a_restores_blocks_are_not_delayed_by_its_computing():
    worker = FakeWorker()
    worker.reserve("job", prompt(39 * B, "job"))
    worker.submit("blocked", prompt(2 * B, "later"))
    assert (worker.sequence("blocked").state, delayed_by(worker, "job")) == (State.WAITING, 0)
