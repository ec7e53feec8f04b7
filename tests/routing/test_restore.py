import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.keys import blocks_for
from kvrelay.cache.ranges import BlockRanges
from kvrelay.routing.costs import ComputeCosts, LinkCosts, corrected
from kvrelay.routing.prefixes import PrefixIndex
from kvrelay.routing.restore import RestoreInputs, assign_blocks, plan_restore, price_plan

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=1e-4)
waits = st.sampled_from([0.0, 0.0, 0.05, 1.0])


@st.composite
def restore_inputs(draw):
    tokens, kv_token_s = draw(st.integers(1, 1200)), 10 ** draw(st.floats(-6, -1))
    return RestoreInputs(
        start=B * draw(st.integers(0, 100)),
        tokens=tokens,
        compute=COSTS,
        kv_token_s=kv_token_s,
        hidden_token_s=kv_token_s * draw(st.sampled_from([0.45, 1.5])),
        hidden_tokens=draw(st.sampled_from([0, tokens, tokens // 2 // B * B])),
        link_wait_s=draw(waits),
        processor_wait_s=draw(waits),
        source_wait_s=draw(waits),
        streams=draw(st.sampled_from([0, 0, 1, 8])),
        receiving_share=draw(st.sampled_from([0, 0.1, 0.6])),
    )


@seed(1)
@settings(max_examples=500, deadline=None, database=None)
@given(restore_inputs(), st.sampled_from(["auto", "kv", "hidden", "recompute"]), st.integers(0, 200))
def test_a_plan_covers_each_token_exactly_once(inputs, method, ready_end):
    plan, end = plan_restore(inputs, method), inputs.start + inputs.tokens
    assert min(plan.recompute, plan.hidden, plan.kv) >= 0 and plan.recompute + plan.hidden + plan.kv == inputs.tokens

    blocks = range(inputs.start // B, blocks_for(end))
    hidden_end = blocks_for(inputs.start + inputs.hidden_tokens) if plan.hidden else 0
    runs = assign_blocks(plan, BlockRanges(blocks), BlockRanges(range(hidden_end)), ready_end)
    fetched = [block for _, run in runs for block in run]
    assert sorted(fetched) == list(blocks[blocks_for(plan.recompute) :])
    assert fetched == sorted(fetched, key=lambda block: -block if block < ready_end else block)

    hidden = [block for form, run in runs if form == "hidden" for block in run]
    assert all(block < hidden_end for block in hidden)
    assert abs(len(hidden) * B - plan.hidden) < B


@seed(2)
@settings(max_examples=200, deadline=None, database=None)
@given(restore_inputs())
def test_auto_is_no_worse_than_any_fixed_method_and_near_the_best_of_all_divisions(inputs):
    auto = plan_restore(inputs).cost_s
    assert all(auto <= plan_restore(inputs, method).cost_s * 1.01 for method in ("kv", "hidden", "recompute"))
    every = (
        price_plan(inputs, recompute, hidden).cost_s
        for recompute in range(0, inputs.tokens, B)
        for hidden in range(0, max(0, inputs.hidden_tokens - recompute) + 1, B)
    )
    assert auto <= min(every) * 1.05


def test_both_resources_finish_together_unless_streams_would_pay_for_it():
    tied = RestoreInputs(0, 1024, COSTS, kv_token_s=1.24e-3, hidden_token_s=0.58e-3, hidden_tokens=1024)
    plan = plan_restore(tied)
    assert plan.link_s == pytest.approx(plan.processor_s, rel=0.06) and plan.seconds < 1024 * 1.24e-3 / 2.7
    assert plan_restore(tied._replace(streams=1)).recompute == 0
    assert plan_restore(tied._replace(source_wait_s=2.0)).kv == 1024


def test_a_very_long_prompt_is_divided_within_a_percent_of_the_best():
    long = RestoreInputs(0, 32_000, COSTS, kv_token_s=5e-3, hidden_token_s=7e-3)
    best = min(price_plan(long, recompute, 0).cost_s for recompute in range(0, long.tokens, B))
    assert best <= plan_restore(long).cost_s < best * 1.01


def test_a_processor_that_is_busy_receiving_is_given_less_to_do():
    fast = RestoreInputs(0, 1024, COSTS, kv_token_s=2e-4, hidden_token_s=1e-4, hidden_tokens=1024)
    free, busy, full = (plan_restore(fast._replace(receiving_share=share)) for share in (0, 0.5, 1))
    assert free.processor_s > busy.processor_s > 0 and busy.seconds == pytest.approx(busy.link_s, rel=0.02)
    assert plan_restore(fast._replace(hidden_tokens=0, receiving_share=1)).kv == 1024 and full.seconds >= busy.seconds


@pytest.mark.parametrize("change", [0.1, 10])
def test_prices_follow_a_tenfold_change_and_blame_the_part_that_was_used(change):
    costs = LinkCosts(message_s=1e-4, byte_s=1e-7)
    for _ in range(8):
        size = 0.04 / costs.byte_s
        costs = corrected(costs, (1, size, 0), 1e-4 + size * 1e-7 * change, memory_s=0.05)
    assert costs[:2] == pytest.approx((1e-4, 1e-7 * change), rel=0.1)


@seed(3)
@settings(deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=70))
def test_the_index_finds_how_much_each_worker_has(holdings):
    keys, index = [bytes([block]) for block in range(40)], PrefixIndex()
    for worker, (cached, kept) in enumerate(holdings):
        index.update(str(worker), keys[:cached], [])
        index.update(str(worker), [], keys[kept:])
    assert index.cached_tokens(keys) == {str(w): B * min(pair) for w, pair in enumerate(holdings) if min(pair)}


@pytest.mark.parametrize(("tokens", "recomputed"), [(64, 64), (1024, 0), (100_000, 0)])
def test_state_of_a_fixed_size_costs_the_same_at_any_length_and_moves_whole_or_not_at_all(tokens, recomputed):
    costs = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=1e-12, stream_s=1e-3, context_s=1e-12, project_s=1e-3)
    inputs = RestoreInputs(0, tokens, costs, kv_token_s=0, hidden_token_s=0, source_wait_s=0.02, snapshot_s=0.5)
    assert plan_restore(inputs, "kv").seconds == 0.52
    assert plan_restore(inputs).recompute == recomputed
    assert plan_restore(inputs._replace(kv_token_s=1e-3)).recompute in (0, tokens)
