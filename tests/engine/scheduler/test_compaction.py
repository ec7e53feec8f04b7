"""How the scheduler builds, shares and restores the segments of a compacted context."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Offered, Progress
from kvrelay.routing.costs import LinkCosts
from tests.support.scheduling import FakeWorker, answer, prompt

RECIPE = Recipe("context", (Segment(0, 200, 2), Segment(200, 400, 3)), prompt(400, "context"))
SLOTS = [0] * RECIPE.slots + prompt(20, "question")


def run_counting_work(worker):
    """Return the units of compaction that each segment took."""
    work = [0, 0]
    while step := worker.schedule():
        for chunk in filter(None, (part.compaction for part in step.sequences)):
            assert chunk.end - chunk.start <= 2 * B
            work[chunk.index] += chunk.end - chunk.start
        worker.complete()
    return work


def worker_with_context(**options):
    worker = FakeWorker(**options)
    worker.submit("first", SLOTS, recipe=RECIPE)
    worker.finish()
    return worker


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_arrive_together_build_each_segment_once_in_bounded_steps(overlap):
    worker = FakeWorker(config=SchedulerConfig(overlap=overlap))
    for name in "abc":
        worker.submit(name, SLOTS, 3, recipe=RECIPE)
    assert run_counting_work(worker) == [segment.work for segment in RECIPE.segments]
    assert worker.answers == dict.fromkeys("abc", answer(SLOTS, 3))


def test_progress_counts_the_contexts_tokens():
    worker = FakeWorker()
    worker.submit("a", SLOTS, recipe=RECIPE, reports_progress=True)
    worker.finish()
    done = [event.tokens for event in worker.events_of(Progress)]
    assert done == sorted(done)
    assert {200, 400} < set(done)
    assert worker.stats["a"].compacted_tokens == 400


@pytest.mark.parametrize("background", [False, True])
def test_a_live_prompt_goes_before_a_compaction(background):
    worker = FakeWorker()
    worker.submit("context", SLOTS, recipe=RECIPE, background=background)
    worker.step()
    worker.submit("live", prompt(3 * B, "live"))
    assert [worker.step(), worker.step()] == [{"live": 2 * B}, {"live": B}]


@pytest.mark.parametrize("overlap", [False, True])
def test_one_segment_is_built_at_a_time_and_only_a_background_job_loses_its_work(overlap):
    worker = FakeWorker(config=SchedulerConfig(overlap=overlap))
    for priority, name in enumerate(["background", "live", "urgent"]):
        recipe = Recipe(name, RECIPE.segments, RECIPE.tokens)
        worker.submit(name, SLOTS, recipe=recipe, background=not priority, priority=-priority)
        worker.step()
    first, second = (segment.work for segment in RECIPE.segments)
    assert run_counting_work(worker) == [3 * first - 2 * 2 * B, 3 * second]


def test_no_other_request_finds_a_contexts_blocks():
    worker = worker_with_context()
    worker.submit("exact", SLOTS)
    worker.submit("namesake", SLOTS, recipe=Recipe("other", RECIPE.segments, RECIPE.tokens))
    worker.finish()
    assert worker.stats["exact"].resident == worker.stats["namesake"].resident == 0


def test_a_segment_that_has_lost_a_block_is_built_again_whole():
    worker = worker_with_context(blocks=8)
    worker.submit("evicting", prompt(4 * B - 1, "other"))
    worker.finish()
    worker.submit("again", SLOTS, recipe=RECIPE)
    assert run_counting_work(worker) == [0, RECIPE.segments[1].work]
    assert worker.stats["again"].resident == 2 * B


def test_a_preempted_compaction_keeps_its_finished_segments():
    worker = FakeWorker(blocks=10)
    worker.submit("context", SLOTS, recipe=RECIPE, background=True)
    while not (worker.sequence("context").computed and worker.sequence("context").compacted):
        worker.step()
    worker.submit("live", prompt(5 * B, "live"))
    assert run_counting_work(worker) == [0, RECIPE.segments[1].work]
    assert worker.answers["context"] == answer(SLOTS, 1)


def test_an_offer_predicts_the_time_to_build_what_it_lacks():
    cold, warm = FakeWorker(), worker_with_context()
    for worker in (cold, warm):
        worker.submit("offer", SLOTS, 2, Purpose.OFFER, recipe=RECIPE)
    assert cold.events_of(Offered)[0].ready_in_s > 20 * warm.events_of(Offered)[0].ready_in_s


@pytest.mark.parametrize(("byte_s", "fails", "builds"), [(1e-5, False, False), (1e-5, True, True), (1.0, False, True)])
def test_a_restore_fetches_every_segment_or_builds_them(byte_s, fails, builds):
    worker = FakeWorker()
    worker.link = LinkCosts(1e-4, byte_s)
    worker.reserve("a", SLOTS, recipe=RECIPE)
    worker.restore("a")
    if fails:
        worker.arrive(worker.fetches[0])
        worker.report("a", problem="it died")
    assert worker.step() is None
    worker.deliver_all()
    worker.resume("a")
    assert run_counting_work(worker) == [builds * segment.work for segment in RECIPE.segments]
    assert worker.answers["a"] == answer(SLOTS, 2)
