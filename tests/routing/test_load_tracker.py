from hypothesis import given
from hypothesis import strategies as st

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.routing.costs import ComputeCosts
from kvrelay.routing.load_tracker import LinkLoad, LoadTracker

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=7e-5)


def trackers(count, now):
    return [LoadTracker(lambda: now[0], 1000) for _ in range(count)]


def view(load_tracker, keys=(), yields=False):
    return load_tracker.view("d", "decode", COSTS, list(keys), yields)


def test_transfers_queue_behind_others_from_their_source_or_to_their_receiver():
    a, b, c, d = trackers(4, now := [0.0])
    LinkLoad(a, b).add("job", 3)
    now[0] = 1
    assert [LinkLoad(*ends).backlog_s for ends in ((a, b), (a, c), (c, b), (c, d), (b, a))] == [2, 2, 2, 0, 0]
    LinkLoad(a, b).remove("job")
    assert LinkLoad(a, c).backlog_s == LinkLoad(c, b).backlog_s == 0


def test_a_handed_off_job_streams_from_its_first_token_and_leaves_nothing_behind():
    [load_tracker] = trackers(1, [0.0])
    idle = view(load_tracker)
    load_tracker.assign("job", 100, [b"a"], computes=False, decodes=True)
    load_tracker.expect("job", 2, yields=True)
    assert view(load_tracker)[3:8] == (0, 0, 1, 100, 900)
    assert view(load_tracker, yields=True).backlog_s == 2
    load_tracker.begin("job")
    assert view(load_tracker, yields=True)[3:8] == (0, 1, 1, 100, 900)
    load_tracker.forget("job")
    load_tracker.forget("job")
    assert view(load_tracker) == idle


@given(st.lists(st.text("ab", max_size=5), min_size=1, max_size=9), st.randoms(use_true_random=False))
def test_a_block_that_jobs_share_counts_once_in_whatever_order_they_end(texts, chance):
    def keys(text):
        return [text[: end + 1].encode() for end in range(len(text))]

    [load_tracker] = trackers(1, [0.0])
    jobs = {str(number): keys(text) for number, text in enumerate(texts)}
    for job, its_keys in jobs.items():
        load_tracker.assign(job, len(its_keys) * B, its_keys, computes=True, decodes=True)
    while jobs:
        held = {key for its_keys in jobs.values() for key in its_keys}
        assert view(load_tracker).free_tokens == 1000 - len(held) * B
        assert view(load_tracker, keys("abab")).free_tokens == 1000 - len(held - set(keys("abab"))) * B
        load_tracker.forget(job := chance.choice(list(jobs)))
        del jobs[job]
