"""What goes into each step: chunked prefill, priorities and tenants' allowances."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.sequence import Precedence, Purpose
from kvrelay.routing.chunks import TENANT_PAUSE_S
from kvrelay.routing.costs import ComputeCosts
from tests.support.scheduling import COSTS, FakeWorker, answer, prompt

PACED = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=1e-12, stream_s=1e-3, context_s=1e-12, project_s=1e-4)


def test_a_stream_gets_a_token_at_every_step_of_a_long_prefill():
    worker = FakeWorker()
    worker.submit("stream", [1, 2, 3], 50)
    worker.step()
    worker.submit("long", prompt(10 * B, 1))
    assert [worker.step() for _ in range(6)] == [{"stream": 1, "long": 2 * B}] * 5 + [{"stream": 1}]
    assert len(worker.answers["long"]) == 1


def test_a_step_that_finishes_a_prefill_takes_no_partial_chunk():
    worker = FakeWorker()
    for name, length in {"short": B, "tiny": 3, "long": 3 * B}.items():
        worker.submit(name, prompt(length, name))
    assert [worker.step(), worker.step()] == [{"short": B, "tiny": 3}, {"long": 2 * B}]


def test_a_yielding_prompt_is_passed_by_four_times_its_length_and_no_more():
    worker = FakeWorker()
    worker.submit("yielding", prompt(4 * B, 0), 50, yields=True)
    for seed in range(1, 15):
        worker.submit(str(seed), prompt(2 * B, seed))
    while "yielding" not in worker.answers:
        worker.step()
    assert len(worker.answers) == 1 + 8


def test_a_prompt_yields_nothing_to_streams_or_background_jobs_and_nothing_after_its_first_token():
    worker = FakeWorker()
    worker.submit("stream", [1, 2, 3], 50)
    worker.step()
    worker.submit("background", prompt(4 * B, 1), background=True)
    worker.submit("yielding", prompt(4 * B, 0), 50, yields=True)
    worker.step()
    worker.step()
    assert (len(worker.answers["yielding"]), worker.sequence("yielding").precedence) == (1, Precedence.NORMAL)


@pytest.mark.parametrize(
    ("stream_tokens", "tpot_s", "steps"), [(500, None, 3), (500, 0.0755, 12), (500, 0.001, 48), (20, None, 19)]
)
def test_the_steps_that_a_stream_takes_before_a_later_prefill_is_done(stream_tokens, tpot_s, steps):
    """The cases are whole chunks, chunks cut to the SLO, an SLO out of reach, and a stream near its end."""
    worker = FakeWorker(128, 256, PACED, config=SchedulerConfig(tpot_s))
    worker.submit("stream", [1], stream_tokens)
    worker.step()
    worker.submit("later", prompt(768, 0))
    while "later" not in worker.answers:
        worker.step()
    assert len(worker.answers["stream"]) == 1 + steps


def test_a_prefill_goes_on_when_the_stream_that_it_waited_for_is_preempted():
    worker = FakeWorker(64, 256, PACED._replace(token_s=1.0))
    worker.submit("stream", [1], 150)
    worker.step()
    worker.submit("offer", prompt(900, 0), 2, Purpose.OFFER)
    worker.finish()
    assert worker.answers["offer"] == answer(prompt(900, 0), 1)


def test_a_tenant_with_many_costly_streams_takes_turns_only_while_another_tenant_streams():
    worker = FakeWorker(costs=COSTS._replace(step_s=1e-3, stream_s=TENANT_PAUSE_S / 1.9))
    for name in "abcd":
        worker.submit(name, [1], 20, tenant="many")
    assert "".join(worker.step()) == "abcd"
    worker.submit("z", [1], 3, tenant="one")
    assert ["".join(worker.step()) for _ in range(4)] == ["abz", "cdz", "abz", "abcd"]


def test_versions_of_the_weights_are_stepped_in_turn_and_share_one_budget():
    worker = FakeWorker()
    worker.submit("old", [1], 9, version="1")
    worker.submit("new", prompt(4 * B, 0), version="2")
    steps = []
    for _ in range(4):
        steps.append(worker.schedule())
        worker.complete()
    assert [(step.version, step.work.streams, step.work.tokens) for step in steps] == [("1", 1, 0), ("2", 0, 2 * B)] * 2


def test_a_second_step_in_flight_leaves_out_the_sequences_of_the_first():
    worker = FakeWorker()
    worker.submit("first", [1, 2], 9)
    worker.schedule()
    assert worker.schedule() is None
    worker.submit("second", [3, 4], 9)
    assert [part.job for part in worker.schedule().sequences] == ["second"]
