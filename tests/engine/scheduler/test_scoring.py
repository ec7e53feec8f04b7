"""Prompt logprobs need the logits at every position, whatever the caches hold."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.sequence import State
from kvrelay.protocol.job import LOGPROBS_PER_EVENT, Fork, Progress
from tests.support.scheduling import FakeWorker, answer, prompt, scores

PROMPT = prompt(6 * B + 1, "scored")


@pytest.mark.parametrize("length", [1, 2, 2 * B, 2 * B + 1, 2 * B + 2])
def test_every_token_but_the_first_is_scored_wherever_the_chunks_end(length):
    worker = FakeWorker()
    worker.submit("job", PROMPT[:length], 3, prompt_logprobs=0)
    worker.finish()
    assert worker.prompt_logprobs["job"] == scores(PROMPT[:length])


def test_a_cached_prompt_is_computed_again_in_blocks_of_its_own():
    worker = FakeWorker(tier=True)
    worker.submit("stream", PROMPT, 50)
    while not worker.answers:
        worker.step()
    while worker.offloads:
        worker.finish_offload()
    worker.submit("scored", PROMPT, prompt_logprobs=0)
    assert set(worker.sequence("scored").block_ids.kv).isdisjoint(worker.sequence("stream").block_ids.kv)
    worker.finish()
    assert worker.prompt_logprobs == {"scored": scores(PROMPT)}
    assert (worker.stats["scored"].cached, worker.stats["scored"].loads) == (0, ())


def test_a_fork_gives_a_scored_prompt_no_tokens():
    worker, forked = FakeWorker(), [*PROMPT[:5], 1, 2]
    worker.submit("earlier", PROMPT)
    worker.finish()
    worker.submit("scored", forked, prompt_logprobs=0, fork=Fork(0, PROMPT[:B]))
    worker.finish()
    assert worker.prompt_logprobs["scored"] == scores(forked)


@pytest.mark.parametrize("groups", [{}, {"snapshot_slots": 5}], ids=["attention", "recurrent"])
def test_later_prompts_reuse_the_blocks_of_a_scored_one(groups):
    worker, tokens = FakeWorker(**groups), prompt(5 * B + 3, "reused")
    worker.submit("scored", tokens, prompt_logprobs=0)
    worker.finish()
    worker.submit("later", tokens)
    worker.finish()
    assert worker.stats["later"].resident == 5 * B


@pytest.mark.parametrize(("evicts", "resumes_at"), [(False, 4 * B), (True, 0)])
def test_a_prompt_that_is_preempted_midway_reuses_only_what_it_has_scored(evicts, resumes_at):
    worker = FakeWorker(12)
    worker.submit("earlier", PROMPT)
    worker.finish()
    worker.submit("scored", PROMPT, 2, prompt_logprobs=0, background=True)
    worker.step()
    worker.step()
    worker.submit("request", prompt(6 * B, "request"))
    worker.step()
    assert worker.sequence("scored").state is State.WAITING
    if evicts:
        worker.cache.evict_idle()
    while worker.sequence("scored").state is State.WAITING:
        worker.step()
    assert worker.sequence("scored").computed == resumes_at
    worker.finish()
    assert (worker.prompt_logprobs["scored"], worker.answers["scored"]) == (scores(PROMPT), answer(PROMPT, 2))


def test_a_long_chunks_logprobs_go_in_several_events():
    worker, tokens = FakeWorker(chunk_tokens=1024), prompt(2 * LOGPROBS_PER_EVENT + 9, "long")
    worker.submit("job", tokens, prompt_logprobs=0)
    assert worker.step() == {"job": len(tokens)}
    ends = [event.tokens for event in worker.events_of(Progress)]
    assert ends == [LOGPROBS_PER_EVENT, 2 * LOGPROBS_PER_EVENT, len(tokens) - 1]
    assert worker.prompt_logprobs["job"] == scores(tokens)
