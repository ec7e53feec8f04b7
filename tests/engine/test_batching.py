import random
from types import SimpleNamespace

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose, State, Work
from kvrelay.engine.turns import over_allowance
from kvrelay.protocol.job import Failed, Job, Sampling
from kvrelay.routing.chunks import TENANT_PAUSE_S
from kvrelay.routing.costs import ComputeCosts
from tests.support import tiny
from tests.support.engines import finish, load, reference, run, submit, tokens_of


@pytest.fixture
def engine(tiny_folder):
    return Engine(load(tiny_folder), 40 * B, chunk_tokens=2 * B)


def test_a_running_stream_gets_a_token_at_every_step_of_a_long_prompt(engine):
    _, running = submit(engine, [1, 2, 3], max_tokens=50)
    engine.step()
    _, newcomer = submit(engine, tiny.prompt(10 * B, 1), max_tokens=1)
    for steps in range(1, 6):
        assert not newcomer
        engine.step()
        assert len(running) == 1 + steps
    assert len(newcomer) == 1


def test_a_prompt_that_is_ending_shares_its_step_only_with_others_that_end(engine):
    short, tiny_one, long = (submit(engine, tiny.prompt(n, n), max_tokens=1)[0] for n in (B, 3, 3 * B))
    step = engine.batcher.plan(lambda: 2 * B)
    assert [work.sequence for work in step] == [short, tiny_one]
    engine.batcher.commit(step, engine.runner.run(step))
    assert [(work.sequence, work.end) for work in engine.batcher.plan(lambda: 2 * B)] == [(long, 2 * B)]


def submit_yielding(engine, tokens):
    events, job = [], Job("long", tiny.prompt(tokens, 0), Sampling(max_tokens=50), yields=True)
    engine.submit(sequence := engine.sequence(job, Purpose.GENERATE, events.append))
    return sequence, events


def test_a_prompt_that_yields_is_passed_by_four_times_its_length_and_no_more(engine):
    _, events = submit_yielding(engine, 4 * B)
    others = [submit(engine, tiny.prompt(2 * B, seed), max_tokens=1)[1] for seed in range(1, 15)]
    while not events:
        engine.step()
    assert sum(map(len, others)) == 8


def test_a_prompt_yields_nothing_to_streams_or_batches_and_nothing_after_its_first_token(engine):
    submit(engine, [1, 2, 3], max_tokens=50)
    engine.step()
    batch = Job("batch", tiny.prompt(4 * B, 1), Sampling(max_tokens=1), background=True)
    engine.submit(engine.sequence(batch, Purpose.GENERATE, lambda _: None))
    sequence, events = submit_yielding(engine, 4 * B)
    for _ in range(2):
        engine.step()
    assert (len(events), sequence.rank) == (1, 0)


def test_streams_and_later_prompts_are_held_up_by_a_restore_but_background_jobs_are_not(engine):
    submit(engine, [1, 2, 3], max_tokens=50)
    engine.step()
    submit(engine, tiny.prompt(B, "earlier"), max_tokens=1)
    restoring = engine.sequence(Job("r", tiny.prompt(B, "r"), Sampling(max_tokens=2)), Purpose.RECEIVE, print)
    engine.submit(restoring)
    assert engine.batcher.held_up_by(restoring) == 1
    submit(engine, tiny.prompt(B, "later"), max_tokens=1)
    background = Job("b", tiny.prompt(B, "b"), Sampling(max_tokens=1), background=True)
    engine.submit(engine.sequence(background, Purpose.GENERATE, print))
    assert engine.batcher.held_up_by(restoring) == 2


def test_prompts_that_wait_for_a_restores_blocks_are_not_held_up_by_its_computing(engine):
    restoring = engine.sequence(Job("r", tiny.prompt(39 * B, "r"), Sampling(max_tokens=2)), Purpose.RECEIVE, print)
    engine.submit(restoring)
    blocked, _ = submit(engine, tiny.prompt(2 * B, "later"), max_tokens=1)
    assert (blocked.state, engine.batcher.held_up_by(restoring)) == (State.WAITING, 0)


@pytest.mark.parametrize(("earlier", "expected"), [(0, [B, B]), (3, [3])])
def test_a_restore_leaves_its_spare_allowance_to_a_long_prompt_and_waits_for_an_ending_one(engine, earlier, expected):
    if earlier:
        submit(engine, tiny.prompt(earlier, "earlier"), max_tokens=1)
    restoring = engine.sequence(Job("r", tiny.prompt(9 * B, "r"), Sampling(max_tokens=2)), Purpose.RECEIVE, print)
    engine.submit(restoring)
    restoring.restorer = SimpleNamespace(take_work=lambda budget: Work(restoring, 0, B) if budget >= B else None)
    submit(engine, tiny.prompt(9 * B, "long"), max_tokens=1)
    assert [work.end - work.start for work in engine.batcher.plan(lambda: 2 * B)] == expected


def test_the_next_turn_reuses_generated_tokens(engine, tiny_folder):
    first = tiny.prompt(B + 3, 2)
    second = [*first, *tokens_of(run(engine, first, max_tokens=2 * B)), 7, 8]
    events = run(engine, second, max_tokens=5)
    assert (events[0].stats.cached, events[0].stats.resident) == (3 * B, 3 * B)
    assert tokens_of(events) == reference(tiny_folder, second, max_tokens=5)
    assert run(engine, second, max_tokens=1, tenant="another")[0].stats.resident == 0


def test_a_queued_prompt_reuses_state_made_while_it_waited_but_does_not_call_it_cached(engine):
    prompt = tiny.prompt(8 * B, 3)
    submit(engine, prompt, max_tokens=1)
    stats = run(engine, prompt, max_tokens=1)[0].stats
    assert (stats.resident, stats.cached) == (7 * B, 0)


