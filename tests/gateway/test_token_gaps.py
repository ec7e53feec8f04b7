from prometheus_client import Histogram

from kvrelay.gateway.token_gaps import TokenGaps


def test_tokens_delivered_together_count_as_one_gap_and_then_zeros():
    gaps = TokenGaps("gap", "ITL", (0.25, 1))
    expected = Histogram("gap", "ITL", buckets=(0.25, 1), registry=None)
    for gap_s, tokens in ((0.25, 1), (0.5, 3), (8.0, 1), (0.5, 0)):
        gaps.observe(gap_s, tokens)
    for gap_s in (0.25, 0.5, 0, 0, 8.0):
        expected.observe(gap_s)
    [ours], [theirs] = gaps.collect(), expected.collect()
    assert ours.samples == [sample for sample in theirs.samples if sample.name != "gap_created"]
