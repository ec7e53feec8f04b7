"""With overlap, the next step is planned before the running one has given its tokens."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine import events
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.sequence import Purpose
from tests.support.scheduling import FakeWorker, answer, prompt

PROMPT = prompt(B - 2, "overlap")


def overlapping(blocks=40):
    return FakeWorker(blocks, config=SchedulerConfig(overlap=True))


def finish(worker):
    """Keep two steps in flight to the end, and return each step's parts as (job, start, end, tokens given)."""
    planned = []
    while True:
        while len(worker.in_flight) < 2 and (step := worker.schedule()):
            planned.append([(part.job, part.start, part.end, len(part.tokens)) for part in step.sequences])
        if not worker.in_flight:
            return planned
        worker.complete()


def test_chunks_and_tokens_follow_each_other_with_no_gap_and_none_is_planned_past_the_limit():
    worker, tokens = overlapping(), prompt(3 * B, 0)
    worker.submit("a", tokens, max_tokens=3)
    spans = [(0, 2 * B, 2 * B), (2 * B, 3 * B, B), (3 * B, 3 * B + 1, 0), (3 * B + 1, 3 * B + 2, 0)]
    assert finish(worker) == [[("a", *span)] for span in spans]
    assert worker.answers["a"] == answer(tokens, 3)


def test_a_stop_drops_the_step_behind_it_whose_blocks_are_kept_until_it_ends():
    worker, expected = overlapping(), answer(PROMPT, 2)
    worker.submit("a", PROMPT, max_tokens=9, stop_tokens=frozenset(expected[1:]))
    worker.step()
    worker.schedule()
    worker.schedule()
    worker.complete()
    assert worker.events_of(events.Ended) and worker.cache.pool.held == 1
    worker.complete()
    assert worker.answers["a"] == expected
    assert worker.cache.pool.held == 0 and not worker.cache.pool.cached_keys()


def test_a_prompt_for_a_hand_off_gets_one_token_only():
    worker = overlapping()
    worker.submit("a", PROMPT, max_tokens=9, purpose=Purpose.OFFER)
    assert len(finish(worker)) == len(worker.answers["a"]) == 1


@pytest.mark.parametrize("background", [False, True])
def test_a_sequence_that_is_always_in_flight_can_still_be_preempted(background):
    worker = overlapping(blocks=4)
    worker.submit("first", PROMPT, max_tokens=2 * B, background=background)
    worker.submit("second", PROMPT[::-1], max_tokens=2 * B)
    planned = finish(worker)
    assert len(worker.events_of(events.Freed)) == 3
    assert planned[-1][0][0] == ("first" if background else "second")
    assert worker.answers == {"first": answer(PROMPT, 2 * B), "second": answer(PROMPT[::-1], 2 * B)}


def test_a_new_prompt_is_expected_to_wait_for_both_steps():
    worker = overlapping()
    worker.submit("a", PROMPT, max_tokens=9)
    worker.schedule()
    worker.schedule()
    worker.submit("b", PROMPT[::-1], purpose=Purpose.OFFER)
    assert worker.events[-1].ready_in_s == pytest.approx(3 * worker.scheduler.costs.step_s, rel=0.02)


def test_one_drained_step_preempts_all_the_background_streams_that_a_prompt_needs():
    worker = overlapping(blocks=12)
    for name in "abcdef":
        worker.submit(name, prompt(2, name), max_tokens=B // 2, background=True)
    worker.step()
    worker.schedule()
    worker.submit("prompt", prompt(10 * B, 0))
    assert "prompt" in {job for job, *_ in finish(worker)[0]}


def test_prompts_that_fill_a_step_do_not_keep_the_next_ones_from_being_planned():
    worker = overlapping()
    for name in "abcd":
        worker.submit(name, prompt(B, name))
    assert [[part.job for part in worker.schedule().sequences] for _ in range(2)] == [["a", "b"], ["c", "d"]]
