from kvrelay.engine.stats import MAX_INTERVALS, ActivityLog


def test_a_long_restore_keeps_a_few_intervals_with_all_of_its_tokens_and_its_longest_pause():
    log = ActivityLog()
    for began_at in [*range(0, 1000, 2), *range(5000, 6000, 2)]:
        log.add("transfer", began_at, began_at + 1, 16, "tcp")
    taken = log.take(now=5999)
    assert (len(taken), sum(span.tokens for span in taken), log.take(now=5999)) == (MAX_INTERVALS, 16_000, ())
    assert (taken[0].began_ago_s, taken[-1].ended_ago_s) == (5999, 0)
    assert not any(span.ended_ago_s < 3000 < span.began_ago_s for span in taken)
