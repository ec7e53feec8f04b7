"""What windowed and recurrent layers hold as a sequence advances, and where its prefix can be reused."""

from dataclasses import replace

import pytest

from kvrelay.cache.capacity import least_window_blocks
from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.windows import SlidingWindow
from kvrelay.engine.sequence import State
from tests.support.scheduling import FOLDED, RECURRENT, WINDOWED, FakeWorker, answer, prompt

CHUNK = 2 * B


def windowed_worker(**options):
    return FakeWorker(400, CHUNK, sizes=WINDOWED, window_blocks=least_window_blocks(WINDOWED.window, CHUNK), **options)


def recurrent_worker(**options):
    return FakeWorker(400, CHUNK, sizes=RECURRENT, snapshot_slots=8, **options)


def cached_tokens(worker, name, tokens):
    worker.submit(name, tokens, 2)
    while worker.step() or worker.fetches or worker.offloads:
        worker.deliver_all()
        while worker.offloads:
            worker.finish_offload()
    assert worker.answers[name] == answer(tokens, 2)
    return worker.stats[name].resident + sum(load.kv for load in worker.stats[name].loads)


@pytest.mark.parametrize("blocks", [40, 100])
def test_a_prefill_holds_two_windows_and_two_chunks_however_long_it_is(blocks):
    worker, held = windowed_worker(), []
    windows = worker.cache.windows
    worker.submit("job", prompt(blocks * B, 0), 3 * B)
    while worker.step():
        held.append(windows.pool.held)
    prefill_steps = blocks * B // CHUNK
    assert max(held[:prefill_steps]) <= 2 * windows.stream_blocks + 2 * CHUNK // B
    assert max(held[prefill_steps:]) <= windows.stream_blocks


@pytest.mark.parametrize("from_tier", [False, True])
@pytest.mark.parametrize("new_worker", [windowed_worker, recurrent_worker])
def test_the_place_where_two_prompts_diverge_is_reusable_by_a_third(new_worker, from_tier):
    worker, shared, hits = new_worker(tier=from_tier), prompt(30 * B, "shared"), []
    for name in "abc":
        hits.append(cached_tokens(worker, name, shared + prompt(30 * B, name)))
        if from_tier:
            worker.cache.evict_idle()
    assert hits[1] < hits[2] == 30 * B


@pytest.mark.parametrize(("sizes", "hit"), [(replace(WINDOWED, window=SlidingWindow(8 * B)), 130), (RECURRENT, 117)])
def test_a_second_question_on_a_long_text_is_loaded_from_a_tier(sizes, hit):
    """The first prompt has 133 whole blocks. A snapshot is taken 16 blocks before its end."""
    worker = FakeWorker(400, 16 * B, sizes=sizes, tier=True, window_blocks=99, snapshot_slots=8 * bool(sizes.snapshot))
    text = prompt(130 * B, "text")
    cached_tokens(worker, "first", text + prompt(3 * B + 1, "first"))
    worker.cache.evict_idle()
    assert cached_tokens(worker, "second", text + prompt(B, "second")) == hit * B


def test_a_long_prefill_reuses_its_own_window_blocks_and_evicts_no_other_prompts():
    worker = FakeWorker(400, CHUNK, sizes=WINDOWED, window_blocks=30)
    first = prompt(20 * B + 1, "first")
    hits = [cached_tokens(worker, *job) for job in [("a", first), ("b", prompt(80 * B, "long")), ("c", first)]]
    assert hits == [0, 0, 20 * B]


def test_a_stream_takes_its_slot_only_in_the_block_of_its_first_fold():
    worker = FakeWorker(sizes=FOLDED, window_blocks=40, snapshot_slots=2)
    worker.submit("job", prompt(B, 0), 5 * B)
    sequence = worker.sequence("job")
    while worker.step() and sequence.state is not State.DONE:
        assert bool(sequence.block_ids.snapshot) == (sequence.computed > FOLDED.window.first_fold - B)
    assert worker.answers["job"] == answer(prompt(B, 0), 5 * B)


def test_streams_that_reach_their_first_fold_wait_for_a_slot_and_take_none_from_another():
    worker, computed = FakeWorker(80, 8 * B, sizes=FOLDED, window_blocks=80, snapshot_slots=2), dict.fromkeys("abcd", 0)
    for name in computed:
        worker.submit(name, prompt(B, name), 6 * B)
    assert len(worker.scheduler.admitted) == 4
    while step := worker.step():
        computed |= {name: computed[name] + tokens for name, tokens in step.items()}
    assert all(worker.answers[name] == answer(prompt(B, name), 6 * B) for name in computed)
    assert set(computed.values()) == {7 * B - 1}


@pytest.mark.parametrize("new_worker", [windowed_worker, recurrent_worker])
def test_choices_share_a_prefill_of_several_chunks(new_worker):
    worker, tokens = new_worker(), prompt(5 * CHUNK + B + 3, 0)
    for name in "abc":
        worker.submit(name, tokens, 2)
    worker.finish()
    assert [worker.stats[name].resident for name in "abc"] == [0, len(tokens) - 3, len(tokens) - 3]


@pytest.mark.parametrize(
    ("new_worker", "own_tokens", "admitted"),
    [(windowed_worker, 3, 1), (windowed_worker, 2 * B, 3), (recurrent_worker, 3, 3), (recurrent_worker, 2 * B, 3)],
)
def test_a_hand_off_waits_for_another_only_if_that_brings_the_end_state_of_their_prefix(
    new_worker, own_tokens, admitted
):
    worker = new_worker()
    for name in "abc":
        worker.reserve(name, prompt(20 * B, "shared") + prompt(own_tokens, name))
    assert len(worker.scheduler.admitted) == admitted


@pytest.mark.parametrize("new_worker", [windowed_worker, recurrent_worker])
def test_a_hand_off_waits_for_a_copy_of_its_prefix(new_worker):
    worker, shared = new_worker(), prompt(20 * B, "shared")
    worker.reserve("copy", [*shared, 0], max_tokens=1)
    worker.reserve("job", shared + prompt(2 * B, "own"))
    assert worker.sequence("job").state is State.WAITING
