"""Who gets blocks when: the queue, the prefix cache, preemption and cancellation."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.sequence import Purpose, State
from kvrelay.protocol.job import CacheSalt, Failed, Fork, Reserved
from tests.support.scheduling import FakeWorker, answer, prompt


def test_the_next_turn_reuses_generated_tokens_but_another_tenant_does_not():
    worker, first = FakeWorker(), prompt(B + 3, 2)
    second = [*first, *answer(first, 2 * B), 7, 8]
    for name, tokens, count, tenant in [
        ("first", first, 2 * B, ""),
        ("next", second, 5, ""),
        ("other", second, 1, "x"),
    ]:
        worker.submit(name, tokens, count, tenant=tenant)
        worker.finish()
    assert (worker.stats["next"].cached, worker.stats["next"].resident) == (3 * B, 3 * B)
    assert worker.stats["other"].resident == 0


def test_a_queued_prompt_reuses_blocks_that_were_filled_while_it_waited_but_does_not_call_them_cached():
    worker = FakeWorker()
    worker.submit("first", prompt(8 * B, 3))
    worker.submit("second", prompt(8 * B, 3))
    worker.finish()
    assert (worker.stats["second"].resident, worker.stats["second"].cached) == (7 * B, 0)


def test_a_fork_copies_the_block_where_two_prompts_part_and_pins_it_until_then():
    worker, earlier = FakeWorker(4), prompt(2 * B + 1, 0)
    worker.submit("earlier", earlier)
    worker.finish()
    worker.submit("fork", [*earlier[: B + 5], 1, 2], fork=Fork(1, earlier[B : 2 * B]))
    assert worker.cache.pool.held == 3
    assert worker.step() == {"fork": 2}
    assert (worker.stats["fork"].resident, worker.cache.pool.held) == (B + 5, 0)


@pytest.mark.parametrize(("salt", "resident"), [("a", B + 5), ("b", B), (None, B)])
def test_a_fork_copies_a_salted_block_only_under_the_same_salt(salt, resident):
    worker, earlier = FakeWorker(), prompt(2 * B + 1, 0)
    worker.submit("earlier", earlier, cache_salt=CacheSalt("a", 1))
    worker.finish()
    fields = {"fork": Fork(1, earlier[B : 2 * B]), "cache_salt": salt and CacheSalt(salt, 1)}
    worker.submit("fork", [*earlier[: B + 5], 1, 2], **fields)
    worker.finish()
    assert worker.stats["fork"].resident == resident


def test_blocks_in_a_step_are_not_given_away_by_a_cancellation():
    worker = FakeWorker()
    worker.submit("job", prompt(B, 4), 5)
    worker.schedule()
    worker.command("cancel", "job")
    worker.command("cancel", "job")
    assert worker.cache.pool.held == 1
    worker.complete()
    assert (worker.cache.pool.held, worker.answers) == (0, {})


def test_a_job_id_that_is_in_use_is_refused():
    worker = FakeWorker()
    worker.submit("job", [1])
    with pytest.raises(ValueError, match="job job has been submitted already"):
        worker.submit("job", [1])


def test_the_youngest_stream_is_preempted_and_ends_with_the_same_answer():
    worker, prompts = FakeWorker(6), {name: prompt(B, name) for name in ("old", "young")}
    for name, tokens in prompts.items():
        worker.submit(name, tokens, 4 * B)
    while not worker.scheduler.waiting:
        worker.step()
    assert [sequence.job.id for sequence in worker.scheduler.waiting] == ["young"]
    worker.finish()
    assert worker.answers == {name: answer(tokens, 4 * B) for name, tokens in prompts.items()}


def test_a_background_job_is_preempted_for_a_request_that_does_not_fit():
    worker = FakeWorker(8)
    worker.submit("background", prompt(5 * B, 0), 9, background=True)
    worker.step()
    worker.submit("request", prompt(5 * B, 1))
    assert worker.step() == {"request": 2 * B}
    assert worker.sequence("background").state is State.WAITING


def test_no_more_sequences_than_the_limit_hold_blocks():
    worker = FakeWorker(config=SchedulerConfig(max_sequences=2))
    for name in "abc":
        worker.submit(name, [1], 2)
    assert ["".join(worker.step()) for _ in range(3)] == ["ab", "ab", "c"]


def test_reservations_that_wait_for_a_busy_prefill_worker_do_not_squeeze_out_a_stream():
    worker = FakeWorker()
    worker.submit("stream", [1], 18 * B)
    for number in range(5):
        worker.reserve(f"queued-{number}", prompt(8 * B, number))
    worker.finish()
    assert len(worker.answers["stream"]) == 18 * B


def test_a_reservation_leaves_the_blocks_that_prompts_ahead_of_it_need():
    worker = FakeWorker()
    worker.submit("running", prompt(8 * B, "running"))
    worker.submit("queued", prompt(20 * B, "queued"))
    worker.reserve("reservation", prompt(25 * B, "later"))
    worker.finish()
    assert (len(worker.answers["queued"]), worker.sequence("reservation").state) == (1, State.HOLDING)


def test_a_reservation_that_awaits_a_hand_offs_prefix_is_admitted_without_waiting_for_a_step():
    worker, shared = FakeWorker(), prompt(4 * B + 1, "shared")
    worker.reserve("first", shared)
    worker.restore("first")
    worker.reserve("second", shared + prompt(B, "more"))
    worker.deliver_all()
    assert worker.events_of(Reserved) == [Reserved("first", 0)]
    worker.resume("first")
    assert worker.events_of(Reserved)[1:] == [Reserved("second", 4 * B)]


def test_an_offer_that_waits_behind_a_reservation_is_refused():
    worker = FakeWorker()
    worker.reserve("reservation", prompt(30 * B, 0))
    worker.submit("offer", prompt(20 * B, 1), 2, Purpose.OFFER)
    worker.step()
    assert worker.events_of(Failed) == [Failed("offer", "its blocks are reserved for hand-offs that it receives")]


def test_a_job_that_could_never_fit_fails_at_once_and_one_that_just_fits_runs():
    worker = FakeWorker()
    worker.submit("too long", prompt(39 * B, 5), B + 2)
    assert worker.events_of(Failed) == [
        Failed("too long", f"it needs {40 * B + 1} tokens of a pool that holds {40 * B}")
    ]
    worker.submit("fits", prompt(39 * B, 5), B + 1)
    worker.finish()
    assert len(worker.answers["fits"]) == B + 1


def test_tenants_take_turns_in_the_queue_and_each_keeps_its_own_order():
    worker = FakeWorker()
    for name in ("a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1", "c0"):
        worker.submit(name, prompt(2 * B, name), tenant=name[0])
    worker.finish()
    assert list(worker.answers) == ["a0", "b0", "c0", "a1", "b1", "a2", "a3", "a4", "a5"]


def test_a_tenant_is_not_charged_for_requests_that_it_cancelled_in_the_queue():
    worker = FakeWorker()
    for name in [f"b{number}" for number in range(6)] + [f"a{number}" for number in range(9)]:
        worker.submit(name, prompt(2 * B, name), tenant=name[0])
    for number in range(8):
        worker.command("cancel", f"a{number}")
    worker.submit("a9", prompt(2 * B, "a9"), tenant="a")
    worker.finish()
    assert list(worker.answers)[:4] == ["b0", "a8", "b1", "a9"]
