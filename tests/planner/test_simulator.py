"""The simulator, on cases that can be worked out by hand and on random ones."""

import random
from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.bench.load.workload import Request, poisson, scaled
from kvrelay.cache.windows import FoldedWindow, SlidingWindow
from kvrelay.engine.admission import decide_admissions
from kvrelay.engine.engine import Engine
from kvrelay.models.shape import find_shape
from kvrelay.planner.comparison import compare
from kvrelay.planner.hardware import LINKS, NO_COMPRESSION
from kvrelay.planner.simulator.attempt import SimulatedAttempt
from kvrelay.planner.simulator.clock import Clock
from kvrelay.planner.simulator.cluster import Cluster, Policy, TierPrices, WorkerPrices
from kvrelay.planner.simulator.gateway import SimulatedGateway
from kvrelay.planner.simulator.replay import replay
from kvrelay.planner.simulator.search import best_result, climb
from kvrelay.planner.simulator.traffic import paged
from kvrelay.planner.worker_profile import HardwareOptions, from_presets
from kvrelay.routing.costs import BATCH_CLASSES, ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.views import SLOs, WorkerView
from tests.support.engines import load, step, submit

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=7e-5)
SIZES = StateSizes(kv=1000, hidden=2000, value_bytes=2, compression=NO_COMPRESSION)
KINDS = {
    "mixed windows": replace(SIZES, hidden=0, windowed=800, window=SlidingWindow(128)),
    "only windows": replace(SIZES, hidden=0, windowed=1000, window=SlidingWindow(128)),
    "hybrid": replace(SIZES, hidden=0, snapshot=300_000),
    "only recurrent": replace(SIZES, kv=0, hidden=0, snapshot=300_000),
    "retention": replace(SIZES, hidden=0, snapshot=250_000, windowed=1000, window=FoldedWindow(256, 64)),
}


def cluster(workers=1, prefill=0, policy="kvrelay", slos=None, **prices):
    usual = {"compute": COSTS, "sizes": SIZES, "pool_tokens": 1 << 20, "link": LinkCosts(0, 1e-12)}
    worker = WorkerPrices(**usual | prices)
    return Cluster(worker=worker, workers=workers, prefill=prefill, policy=policy, slos=slos or SLOs())


def simulate(requests, simulated):
    """Return the attempts in order of arrival, and their gateway."""
    traffic, clock, attempts = paged(requests), Clock(), []
    gateway = SimulatedGateway(clock, simulated, traffic, [])

    def arrive(name, arrival):
        attempts.append(SimulatedAttempt(name, arrival, gateway, lambda _: None))

    for number, arrival in enumerate(traffic.arrivals):
        clock.at(arrival.at_s, partial(arrive, str(number), arrival))
    clock.run()
    return attempts, gateway


def shared(at_s, *ids, output=2):
    return Request(512 * len(ids) + 1, output, at_s, ids, 512)


def test_a_lone_request_takes_what_the_cost_model_says():
    [attempt], _ = simulate([Request(700, 300)], cluster())
    assert attempt.ttft_s == pytest.approx(COSTS.prefill_s(0, 700))
    assert attempt.seconds - attempt.ttft_s == pytest.approx(sum(COSTS.decode_s(1, n) for n in range(701, 1000)))


@pytest.mark.parametrize("at_s", [0.2, 0.731, 2.5])
def test_a_prompt_joins_a_run_of_decode_steps_at_the_next_boundary(at_s):
    now, context = COSTS.prefill_s(0, 100), 101
    while now < at_s:
        now, context = now + COSTS.decode_s(1, context), context + 1
    attempts, _ = simulate([Request(100, 400), Request(200, 1, at_s)], cluster())
    assert at_s + attempts[1].ttft_s == pytest.approx(now + COSTS.decode_s(1, context) + 0.2 + 4e-7 * 200**2 / 2)


