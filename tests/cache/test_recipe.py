"""How a context is cut into segments, and what their cache keys depend on."""

from itertools import pairwise

import pytest

from kvrelay.cache.keys import blocks_for
from kvrelay.cache.recipe import REPEAT_ROOM, SEGMENT_SLOTS, SEGMENT_TOKENS, TAIL_TOKENS, Recipe, plan_segments
from kvrelay.cache.segments import Segment, segments_within, state_blocks

MAX_POSITIONS = 8192


def assert_well_formed(segments, length):
    assert segments[0].start == 0
    assert all(first.end == second.start for first, second in pairwise(segments))
    assert all(0 < segment.length <= SEGMENT_TOKENS and segment.blocks > 0 for segment in segments)
    assert segments[-1].end <= min(length - TAIL_TOKENS, MAX_POSITIONS - REPEAT_ROOM)


@pytest.mark.parametrize("ratio", [2, 2.5, 8, 32])
def test_a_plan_fills_the_budget_of_its_ratio(ratio):
    for length in range(1024, MAX_POSITIONS - REPEAT_ROOM, 37):
        segments = plan_segments(length, ratio, MAX_POSITIONS)
        assert_well_formed(segments, length)
        assert state_blocks(length, segments) == max(int(blocks_for(length) / ratio), len(segments) + 1)
        assert max(segment.blocks for segment in segments) <= blocks_for(SEGMENT_SLOTS)


def test_a_context_too_short_to_shrink_has_no_segments():
    assert plan_segments(47, 8, MAX_POSITIONS) == ()
    assert plan_segments(48, 8, MAX_POSITIONS) == (Segment(0, 32, 1),)


@pytest.mark.parametrize("appended", [1, 100, 1500])
def test_a_growing_context_stays_under_a_fifth_and_keeps_its_long_segments(appended):
    segments = ()
    for length in range(500, MAX_POSITIONS + 1, appended):
        before, segments = segments, plan_segments(length, 8, MAX_POSITIONS, segments)
        assert_well_formed(segments, length)
        assert state_blocks(length, segments) < blocks_for(length) / 5
        assert {segment for segment in before if segment.length >= SEGMENT_TOKENS // 2} <= set(segments)


def test_an_edit_keeps_the_segments_before_it():
    segments = (Segment(0, 100, 1), Segment(100, 200, 1))
    assert [segments_within(segments, tokens) for tokens in (99, 100, 200)] == [(), segments[:1], segments]


def test_a_digest_depends_on_the_context_the_budget_and_the_segments_own_tokens():
    def digests(context="a", last_blocks=1, tokens=(1, 2, 3, 4)):
        return Recipe(context, (Segment(0, 2, 3), Segment(2, 4, last_blocks)), list(tokens)).digests()

    assert digests(context="b")[0] != digests()[0]
    for changed in (digests(last_blocks=2), digests(tokens=(1, 2, 3, 5))):
        assert changed[0] == digests()[0]
        assert changed[3] != digests()[3]
