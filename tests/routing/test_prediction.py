"""A prediction is in plain seconds, and only the score weighs it."""

from dataclasses import replace

import pytest

from kvrelay.cache.windows import FoldedWindow, SlidingWindow
from kvrelay.routing.costs import Compression, ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.prediction import Candidate, Predictor
from kvrelay.routing.score import Scorer
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, SLOs, TierHit, WorkerView

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=0, stream_s=2e-3, context_s=0, project_s=1e-4)
SIZES = StateSizes(kv=1000, hidden=0, value_bytes=2, compression=Compression(1, 1e-9))
LINK = LinkView(LinkCosts(message_s=0, byte_s=3e-6))
IDLE = WorkerView("p", "prefill", COSTS)
BUSY = WorkerView("d", "decode", COSTS, backlog_s=0.5, streams=4, decoding=4)


def predict(route, prefill_worker, decode_worker, slos=None):
    request = RoutingRequest(prompt_tokens=100, output_tokens=11, restore_method="kv")
    predictor = Predictor(request, ClusterView([IDLE, BUSY], lambda *_: LINK, SIZES, slos or SLOs()))
    return predictor.predict(Candidate(route, predictor.prefill(prefill_worker, 0), predictor.decode(decode_worker)))


@pytest.mark.parametrize("slos", [SLOs(), SLOs(ttft_s=1, tpot_s=1)])
def test_a_local_request_queues_and_delays_each_stream_whatever_the_weights(slos):
    prediction = predict("local", BUSY, BUSY, slos)
    assert prediction.prefill.ttft_s == pytest.approx(0.5 + 0.1 + 0.018)
    assert prediction.tpot_s == pytest.approx(0.02)
    assert prediction.prefill.delay_s == pytest.approx(4 * 0.1)
    assert prediction.decode.delay_s == pytest.approx(4 * 10 * 2e-3)


def test_the_part_of_a_hand_off_that_outlasts_the_prefill_counts_in_tpot_and_not_in_ttft():
    prediction = predict("remote", IDLE, BUSY)
    assert prediction.prefill.ttft_s == pytest.approx(0.11)
    assert prediction.restore_s == pytest.approx(0.3 - 0.11)
    assert prediction.tpot_s == pytest.approx(0.02 + 0.19 / 10)
    assert prediction.prefill.delay_s == 0


@pytest.mark.parametrize(
    ("kinds", "loaded_bytes"),
    [
        ({}, 1024 * 1000),
        ({"windowed": 800, "window": SlidingWindow(128)}, 1024 * 200 + 128 * 800),
        ({"windowed": 800, "window": SlidingWindow(128), "hidden": 700}, 1024 * 200 + 128 * 800),
        ({"windowed": 800, "window": SlidingWindow(2048), "hidden": 700}, 1024 * 700),
        ({"snapshot": 50_000}, 1024 * 1000 + 50_000),
        ({"snapshot": 50_000, "windowed": 1000, "window": FoldedWindow(64, 64)}, 50_000),
    ],
)
def test_a_load_from_a_tier_is_priced_by_the_state_that_it_reads(kinds, loaded_bytes):
    request = RoutingRequest(prompt_tokens=1025, output_tokens=1, restore_method="kv")
    predictor = Predictor(request, ClusterView([IDLE], lambda *_: LINK, replace(SIZES, **kinds), SLOs()))
    prefill = predictor.prefill_after_load(IDLE, TierHit("disk", 1024, LINK.costs))
    assert prefill.ttft_s == pytest.approx(loaded_bytes * LINK.costs.byte_s + COSTS.prefill_s(1024, 1025))


def test_with_no_slos_the_cost_is_the_latency_plus_the_delay_to_others():
    score = Scorer(SLOs(), 11).score(predict("local", BUSY, BUSY))
    assert score == pytest.approx((0, 0.618 + 10 * 0.02 + 0.4 + 0.08))


@pytest.mark.parametrize(
    ("slos", "misses"), [(SLOs(0.7, 0.03), 0), (SLOs(0.6, 0.03), 1), (SLOs(0.7, 0.01), 1), (SLOs(0.6, 0.01), 2)]
)
def test_the_score_counts_each_slo_that_a_prediction_misses(slos, misses):
    assert Scorer(slos, 11).score(predict("local", BUSY, BUSY)).slo_misses == misses