def test_a_decode_step_takes_the_factor_of_its_batch_size():
    factors = (1.0, 1.0, 3.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    for streams, factor in ((2, 1), (3, 3), (4, 3), (5, 1)):
        requests = paged([Request(16, 500)] * streams)
        plain, scaled_up = (replay(requests, cluster(**prices)) for prices in ({}, {"batch_factors": factors}))
        assert scaled_up.gap_ms.p50 == pytest.approx(factor * plain.gap_ms.p50, rel=0.01)


def test_chunks_shrink_to_keep_the_tpot_slo_when_decode_steps_are_slower_than_their_price():
    slow = cluster(slos=SLOs(None, 0.1), batch_factors=(3.0,) * BATCH_CLASSES)
    assert 95 < replay(paged([Request(16, 600), Request(3000, 1, 0.1)]), slow).gap_ms.p99 <= 100.5


def test_a_tpot_slo_bounds_the_itl_beside_a_long_prompt():
    requests = paged([Request(16, 600), Request(3000, 1, 0.1)])
    free, bounded = (replay(requests, cluster(slos=SLOs(None, gap_s))).gap_ms.p99 for gap_s in (None, 0.05))
    assert free > 256 and 45 < bounded <= 50


def test_gaps_begin_at_the_second_token_as_a_benchmarks_do():
    # The first request's second token shares a step with the other's whole prompt.
    def gap_ms(output):
        return replay(paged([Request(16, output)] * 2), cluster(compute=COSTS._replace(chunk_tokens=16))).gap_ms

    assert gap_ms(2) is None
    assert gap_ms(3).p99 == pytest.approx(1000 * COSTS.decode_s(2, 2 * 16 + 3))


@pytest.mark.parametrize(("prefill", "decode", "waves"), [(1, 4, 4), (4, 1, 4), (4, 4, 1)])
def test_transfers_share_their_senders_link_and_their_receivers(prefill, decode, waves):
    slow = cluster(prefill + decode, prefill, "always-transfer", link=LinkCosts(0, 1e-4))
    attempts, _ = simulate([Request(1000, 2)] * 4, slow)
    assert max(attempt.seconds for attempt in attempts) == pytest.approx(100 * waves, rel=0.01)


def test_on_a_slow_link_kvrelay_copies_a_prefix_and_recomputes_its_front_at_once():
    # The one worker that has the prefix is kept busy by a request that extends it.
    requests = [shared(0, 1, 2, 3, 4), shared(10, 1, 2, 3, 4, *range(10, 40)), shared(10.1, 1, 2, 3, 4)]
    slow = cluster(2, link=LinkCosts(0, 1.5e-6))
    outcome, (attempts, _) = replay(paged(requests), slow), simulate(requests, slow)
    assert 0.3 < outcome.wire_bytes / (2048 * SIZES.kv) < 0.7
    assert attempts[2].ttft_s < 0.6 * min(COSTS.prefill_s(0, 2048), 2048 * 1.5e-3)


def test_hidden_states_are_shipped_where_they_are_smaller():
    requests = [Request(16, 2000), *(Request(1024, 2000, 1 + n) for n in range(2))]
    halved = cluster(2, 1, sizes=replace(SIZES, hidden=500), link=LinkCosts(0, 3e-6))
    outcome = replay(paged(requests), replace(halved, knows_lengths=True))
    assert outcome.routes["remote"] == 2 and outcome.wire_bytes < 0.6 * 2048 * SIZES.kv


def test_a_finite_pool_forgets_and_a_host_cache_remembers():
    traffic = paged([shared(10 * n, n % 3, 10 + n % 3) for n in range(6)])
    host = {"host": TierPrices(10**9, LinkCosts(0, 1e-10))}
    shares = [
        replay(traffic, cluster(**prices)).cached_share
        for prices in ({}, {"pool_tokens": 1536}, {"pool_tokens": 1536, "tiers": host})
    ]
    assert shares == [traffic.reusable_share, 0, traffic.reusable_share] and traffic.reusable_share > 0.49


def test_requests_that_come_together_compute_their_prefix_once():
    attempts, _ = simulate([shared(0, 1, 2, 3, 4)] * 6, cluster(3))
    assert sorted(attempt.cached_tokens for attempt in attempts) == [0] + [2048] * 5


@pytest.mark.parametrize(("scale", "reusable"), [(1, 1024), (1 / 32, 32), (0.1, 96)])
def test_only_an_equal_prefix_is_shared_at_any_scale(scale, reusable):
    requests = scaled([shared(0, 1, 2, 3), shared(1, 1, 2, 4), shared(2, 9, 2, 3)], scale, 1)
    assert [arrival.reusable_tokens for arrival in paged(requests).arrivals] == [0, reusable, 0]


def test_a_request_longer_than_the_pool_is_refused_and_counts_as_a_miss():
    outcome = replay(paged([Request(5000, 2), Request(100, 2, 1)]), cluster(pool_tokens=4096))
    assert (outcome.refused, outcome.slo_share, outcome.routes) == (1, 0.5, {"local": 1})


@settings(max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    policy=st.sampled_from(get_args(Policy)),
    byte_s=st.sampled_from([1e-12, 1e-6, 1e-5]),
    pool_tokens=st.sampled_from([3584, 8192, 10**6]),
    slos=st.sampled_from([SLOs(), SLOs(1, 0.03)]),
    sizes=st.sampled_from([SIZES, replace(SIZES, hidden=500), *KINDS.values()]),
    snapshot_slots=st.sampled_from([4, 512]),
    window_tokens=st.sampled_from([16, None]),
    tier_bytes=st.sampled_from([0, 10**5, 10**7]),
    knows_lengths=st.booleans(),
)
def test_every_request_ends_and_nothing_stays_held(
    seed, policy, byte_s, pool_tokens, slos, sizes, snapshot_slots, window_tokens, tier_bytes, knows_lengths
):
    draw = random.Random(seed)
    requests = [
        shared(at_s, *draw.choices(range(2), k=draw.randint(0, 6)), output=draw.choice([1, 2, 300]))
        for at_s in sorted(draw.uniform(0, draw.choice([0, 5, 60])) for _ in range(30))
    ]
    prices = {"link": LinkCosts(5e-4, byte_s, 1e-9), "pool_tokens": pool_tokens, "sizes": sizes}
    prices |= {"snapshot_slots": snapshot_slots, "window_tokens": window_tokens}
    tiers = {"disk": TierPrices(tier_bytes, LinkCosts(1e-4, 1e-6))} if tier_bytes else {}
    simulated = cluster(4, 0 if policy == "colocated" else 2, policy, slos, tiers=tiers, **prices)
    attempts, gateway = simulate(requests, replace(simulated, knows_lengths=knows_lengths, threshold_tokens=1000))
    assert len(attempts) == 30 and all(0 < attempt.ttft_s <= attempt.seconds for attempt in attempts)
    for name, worker in gateway.workers.items():
        assert worker.view([], True) == WorkerView(name, name.split("-")[0], COSTS, free_tokens=pool_tokens)
        assert not any(group.pool.held for group in worker.scheduler.cache.groups.values())
        assert not (worker.scheduler.sequences or gateway.inflight)
    assert not any(link.sending.payloads or link.receiving.payloads for link in gateway.network.links)


def test_a_full_pool_preempts_a_stream_which_then_waits_for_the_other_to_end():
    requests = [Request(512, 600), Request(512, 600, 0.6)]
    roomy, tight = (simulate(requests, cluster(pool_tokens=tokens))[0] for tokens in (4096, 1536))
    assert tight[1].ttft_s == roomy[1].ttft_s
    assert tight[0].seconds < roomy[0].seconds and tight[1].seconds > 1.3 * roomy[1].seconds


def test_one_edit_to_the_admission_rule_changes_both_the_server_and_the_simulator(tiny_folder, monkeypatch):
    def overlaps():
        engine = Engine(load(tiny_folder), 256)
        for token in (1, 2):
            submit(engine, [token], max_tokens=2)
        first, second = simulate([Request(16, 100)] * 2, cluster())[0]
        return len(step(engine).sequences) == 2, second.ttft_s < first.seconds

    def one_at_a_time(waiting, admitted, cache, chunk_tokens, max_sequences):
        return decide_admissions(waiting, admitted, cache, chunk_tokens, 1)

    assert overlaps() == (True, True)
    monkeypatch.setattr("kvrelay.engine.lifecycle.decide_admissions", one_at_a_time)
    assert overlaps() == (False, False)


def test_the_search_finds_the_rate_that_the_workers_can_keep_up():
    traffic = paged([Request(512, 1, at_s) for at_s in range(400)])
    result = best_result(traffic, cluster(2, slos=SLOs(1.2)), range(1), None)
    assert result.goodput == pytest.approx(2 / COSTS.prefill_s(0, 512), rel=0.03) and not result.at_least


@pytest.mark.parametrize(("ttft_s", "goodput", "at_least"), [(0.1, False, False), (1000, True, True)])
def test_the_search_ends_when_every_rate_fails_or_passes(ttft_s, goodput, at_least):
    traffic = paged([Request(512, 1, at_s) for at_s in range(10)])
    result = best_result(traffic, cluster(3, slos=SLOs(ttft_s)), range(1, 3), None)
    assert (bool(result.goodput), result.at_least) == (goodput, at_least)


@pytest.mark.parametrize(
    ("merits", "start"), [((6, 4, 5, 7, 3), 2), ((8, 4, 5, 7, 3), 2), ((8, 9, 1, 2, 3), 4), ((1, 9, 1, 2, 3), 4)]
)
def test_the_search_finds_the_highest_peak(merits, start):
    seen = [merits[start]]

    def improves(split):
        seen.append(merits[split])
        return seen[-1] == max(seen)

    assert merits[climb(start, range(len(merits)), improves)] == max(merits)


@pytest.mark.slow
@pytest.mark.parametrize(("link", "gap_s", "pays"), [("10gbit", 0.05, False), ("400gbit", 0.009, True)])
def test_kvrelay_keeps_up_with_the_best_fixed_policy_and_splits_only_where_that_pays(link, gap_s, pays, monkeypatch):
    monkeypatch.setattr("kvrelay.planner.simulator.search.REORDERINGS", 2)
    draw = random.Random(0)
    requests = [Request(draw.randint(500, 6000), draw.randint(20, 200)) for _ in range(400)]
    prices = from_presets(find_shape("llama-3-8b"), HardwareOptions(adapters=(LINKS[link],)), 8192).prices
    simulated = Cluster(worker=prices, workers=6, prefill=0, slos=SLOs(0.7, gap_s), threshold_tokens=1000)
    comparison = compare(paged(poisson(requests, 1, 0)), simulated, range(1, 6), None, lambda _: None)
    kvrelay, *others = (result.goodput for result in comparison.policies)
    assert kvrelay >= 0.95 * max(others) and comparison.splitting_pays == pays == (comparison.prefill > 0)
