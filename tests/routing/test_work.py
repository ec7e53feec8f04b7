"""Work is counted within the windows, and for the experts that a step touches. Every decision follows from that."""

import random

import pytest

from kvrelay.cache.windows import SlidingWindow
from kvrelay.engine.speculation.pricing import DraftOption, StepPrice, choose_lengths
from kvrelay.engine.step import BlockIds, ScheduledSequence, step_work
from kvrelay.routing.chunks import chunk_within, default_chunk_tokens
from kvrelay.routing.costs import NO_COMPRESSION, ComputeCosts, LinkCosts, StateSizes, corrected
from kvrelay.routing.fitting import PriceFit
from kvrelay.routing.load_tracker import LoadTracker
from kvrelay.routing.prediction import Predictor
from kvrelay.routing.routes import place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, WorkerView
from kvrelay.routing.work import Sparsity, StepWork

DENSE = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=7e-5)
WINDOWED = DENSE._replace(sparsity=Sparsity(window_tokens=128, windowed_share=0.75))
MOE = DENSE._replace(expert_s=0.15, sparsity=Sparsity(active_expert_share=1 / 16))
SIZES = StateSizes(24_000, 0, 2, NO_COMPRESSION)


def part(start, end):
    return ScheduledSequence("job", start, end, (), BlockIds((), (), ()))


@pytest.mark.parametrize(("start", "end"), [(0, 100), (100, 300), (5000, 5256)])
def test_pairs_are_what_each_layer_attends_to(start, end):
    by_token = sum(0.25 * (position + 0.5) + 0.75 * min(position + 0.5, 128) for position in range(start, end))
    assert WINDOWED.sparsity.pairs(start, end) == pytest.approx(by_token)


def test_a_model_with_no_attention_has_one_price_at_every_position():
    recurrent = DENSE._replace(sparsity=Sparsity(0, 1.0))
    assert recurrent.prefill_s(0, 256) == recurrent.prefill_s(10**6, 10**6 + 256)
    assert recurrent.row_s(10**6) == recurrent.stream_s


@pytest.mark.parametrize("rows", [1, 2, 8, 40])
def test_the_share_of_experts_is_what_random_routing_touches(rows):
    draw = random.Random(0)
    touched = [len({expert for _ in range(rows) for expert in draw.sample(range(64), 4)}) for _ in range(300)]
    assert 1 / 16 + MOE.sparsity.experts(rows) == pytest.approx(sum(touched) / 300 / 64, rel=0.02)


@pytest.mark.parametrize("costs", [DENSE, WINDOWED, MOE])
def test_a_steps_work_has_the_price_that_the_router_predicts(costs):
    assert costs.work_s(step_work([part(900, 1100)], costs.sparsity)) == pytest.approx(costs.prefill_s(900, 1100))
    streams = step_work([part(49, 50), part(4999, 5000)], costs.sparsity)
    attended = costs.sparsity.context(50) + costs.sparsity.context(5000)
    assert costs.work_s(streams) == pytest.approx(costs.decode_s(2, attended))


def test_the_tracker_applies_the_window_to_each_stream():
    tracker = LoadTracker(lambda: 0.0, 10**6)
    for job, tokens in (("short", 20), ("long", 10_000)):
        tracker.assign(job, tokens, [], computes=True, decodes=True)
    tracker.answer_tokens = 20
    view = tracker.view("d", "decode", WINDOWED, [])
    assert view.attended_tokens == WINDOWED.sparsity.context(30) + WINDOWED.sparsity.context(10_010)


@pytest.mark.parametrize("costs", [WINDOWED, MOE])
def test_a_chunk_is_the_largest_whose_step_is_within_the_slo(costs):
    def step_s(tokens):
        return costs.work_s(step_work([part(799, 800), part(4000, 4000 + tokens)], costs.sparsity))

    chunk = chunk_within(0.25, costs, 1, costs.sparsity.context(800), 4000)
    assert step_s(chunk) <= 0.25 < step_s(chunk + 1)


def test_a_cpu_takes_larger_chunks_only_where_an_expert_would_get_few_rows():
    shares = (1, 8 / 128, 4 / 128, 10 / 512, 1 / 1000)
    assert [default_chunk_tokens("cpu", share) for share in shares] == [256, 256, 512, 1024, 1024]


def test_a_moe_delays_few_streams_more_than_many():
    def added_s(costs, streams):
        worker = WorkerView("d", "decode", costs, streams=streams, decoding=streams)
        predictor = Predictor(RoutingRequest(100, 2), ClusterView([worker], None, SIZES))
        return predictor.decode(worker).delay_s / streams, predictor.prefill(worker, 0).delay_s / streams

    assert added_s(MOE, 200) == pytest.approx(added_s(DENSE, 200), rel=0.01)
    assert added_s(MOE, 1)[0] == pytest.approx(added_s(DENSE, 1)[0] + 0.15 / 16 * 15 / 16)
    assert added_s(MOE, 1)[1] == pytest.approx(added_s(DENSE, 1)[1] + 0.15 * 15 / 16, rel=0.01)


def test_a_slow_link_is_worth_a_hand_off_only_if_little_state_crosses_it():
    def route(**kinds):
        workers = [WorkerView("p", "prefill", DENSE), WorkerView("d", "decode", DENSE, streams=4, decoding=4)]
        link, sizes = LinkView(LinkCosts(5e-4, 1 / 6e6)), StateSizes(24_000, 0, 2, NO_COMPRESSION, **kinds)
        best = place(RoutingRequest(2048, 16, route="remote"), ClusterView(workers, lambda *_: link, sizes))[0]
        return best.hand_off.link_s, best.restore_s

    link_s, restore_s = route(windowed=24_000, window=SlidingWindow(128))
    assert link_s == pytest.approx(128 * 24_000 / 6e6) and restore_s < route()[1] / 4


def test_steps_correct_and_fit_the_price_of_the_experts():
    draw, fit, costs = random.Random(0), PriceFit(), MOE._replace(expert_s=0.05)
    for _ in range(1000):
        rows = draw.choice([1, 2, 4, 16, 64])
        work = StepWork(1, streams=rows, experts=MOE.sparsity.experts(rows))
        fit.add(work, costs.work_s(work), MOE.work_s(work))
        costs = corrected(costs, work, MOE.work_s(work), memory_s=1.0)
    assert costs.expert_s == pytest.approx(MOE.expert_s, rel=0.15)
    calibration = fit.calibration(costs)
    assert calibration.expert_s == pytest.approx(MOE.expert_s, rel=0.02) and calibration.active_expert_share == 1 / 16


def draft_length(costs, chances):
    def experts_s(rows):
        return costs.pass_s(1 + rows) - costs.pass_s(1)

    step = StepPrice(1, costs.decode_s(1, 0), float("inf"), 255, 0.02, experts_s=experts_s)
    return choose_lengths([DraftOption(chances, costs.stream_s)], step)[0]


def test_a_doubtful_draft_pays_on_a_dense_model_and_not_on_a_moe():
    assert draft_length(DENSE, [0.6] * 8) >= 2 and draft_length(MOE, [0.6] * 8) == 0


def test_a_long_draft_pays_for_its_experts_although_its_first_token_does_not():
    few_experts = DENSE._replace(stream_s=1e-4, expert_s=0.04, sparsity=Sparsity(active_expert_share=1 / 4))
    assert draft_length(few_experts, [0.6]) == 0 and draft_length(few_experts, [0.6] + [1.0] * 14) == 15
