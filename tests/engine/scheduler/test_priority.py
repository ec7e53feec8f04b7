"""Priorities order one tenant's jobs, and gain nothing against other tenants."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.sequence import Purpose
from tests.support.scheduling import FakeWorker, answer, prompt


def submit(worker, name, priority=0, blocks=2, max_tokens=1, **fields):
    """A name's first letter is its tenant."""
    worker.submit(name, prompt(blocks * B, name), max_tokens, tenant=name[0], priority=priority, **fields)


def waiting(worker):
    return [sequence.job.id for sequence in worker.scheduler.waiting]


def test_lower_numbers_go_first_equal_ones_in_order_and_background_jobs_last():
    worker = FakeWorker()
    submit(worker, "a-first", -9)
    submit(worker, "a-background", -9, background=True)
    for name, priority in {"a-5": 5, "a-0": 0, "a-minus": -1, "a-0-later": 0}.items():
        submit(worker, name, priority)
    worker.finish()
    assert list(worker.answers) == ["a-first", "a-minus", "a-0", "a-0-later", "a-5", "a-background"]
    assert not worker.scheduler.waiting.has_priorities


def test_a_tenant_gets_the_same_turns_with_priorities_as_without():
    def order(priority):
        worker = FakeWorker()
        for name in ("c0", "b0", "b1", "b2", "a0", "a1", "a2", "a3"):
            submit(worker, name, priority * int(name[1]) if name[0] == "a" else 0)
        worker.finish()
        return list(worker.answers)

    assert order(0) == ["c0", "b0", "a0", "b1", "a1", "b2", "a2", "a3"]
    assert order(-1) == ["c0", "b0", "a3", "b1", "a2", "b2", "a1", "a0"]


@pytest.mark.parametrize("purpose", [Purpose.GENERATE, Purpose.OFFER])
def test_an_urgent_prompt_passes_its_tenants_long_prefill(purpose):
    worker = FakeWorker()
    submit(worker, "a-long", blocks=20, purpose=purpose)
    worker.step()
    submit(worker, "a-urgent", -1, purpose=purpose)
    assert worker.step() == {"a-urgent": 2 * B}


def test_an_urgent_prompt_passes_no_other_tenants_prompt():
    worker = FakeWorker()
    submit(worker, "a-long", blocks=20)
    submit(worker, "b")
    submit(worker, "a-urgent", -1)
    worker.finish()
    assert list(worker.answers) == ["a-long", "b", "a-urgent"]


def test_ever_more_urgent_prompts_do_not_starve_another_tenant():
    worker = FakeWorker(200)
    for number in range(10):
        submit(worker, f"a{number}", -number, blocks=4)
    submit(worker, "b", 99)
    for number in range(10, 30):
        submit(worker, f"a{number}", -number, blocks=4)
        worker.step()
    assert list(worker.answers).index("b") == 2


def test_an_urgent_prompt_does_not_wait_for_a_prefix_that_a_less_urgent_one_is_computing():
    worker, tokens = FakeWorker(), prompt(10 * B, "shared")
    worker.submit("slow", tokens, priority=1)
    worker.submit("urgent", tokens)
    assert worker.step() == {"urgent": 2 * B}


def test_the_least_urgent_stream_is_preempted_though_it_is_older_and_queues_behind_urgent_ones():
    worker = FakeWorker(6)
    submit(worker, "a-old", 1, blocks=1, max_tokens=4 * B)
    submit(worker, "a-young", blocks=1, max_tokens=4 * B)
    while not waiting(worker):
        worker.step()
    submit(worker, "a-new", blocks=5)
    assert waiting(worker) == ["a-new", "a-old"]
    worker.finish()
    assert worker.answers["a-old"] == answer(prompt(B, "a-old"), 4 * B)


def test_no_priority_has_another_tenants_older_stream_preempted():
    worker = FakeWorker(6)
    submit(worker, "a", 9, blocks=1, max_tokens=4 * B)
    submit(worker, "b", -9, blocks=1, max_tokens=4 * B)
    while not waiting(worker):
        worker.step()
    assert waiting(worker) == ["b"]
