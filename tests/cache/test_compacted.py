"""The layout of compacted segments in a pool's blocks."""

import pytest
import torch

from kvrelay.cache.compacted import SegmentLayout, SegmentState
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.cache.segments import Segment

SEGMENTS = (Segment(0, 300, 2), Segment(300, 500, 1))
BLOCKS = [5, 1, 3]


def new_store(dtype):
    return PageStore([LayerState(2, 2, 16, dtype)] * 3, 6, torch.device("cpu"))


def random_state(counts, loss):
    """Every dtype holds these small integers exactly."""
    keys, values = torch.randint(-8, 8, (2, sum(counts), 16)).float()
    return SegmentState(torch.tensor(counts).view(3, 2), keys, values, keys[:, 0] / 4, loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_each_head_reads_back_its_own_keys_after_the_blocks_are_copied_to_another_pool(dtype):
    source, target = new_store(dtype), new_store(dtype)
    layout = SegmentLayout(source)
    full = [0, 1, 16, 33, 0, layout.capacity(2) - 50]
    states = [random_state(full, 0.25), random_state([0, 20, 0, 3, 5, 0], 0.5)]
    layout.write([0, 4], states[0])
    layout.write([2], states[1])
    for block, copy in zip([0, 4, 2], BLOCKS, strict=True):
        target.write_block(copy, source.read_block(block))

    prefix = SegmentLayout(target).prefix(BLOCKS, SEGMENTS)
    assert prefix.tokens == 500
    assert SegmentLayout(target).losses(BLOCKS, SEGMENTS) == [0.25, 0.5]
    for head in range(6):
        entries = slice(*prefix.first_entries[head : head + 2])
        is_own = prefix.biases[entries].isfinite()
        keys, values = prefix.pool[prefix.pages[entries]].float().unbind(1)
        for name, read in (("keys", keys), ("values", values), ("biases", prefix.biases[entries])):
            written = [getattr(state, name).split(state.counts.flatten().tolist())[head] for state in states]
            assert torch.equal(read[is_own], torch.cat(written))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_a_value_beyond_the_pools_range_saturates(dtype):
    layout, state = SegmentLayout(new_store(dtype)), random_state([16, 0, 0, 0, 0, 0], 0)
    layout.write(BLOCKS[:2], state._replace(values=torch.full_like(state.values, 1e6)))
    prefix = layout.prefix(BLOCKS, SEGMENTS[:1])
    assert (prefix.pool[prefix.pages, 1].float() == torch.finfo(dtype).max).all()
