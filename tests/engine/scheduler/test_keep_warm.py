"""A warm prefix is evicted after every other cached block, until its time has passed."""

import itertools

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.keys import CacheNamespace
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import KeepWarm
from tests.support.scheduling import FakeWorker, prompt

POOL = 20
PROMPT = prompt(6 * B + 3, "warm")
WARM = KeepWarm(4 * B + 5, 300)
NUMBERS = itertools.count()


def run(worker, tokens=PROMPT, **fields):
    """Return how many of the prompt's blocks were cached."""
    worker.submit(name := str(next(NUMBERS)), tokens, **fields)
    worker.finish()
    return worker.stats[name].resident // B


def flood(worker):
    for _ in range(3 * POOL // 4):
        run(worker, prompt(4 * B + 1, next(NUMBERS)), tenant="flood")


def cached(worker, tokens=PROMPT, tenant=""):
    return len(worker.cache.pool.find(CacheNamespace("model", tenant).block_keys(tokens)))


@pytest.mark.parametrize("groups", [{}, {"snapshot_slots": 4}], ids=["attention", "recurrent"])
@pytest.mark.parametrize(("keep_warm", "seconds", "kept"), [(WARM, 299, 4), (WARM, 300, 0), (None, 0, 0)])
def test_other_traffic_evicts_a_prefix_unless_it_is_warm(groups, keep_warm, seconds, kept):
    worker = FakeWorker(POOL, **groups)
    run(worker, keep_warm=keep_warm)
    worker.now += seconds
    flood(worker)
    assert run(worker) == kept


def test_both_workers_of_a_hand_off_keep_it():
    source, receiver = FakeWorker(POOL), FakeWorker(POOL)
    run(source, purpose=Purpose.OFFER, keep_warm=WARM)
    source.command("cancel", *source.answers)
    receiver.reserve("job", PROMPT, keep_warm=WARM)
    receiver.restore("job")
    receiver.deliver_all()
    receiver.resume("job")
    for worker in (source, receiver):
        flood(worker)
        assert cached(worker) == 4


def test_each_use_starts_the_time_anew_and_a_shorter_mark_does_not_shorten_it():
    worker = FakeWorker(POOL)
    run(worker, keep_warm=KeepWarm(2 * B, 3600))
    run(worker, keep_warm=WARM)
    for seconds, kept in [(299, 4), (299, 4), (300, 2), (3599, 2), (3600, 0)]:
        worker.now += seconds
        flood(worker)
        assert run(worker) == kept


def test_a_request_that_needs_the_whole_pool_gets_it_and_takes_the_warm_prefix_from_its_end():
    worker = FakeWorker(POOL)
    run(worker, keep_warm=WARM)
    run(worker, prompt((POOL - 3) * B, "large"))
    assert cached(worker) == 3
    run(worker, prompt(POOL * B, "whole"))
    assert (cached(worker), worker.cache.has_warm_blocks) == (0, False)


def test_warm_prefixes_take_half_of_the_pool_at_most_and_the_tenant_with_most_gives_way():
    worker, greedy = FakeWorker(POOL), [prompt(4 * B + 1, f"greedy-{number}") for number in range(9)]
    run(worker, keep_warm=WARM)
    for tokens in greedy:
        run(worker, tokens, tenant="greedy", keep_warm=WARM)
    flood(worker)
    assert cached(worker) == 4
    assert [cached(worker, tokens, "greedy") for tokens in greedy] == [0] * 7 + [2, 4]


def test_a_prefix_stays_warm_when_it_is_computed_again():
    worker = FakeWorker(POOL)
    run(worker, keep_warm=WARM)
    run(worker, prompt_logprobs=0)
    flood(worker)
    assert cached(worker) == 4


def test_a_purge_drops_it_and_a_running_request_does_not_bring_it_back():
    worker, [key] = FakeWorker(POOL), CacheNamespace("model", "").block_keys(PROMPT[:B])
    run(worker, keep_warm=WARM)
    worker.submit("running", PROMPT, 9, keep_warm=WARM)
    worker.step()
    worker.command("stop_sharing", {key})
    worker.cache.purge(key)
    worker.finish()
    assert (worker.cache.pool.idle, worker.cache.has_warm_blocks) == (0, False)