def test_blocks_in_a_running_step_are_not_given_away_by_a_cancellation(engine):
    sequence, events = submit(engine, tiny.prompt(B, 4), max_tokens=5)
    step = engine.batcher.plan(lambda: B)
    engine.release(sequence)
    engine.release(sequence)
    assert engine.pool.held == 1
    engine.batcher.commit(step, engine.runner.run(step))
    assert (engine.pool.held, events) == (0, [])


def test_reservations_queued_behind_a_busy_prefill_worker_do_not_squeeze_out_a_stream(engine):
    _, events = submit(engine, [1], max_tokens=18 * B)
    for number in range(5):
        job = Job(f"queued-{number}", tiny.prompt(8 * B, number), Sampling(max_tokens=2))
        engine.submit(engine.sequence(job, Purpose.RECEIVE, print))
    finish(engine)
    assert len(events) == 18 * B


def test_a_job_that_could_never_fit_fails_at_once_and_one_that_just_fits_runs(engine):
    [failure] = run(engine, tiny.prompt(39 * B, 5), max_tokens=B + 2)
    assert failure == Failed("job", f"it needs {40 * B + 1} tokens of a pool that holds {40 * B}")
    assert len(run(engine, tiny.prompt(39 * B, 5), max_tokens=B + 1)) == B + 1


def test_a_failed_step_fails_its_jobs_and_the_engine_goes_on(engine):
    [failure] = run(engine, [10**6], max_tokens=3)
    assert isinstance(failure, Failed) and engine.pool.held == 0
    assert len(tokens_of(run(engine, [1], max_tokens=3))) == 3


@pytest.mark.parametrize("seed", range(4))
def test_arrivals_cancellations_and_preemptions_never_change_an_answer(tiny_folder, seed):
    chance = random.Random(seed)
    engine = Engine(load(tiny_folder), 10 * B, chunk_tokens=24)
    jobs, cancelled, preempted = [], set(), set()
    while len(jobs) < 25 or engine.batcher.admitted or engine.batcher.waiting:
        if len(jobs) < 25 and chance.random() < 0.3:
            prompt = tiny.prompt(chance.randrange(1, 4 * B), chance.randrange(3))
            sampling = {"max_tokens": chance.randrange(1, 5 * B), "temperature": 1.0, "seed": len(jobs)}
            jobs.append((*submit(engine, prompt, **sampling), prompt, sampling))
        if jobs and chance.random() < 0.02:
            cancelled.add(victim := chance.choice(jobs)[0])
            engine.release(victim)
        assert engine.step() or not (engine.batcher.admitted or engine.batcher.waiting)
        preempted |= {sequence for sequence, events, *_ in jobs if events and sequence.state is State.WAITING}
    finish(engine)
    assert preempted and engine.pool.held == 0
    for sequence, events, prompt, sampling in jobs:
        expected = reference(tiny_folder, prompt, **sampling)
        assert tokens_of(events) == (expected[: len(events)] if sequence in cancelled else expected)


def test_a_reservation_leaves_the_blocks_that_prompts_ahead_of_it_need(engine):
    submit(engine, tiny.prompt(8 * B, "running"), max_tokens=1)
    _, queued = submit(engine, tiny.prompt(20 * B, "queued"), max_tokens=1)
    job = Job("reservation", tiny.prompt(25 * B, "later"), Sampling(max_tokens=2))
    engine.submit(reservation := engine.sequence(job, Purpose.RECEIVE, print))
    finish(engine)
    assert (len(queued), reservation.state) == (1, State.HOLDING)


def test_tenants_take_turns_in_the_queue_and_each_keeps_its_own_order(engine):
    names = [f"{tenant}{number}" for tenant, count in (("a", 6), ("b", 2), ("c", 1)) for number in range(count)]
    answered = []
    for name in names:
        job = Job(name, tiny.prompt(2 * B, name), Sampling(max_tokens=1), tenant=name[0])
        engine.submit(engine.sequence(job, Purpose.GENERATE, lambda event: answered.append(event.job)))
    finish(engine)
    assert answered == ["a0", "b0", "c0", "a1", "b1", "a2", "a3", "a4", "a5"]


def test_a_tenant_is_not_charged_for_requests_that_it_cancelled_in_the_queue(engine):
    answered = []

    def queue(name):
        job = Job(name, tiny.prompt(2 * B, name), Sampling(max_tokens=1), tenant=name[0])
        engine.submit(sequence := engine.sequence(job, Purpose.GENERATE, lambda event: answered.append(event.job)))
        return sequence

    for number in range(6):
        queue(f"b{number}")
    *cancelled, _ = [queue(f"a{number}") for number in range(9)]
    for sequence in cancelled:
        engine.release(sequence)
    queue("a9")
    finish(engine)
    assert answered[:4] == ["b0", "a8", "b1", "a9"]


def test_a_tenant_with_many_costly_streams_takes_turns_only_while_another_tenant_streams(engine):
    costs = ComputeCosts(step_s=1e-3, token_s=0, pair_s=0, stream_s=TENANT_PAUSE_S / 1.9, context_s=0, project_s=0)

    def next_step():
        for sequence in engine.batcher.admitted:
            sequence.sampling_s = 0
        step = engine.batcher.plan(lambda: B, lambda: over_allowance(engine.batcher.admitted, costs))
        engine.batcher.commit(step, engine.runner.run(step))
        return "".join(work.sequence.job.id for work in step)

    for name in "abcd":
        submit(engine, [1], name, tenant="many", max_tokens=20)
    assert next_step() == "abcd"
    submit(engine, [1], "z", tenant="one", max_tokens=3)
    assert [next_step() for _ in range(4)] == ["abz", "cdz", "abz", "abcd"]
