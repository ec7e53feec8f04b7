"""When a draft model is worth its catch-up. tests/engine/speculation/test_verifying.py runs a real one."""

from kvrelay.engine.speculation.model_drafter import ModelDrafter
from kvrelay.routing.costs import ComputeCosts
from kvrelay.routing.work import StepWork
from tests.support.scheduling import FakeWorker, KnowingDrafter, prompt

TARGET = ComputeCosts(step_s=0.1, token_s=8e-3, pair_s=1e-9, stream_s=8e-3, context_s=1e-9, project_s=1e-4)
SMALL = ComputeCosts(*(price / 10 for price in TARGET[:6]))
MAY_STOP = frozenset([256])


def new_worker():
    return FakeWorker(200, 256, TARGET, drafter=ModelDrafter(SMALL, max_positions=4096))


def catch_ups(worker):
    """Run to the end, and return the length of each catch-up."""
    lengths = []
    while step := worker.schedule():
        lengths += [len(part.draft.catch_up.tokens) for part in step.sequences if part.draft and part.draft.catch_up]
        worker.complete()
    return lengths


def test_a_long_prompt_is_caught_up_on_only_if_answers_are_long():
    worker = new_worker()
    worker.submit("short", prompt(1000, 0), 12, stop_tokens=MAY_STOP)
    assert not catch_ups(worker)
    worker.submit("long", prompt(1000, 1), 60, stop_tokens=MAY_STOP)
    assert sum(catch_ups(worker)) > 1000


def test_streams_that_share_a_prompt_share_its_catch_up():
    worker = new_worker()
    worker.submit("first", prompt(500, 0))
    worker.finish()
    for name in "ab":
        worker.submit(name, prompt(500, 0), 60)
    assert 500 < sum(catch_ups(worker)) < 700


def test_a_draft_that_pays_now_goes_before_a_catch_up():
    worker = new_worker()
    worker.scheduler.speculator.drafters.append(KnowingDrafter(chance=0.4))
    worker.submit("job", prompt(500, 0), 60)
    assert not catch_ups(worker)


def test_a_stall_does_not_rule_the_draft_model_out_for_good():
    worker = new_worker()
    for _ in range(2):
        worker.scheduler.speculator.drafters[0].correct_costs(StepWork(steps=1), took_s=5.0, memory_s=1.0)
    worker.submit("soon after", prompt(5, 0), 30)
    assert not catch_ups(worker)
    worker.submit("later", prompt(5, 1), 500)
    assert catch_ups(worker)
