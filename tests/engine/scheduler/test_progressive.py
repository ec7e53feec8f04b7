"""A progressive restore's order of events. The fake worker fails any step that reads lossy blocks unannounced."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.sequence import Purpose, State
from kvrelay.protocol.job import BecameExact, Failed, Fetched
from tests.support.scheduling import COSTS, FakeWorker, KnowingDrafter, answer, prompt

PROMPT = prompt(6 * B + 1, 0)


def decoding_on_coarse_blocks(max_tokens=4 * B, **options):
    worker = FakeWorker(**options)
    worker.reserve("a", PROMPT, max_tokens, codec="progressive", restore_method="kv")
    worker.restore("a")
    worker.resume("a")
    deliver(worker, "a")
    assert worker.lossy_jobs == {"a"} and {fetch.encoding for fetch in worker.fetches} == {"residual"}
    return worker


def deliver(worker, job):
    while fetch := next((fetch for fetch in worker.fetches if fetch.job == job), None):
        worker.arrive(fetch)


def cached_blocks(worker):
    return len(worker.cache.pool.cached_keys())


@pytest.mark.parametrize("drafter", [None, KnowingDrafter()])
@pytest.mark.parametrize("overlap", [False, True])
def test_what_was_computed_on_coarse_blocks_is_recomputed_before_it_is_shared(overlap, drafter):
    costs = COSTS._replace(stream_s=1e-5)
    worker = decoding_on_coarse_blocks(config=SchedulerConfig(overlap=overlap), drafter=drafter, costs=costs)
    while len(worker.answers["a"]) < B + 2:
        worker.step()
    assert not cached_blocks(worker)
    worker.schedule()
    worker.deliver_all()
    assert worker.schedule() is None and worker.lossy_jobs
    worker.complete()
    assert cached_blocks(worker) == 6 and worker.schedule().sequences[0].start == 6 * B
    assert not worker.lossy_jobs
    worker.complete()
    worker.finish()
    assert worker.answers["a"] == answer(PROMPT, 4 * B) and cached_blocks(worker) == 10 and not worker.cache.pool.held


def test_a_short_answers_residual_still_leaves_the_prefix_cached():
    worker = decoding_on_coarse_blocks(max_tokens=2)
    worker.finish()
    assert len(worker.answers["a"]) == 2 and not cached_blocks(worker)
    worker.deliver_all()
    assert cached_blocks(worker) == 6 and not worker.cache.pool.held


@pytest.mark.parametrize("fault", ["broken", "starved", "purged"])
def test_without_its_residual_an_answer_ends_lossy_and_shares_nothing(fault):
    worker = decoding_on_coarse_blocks()
    if fault == "purged":
        worker.command("stop_sharing", {worker.sequence("a").tokens.keys[0]})
        worker.deliver_all()
    else:
        worker.arrive(worker.fetches[0])
        worker.now += 11 * (fault == "starved")
        worker.report("a-residual", problem="it broke" if fault == "broken" else None)
        assert worker.events_of(Fetched)[-1].problem and not worker.fetches
    worker.finish()
    assert worker.answers["a"] == answer(PROMPT, 4 * B) and bool(worker.lossy_jobs) == (fault != "purged")
    assert not (cached_blocks(worker) or worker.cache.pool.held)


def test_only_a_progressive_job_waits_for_the_residual_and_none_waits_for_its_slot():
    worker = decoding_on_coarse_blocks(config=SchedulerConfig(max_sequences=2))
    worker.submit("sibling", PROMPT, 2, codec="progressive")
    worker.submit("exact", PROMPT, 2)
    assert (worker.sequence("sibling").state, worker.sequence("exact").state) == (State.WAITING, State.PREFILLING)
    worker.command("cancel", "exact")
    worker.deliver_all()
    worker.finish()
    assert worker.stats["sibling"].resident == 6 * B


def test_a_residual_gives_up_its_blocks_to_a_job_that_needs_them():
    worker = decoding_on_coarse_blocks(max_tokens=2, blocks=10)
    worker.finish()
    worker.submit("b", prompt(8 * B, 1), 2)
    assert [failed.job for failed in worker.events_of(Failed)] == ["a-residual"] and not worker.fetches
    worker.finish()
    assert len(worker.answers["b"]) == 2 and not worker.cache.pool.held


def test_a_source_gives_up_an_offer_that_only_a_residual_reads():
    worker = FakeWorker(blocks=10)
    worker.submit("a", PROMPT, 2, Purpose.OFFER)
    worker.finish()
    worker.submit("b", prompt(8 * B, 1), 2)
    assert worker.step() is None
    worker.command("hold_while_idle", "a")
    worker.finish()
    assert len(worker.answers["b"]) == 2 and not worker.exports


def test_a_preempted_job_comes_back_exact():
    worker = FakeWorker(blocks=12)
    worker.submit("older", prompt(3 * B, 1), 5 * B)
    worker.step()
    worker.reserve("a", PROMPT, 5 * B, codec="progressive", restore_method="kv")
    worker.restore("a")
    worker.resume("a")
    deliver(worker, "a")
    worker.finish()
    assert worker.events_of(BecameExact) and worker.answers["a"] == answer(PROMPT, 5 * B)
    assert not (worker.fetches or worker.cache.pool.held)


def test_a_residual_asks_for_nothing_while_another_restore_waits_for_its_link():
    worker = decoding_on_coarse_blocks()
    worker.link = worker.link._replace(byte_s=1e-5)
    worker.command("cancel", "a-residual")
    for name, codec in (("b", "progressive"), ("c", "exact")):
        worker.reserve(name, prompt(6 * B + 1, name), codec=codec, restore_method="kv")
        worker.restore(name)
    deliver(worker, "b")
    assert {fetch.job for fetch in worker.fetches} == {"c"}
    deliver(worker, "c")
    worker.report("b-residual")
    assert {fetch.job for fetch in worker.fetches} == {"b-residual"}


def test_blocks_that_were_recomputed_behind_coarse_ones_are_recomputed_again():
    worker = FakeWorker(costs=COSTS._replace(step_s=1e-3))
    worker.reserve("a", PROMPT, 4, codec="progressive")
    worker.restore("a", ready=0)
    worker.resume("a")
    worker.arrive(worker.fetches[0])
    worker.link = worker.link._replace(byte_s=1.0)
    while "a" in worker.restoring:
        worker.report("a")
        worker.step()
    worker.deliver_all()
    assert cached_blocks(worker) == 2 and worker.schedule().sequences[0].start == 2 * B


def test_coarse_blocks_that_arrive_after_the_source_was_given_up_are_reported():
    worker = FakeWorker(costs=COSTS._replace(step_s=1e-3))
    worker.reserve("a", PROMPT, 4, codec="progressive")
    worker.restore("a", ready=0)
    worker.resume("a")
    first = min(worker.fetches, key=lambda fetch: fetch.start)
    worker.writing.add(first)
    worker.command("pin", first.blocks.kv[: first.indices.stop])
    worker.link = worker.link._replace(byte_s=1.0)
    worker.report("a")
    assert worker.sequence("a").restore.to_replace
    worker.report("a", problem="it broke")
    worker.arrive(next(fetch for fetch in worker.fetches if fetch.encoding == "coarse"))
    worker.now += 0.5
    while "a" in worker.restoring:
        worker.report("a")
        worker.step()
    assert worker.lossy_jobs == {"a"}
