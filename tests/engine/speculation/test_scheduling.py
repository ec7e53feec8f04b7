"""When the scheduler drafts, and how much."""

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.speculation.pricing import DraftOption, StepPrice, choose_lengths
from tests.support.scheduling import COSTS, FakeWorker, KnowingDrafter, answer, prompt

CPU = COSTS._replace(step_s=6e-3, stream_s=1.2e-3)
NEVER_WRONG = 10**9


def decoding(streams=1, costs=CPU, chance=0.99, max_tokens=100, blocks=200, tenants=1, **config):
    """Return a worker whose streams have their first tokens."""
    drafter = KnowingDrafter(wrong_every=NEVER_WRONG, chance=chance)
    worker = FakeWorker(blocks, 256, costs, config=SchedulerConfig(**config), drafter=drafter)
    for number in range(streams):
        worker.submit(str(number), prompt(5, number), max_tokens, tenant=str(number % tenants))
    worker.step()
    return worker


def drafted(worker):
    return [part.draft.length if part.draft else 0 for part in worker.schedule().sequences]


def test_a_draft_grows_with_its_chance_and_shrinks_with_the_batch():
    by_chance = [drafted(decoding(chance=chance))[0] for chance in (0.1, 0.5, 0.8, 0.99)]
    assert by_chance[0] == 0 and by_chance == sorted(set(by_chance))
    by_batch = [drafted(decoding(streams, chance=0.8))[0] for streams in (1, 4, 32)]
    assert by_batch[0] > by_batch[1] > by_batch[2] == 0


def test_a_full_batch_drafts_where_rows_are_cheap():
    assert set(drafted(decoding(32, COSTS._replace(step_s=7e-3, stream_s=2e-5)))) == {7}  # That makes 256 rows.


def test_one_stream_does_not_gain_at_a_larger_cost_to_the_others():
    sure = DraftOption([1.0] * 15, token_s=1.0)
    alone, among_eight = (choose_lengths([sure], StepPrice(n, 6.0 + n, 99.0, 99, 0.0))[0] for n in (1, 8))
    assert (alone, among_eight) == (15, 1)


def test_passes_that_few_streams_share_are_priced_in_full():
    option, step = DraftOption([0.7] * 15, token_s=0.01, pass_s=1.0), StepPrice(8, 5.0, 99.0, 99, 0.0)
    assert min(choose_lengths([option] * 8, step)) > 1 and choose_lengths([option] * 2, step) == [0, 0]
    assert choose_lengths([option] * 8, step._replace(spare_s=1.5)) == [1] * 8


def test_a_step_that_prefills_has_no_drafts():
    worker = decoding()
    worker.submit("new", prompt(20, "new"), 5)
    assert drafted(worker) == [0, 0]


def test_drafts_keep_a_shared_step_within_the_tpot_slo():
    assert sum(drafted(decoding(2, tpot_s=0.0125))) == 3
    assert drafted(decoding(1, tpot_s=0.001)) == drafted(decoding(1))


def test_drafts_delay_another_tenant_by_no_more_than_its_allowance():
    costs = CPU._replace(step_s=0.012, stream_s=0.004)
    assert sum(drafted(decoding(2, costs, chance=1.0))) == 30
    assert sum(drafted(decoding(2, costs, chance=1.0, tenants=2))) == 12


@pytest.mark.parametrize("max_tokens", [2, 3, B, B + 1, 40])
def test_a_draft_ends_with_the_answer(max_tokens):
    worker = decoding(max_tokens=max_tokens)
    worker.finish()
    assert worker.answers["0"] == answer(prompt(5, 0), max_tokens)


def test_a_draft_takes_no_block_from_a_pool_that_is_nearly_full():
    assert drafted(decoding(max_tokens=20, blocks=2)) == [B - 6]


def test_a_step_with_drafts_overlaps_no_other():
    worker = decoding(overlap=True)
    assert worker.schedule().has_drafts and worker.schedule() is None

    worker = decoding(overlap=True, chance=0.0)
    assert worker.schedule() and worker.schedule()
    worker.scheduler.speculator.drafters[:] = [KnowingDrafter()]
    worker.complete()
    assert worker.schedule() is None
    worker.complete()
    assert worker.schedule().has_drafts


def test_slow_searches_are_spread_over_steps():
    class Slow(KnowingDrafter):
        def propose(self, stream, limits):
            worker.now += limits.may_search
            return super().propose(stream, limits) if limits.may_search else None

    worker = decoding(3, COSTS)
    worker.scheduler.speculator.drafters[:] = [Slow()]
    turns = []
    for _ in range(3):
        turns.append([length > 0 for length in drafted(worker)])
        worker.complete()
    assert sorted(turns) == [[False, False, True], [False, True, False], [True, False, False]]
