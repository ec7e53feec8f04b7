import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.cache.segments import Segment
from kvrelay.errors import UnavailableError
from kvrelay.routing.chunks import chunk_within
from kvrelay.routing.costs import Compression, ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.reasons import explain
from kvrelay.routing.routes import cannot_meet_ttft_slo, place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, SLOs, TierHit, WorkerView

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=7e-5)
SIZES = StateSizes(23_040, 33_408, value_bytes=2, compression=Compression(0.7, 3e-9), coarse=Compression(0.38, 6e-9))
FAST, SLOW = LinkView(LinkCosts(5e-4, 1 / 3e9)), LinkView(LinkCosts(5e-4, 1 / 6e6))
MODEST = LinkView(LinkCosts(5e-4, 1 / 25e6))
STREAMING = {"streams": 4, "decoding": 4, "context_tokens": 800}


def worker(name, **load):
    return WorkerView(name, "prefill" if name[0] == "p" else "decode", COSTS, **load)


def placements(workers, prompt=2048, output=64, link=FAST, slos=None, **request):
    return place(
        RoutingRequest(prompt, output, **request), ClusterView(workers, lambda *_: link, SIZES, slos or SLOs())
    )


def choice(*arguments, **keywords):
    best = placements(*arguments, **keywords)[0]
    return best.route, best.prefill.worker.id, best.decode.id


@pytest.mark.parametrize("link", [FAST, SLOW])
@pytest.mark.parametrize("prompt", [1, 20, 2048])
def test_on_an_idle_cluster_a_prompt_stays_local(prompt, link):
    assert choice([worker("p"), worker("d")], prompt, link=link) == ("local", "d", "d")


def test_a_long_prompt_beside_streams_goes_remote_and_the_reason_says_why():
    ranked = placements([worker("p"), worker("d", **STREAMING)])
    assert ranked[0].route == "remote"
    assert "local costs" in (reason := explain(ranked, forced=False)) and "stalling 4 streams 2,887 ms" in reason


def test_a_decode_worker_with_time_to_spare_takes_prompts_from_a_backed_up_pool():
    decode = worker("d", **STREAMING)
    assert [choice([worker("p", backlog_s=wait_s), decode])[0] for wait_s in (5, 20)] == ["remote", "local"]


def test_a_prefill_worker_decodes_when_moving_the_kv_cache_costs_more_than_it_gains():
    workers = [worker("p"), worker("d", **STREAMING)]
    assert [choice(workers, output=output, link=SLOW)[0] for output in (16, 2000)] == ["stay", "remote"]


@pytest.mark.parametrize(
    ("route", "holder", "cached", "link", "progressive"),
    [
        ("local", "p", 2032, MODEST, True),
        ("stay", "d", 2032, MODEST, True),
        ("remote", "d", 2032, MODEST, False),
        ("local", "p", 1024, MODEST, False),
        ("local", "p", 2032, FAST, False),
    ],
)
def test_a_copy_is_progressive_only_where_its_worker_decodes_and_gains(route, holder, cached, link, progressive):
    request = {"route": route, "cached_tokens": {holder: cached}, "link": link, "restore_method": "kv"}
    exact, asked = (placements([worker("p"), worker("d")], codec=c, **request)[0] for c in ("exact", "progressive"))
    assert asked.prefill.copy.progressive == progressive and not exact.prefill.copy.progressive
    assert (asked.prefill.ttft_s < 0.6 * exact.prefill.ttft_s) == progressive


@pytest.mark.parametrize(("bytes_per_s", "copies"), [(2e6, True), (1e5, False)])
def test_a_compacted_context_is_copied_whole_unless_building_it_is_sooner(bytes_per_s, copies):
    workers, link = [worker("p"), worker("d")], LinkView(LinkCosts(5e-4, 1 / bytes_per_s))
    request = {"prompt": 260, "link": link, "route": "local", "cached_tokens": {"p": 256}}
    assert placements(workers, **request)[0].prefill.ttft_s < 0.5  # Exact tokens would be recomputed.
    prefill = placements(workers, segments=[Segment(0, 2048, 16)], **request)[0].prefill
    assert (prefill.copy and prefill.copy.plan.kv) == (256 if copies else None)
    assert prefill.ttft_s > 2


def test_a_prompt_that_is_scored_is_priced_as_uncached_but_its_hand_off_is_not():
    workers, hit = [worker("p"), worker("d")], TierHit("host", 2032, FAST.costs)
    cached = {"cached_tokens": {"d": 1024}, "tier_hits": {"p": hit}}
    scored = {placement.route: placement for placement in placements(workers, scores_prompt=True, **cached)}
    assert {route: p.prefill for route, p in scored.items()} == {p.route: p.prefill for p in placements(workers)}
    assert scored["remote"].hand_off.kv == 1024


def test_transfers_that_share_a_link_count():
    workers = [worker("p"), worker("d", **STREAMING)]
    assert [choice(workers, link=FAST._replace(backlog_s=wait_s))[0] for wait_s in (0, 9)] == ["remote", "stay"]


def test_a_hand_off_expects_earlier_ones_to_be_streaming_and_so_recomputes_less():
    def recomputed(decoding):
        return placements([worker("p"), worker("d", decoding=decoding)], link=SLOW, route="remote")[
            0
        ].hand_off.recompute

    assert recomputed(0) > recomputed(4) == 0


@pytest.mark.parametrize("route", [None, "remote"])
def test_the_worker_that_prefilled_the_last_turn_copies_only_its_answer(route):
    workers = [worker("p0"), worker("p1"), worker("d", streams=40, decoding=40)]
    link, cached = LinkView(LinkCosts(5e-4, 1 / 1e8)), {"p1": 8000, "d": 8400}
    prefill = placements(workers, 8500, link=link, cached_tokens=cached, route=route)[0].prefill
    assert (prefill.worker.id, prefill.copy.source, prefill.copy.plan.kv > 300) == ("p1", "d", True)


def test_a_popular_prefix_spreads_once_waiting_costs_more_than_copying():
    def best(wait_s):
        workers = [worker("d0", backlog_s=wait_s), worker("d1"), worker("d2", backlog_s=9)]
        return placements(workers, link=SLOW, cached_tokens={"d0": 2032})[0].prefill

    assert (best(1.0).worker.id, best(1.0).copy) == ("d0", None)
    assert (best(2.5).worker.id, best(2.5).copy[:2]) == ("d1", ("d0", 2032))


def test_a_full_worker_is_passed_over_for_a_busier_one_with_room():
    full = worker("d0", decoding=1, context_tokens=3000, free_tokens=0)
    others = [worker("p"), worker("d1", decoding=2, context_tokens=3000)]
    assert [choice([*others, d0], route="remote")[2] for d0 in (full._replace(free_tokens=4096), full)] == ["d0", "d1"]


def test_the_decode_worker_that_lacks_least_wins_even_when_prefill_would_hide_the_transfer():
    workers = [worker("p"), worker("d0"), worker("d1"), worker("d2")]
    assert choice(workers, route="remote", cached_tokens={"d2": 512})[2] == "d2"


@pytest.mark.parametrize("close", [("p0", "d1"), ("p1", "d0"), ("p1", "d1")], ids="-".join)
def test_the_one_pair_with_a_fast_link_beats_the_two_idlest_workers(close):
    workers = [worker("p0"), worker("p1", backlog_s=0.1)]
    workers += [worker("d0", **STREAMING), worker("d1", streams=5, decoding=5, context_tokens=900)]
    cluster = ClusterView(workers, lambda *pair: FAST if pair == close else SLOW, SIZES)
    [best] = place(RoutingRequest(2048, 64, route="remote"), cluster)
    assert (best.prefill.worker.id, best.decode.id) == close


def test_an_slo_comes_before_the_least_cost():
    workers = [worker("p", backlog_s=5), worker("d", **STREAMING)]
    assert choice(workers, slos=SLOs(ttft_s=4))[0] == "local"
    workers = [worker("p"), worker("d", streams=40, decoding=40)]
    assert [choice(workers, slos=SLOs(tpot_s=tpot_slo_s))[0] for tpot_slo_s in (0.1, 0.03)] == ["remote", "stay"]


def test_whether_a_prompt_can_meet_the_ttft_slo_depends_on_its_length_and_not_on_the_load():
    slos = SLOs(ttft_s=COSTS.prefill_s(0, 400), tpot_s=1e-3)
    busy = [worker("d", backlog_s=60, **STREAMING)]
    assert [cannot_meet_ttft_slo(placements(busy, prompt, slos=slos), slos) for prompt in (400, 401)] == [
        False,
        True,
    ]


def test_the_best_of_many_workers_is_found():
    workers = [worker(f"p{i}", backlog_s=1 + abs(i - 20)) for i in range(32)]
    workers += [worker(f"d{i}", streams=9, decoding=9 + abs(i - 7)) for i in range(32)]
    assert choice(workers) == ("remote", "p20", "d7")


@pytest.mark.parametrize(
    ("route", "names", "missing"),
    [("remote", "d", "prefill"), ("remote", "p", "decode"), ("local", "p", "decode"), (None, "", "decode")],
)
def test_a_route_without_its_worker_names_the_role(route, names, missing):
    with pytest.raises(UnavailableError, match=f"needs a {missing} worker"):
        placements(list(map(worker, names)), route=route)


@pytest.mark.parametrize("position", [0, 500, 8000])
def test_a_chunk_is_the_largest_whose_step_meets_the_tpot_slo(position):
    def step_s(tokens):
        return COSTS.decode_s(4, 800) + COSTS.prefill_s(position, position + tokens) - COSTS.step_s

    chunk = chunk_within(0.25, COSTS, 4, 800, position)
    assert step_s(chunk) <= 0.25 < step_s(chunk + 1)


def test_under_a_loose_tpot_slo_queues_even_out_before_the_ttft_slo_is_reached():
    workers = [worker("p", backlog_s=2), worker("d", **STREAMING)]
    assert [choice(workers, output=500, slos=t)[0] for t in (None, SLOs(8, 0.3))] == ["remote", "local"]


def test_slowing_streams_counts_in_full_where_they_fill_the_pool():
    workers = [worker("p", backlog_s=2), worker("d", streams=4, decoding=4, context_tokens=40_000, free_tokens=2048)]
    ranked = [placement.route for placement in placements(workers, output=500, slos=SLOs(8, 0.6))]
    assert ranked.index("remote") < ranked.index("local")


def test_a_prefill_worker_is_not_slowed_for_long_to_save_one_request_unless_its_link_is_what_holds_it_back():
    workers = [worker("p"), worker("d", streams=40, decoding=40)]
    routes = [choice(workers, 256, 200, link, SLOs(5, 0.04))[0] for link in (FAST, SLOW)]
    assert routes == ["remote", "stay"]


@given(st.randoms(use_true_random=False))
def test_workers_that_are_passed_over_unpriced_are_never_the_best(draw):
    workers = [
        worker(f"d{n}", backlog_s=draw.uniform(0, 3), streams=(streams := draw.randint(0, 9)), decoding=streams)
        for n in range(12)
    ]
    request = {"cached_tokens": {w.id: 16 * draw.randint(0, 100) for w in workers}, "restore_method": "recompute"}
    alone = [placements([each], **request)[0].score.cost_s for each in workers]
    assert placements(workers, **request)[0].score.cost_s == min(alone)


@pytest.mark.parametrize(("link", "backlog_s", "misses"), [(SLOW, 1.0, 1), (SLOW, 0.0, 0), (FAST, 1.0, 0)])
def test_a_hand_off_that_lags_misses_the_tpot_slo_on_a_worker_whose_prompts_fill_its_steps(link, backlog_s, misses):
    workers = [worker("p"), worker("d", backlog_s=backlog_s, **STREAMING)]
    [remote] = placements(workers, output=500, link=link, slos=SLOs(10, 0.05), route="remote", restore_method="kv")
    assert remote.score.slo_misses == misses


def test_a_prefill_worker_lends_its_pool_to_full_decode_workers_where_a_stream_costs_it_little():
    def route(tpot_slo_s, free_tokens):
        decode = worker("d", streams=8, decoding=8, context_tokens=20_000, free_tokens=free_tokens)
        return choice([worker("p"), decode], 512, 200, FAST, SLOs(5, tpot_slo_s))[0]

    assert [route(0.5, 1 << 30), route(0.5, 1000), route(None, 1000)] == ["remote", "stay", "remote"]


def test_a_worker_with_no_free_slot_is_passed_over_until_its_first_stream_is_about_to_end():
    def chosen(first_end_steps):
        full = worker("d0", decoding=8, free_slots=0, first_end_steps=first_end_steps)
        return choice([full, worker("d1", decoding=20)], prompt=5)[2]

    assert [chosen(1), chosen(900)] == ["d0", "d1"]


def test_with_no_slo_a_chunk_beside_streams_shrinks_only_deep_in_a_long_prompt():
    assert chunk_within(None, COSTS, 4, 800, 2000) == chunk_within(None, COSTS, 0, 0, 30_000) == COSTS.chunk_tokens
    chunk = chunk_within(None, COSTS, 4, 800, 30_000)
    assert COSTS.prefill_s(30_000, 30_000 + chunk) == pytest.approx(
        2 * COSTS.prefill_s(0, COSTS.chunk_tokens), rel=0.05
    )


STAGED_SIZES = dataclasses.replace(SIZES, layers=30)


def stages(workers, prompt=4096, link=FAST, sizes=STAGED_SIZES, **request):
    views = [view if view.processor else view._replace(processor=view.id) for view in workers]
    best = place(RoutingRequest(prompt, 64, may_pipeline=True, **request), ClusterView(views, lambda *_: link, sizes))[
        0
    ]
    return (
        [(stage.worker, len(stage.layers)) for stage in best.prefill.pipeline.stages] if best.prefill.pipeline else []
    )


def test_a_long_prompts_layers_are_divided_by_speed_among_idle_workers():
    slow = worker("p1")._replace(compute=COSTS._replace(token_s=2e-3, pair_s=8e-7))
    assert stages([worker("p0"), slow, worker("d")]) == [("p0", 12), ("p1", 6), ("d", 12)]
    assert stages([worker("p0"), worker("p1"), worker("d", **STREAMING)]) == [("p1", 15), ("p0", 15)]


@pytest.mark.parametrize(
    ("helper", "last", "options"),
    [
        ({}, {}, {"prompt": 300}),
        ({}, {}, {"link": LinkView(LinkCosts(5e-4, 1 / 1e6))}),
        ({}, {}, {"sizes": SIZES}),
        ({}, {}, {"cached_tokens": {"d": 3900}}),
        ({"backlog_s": 1.0}, {}, {}),
        ({"processor": "d"}, {}, {}),
        ({}, {"free_tokens": 100, **STREAMING}, {}),
    ],
)
def test_there_is_no_pipeline_where_it_would_not_gain(helper, last, options):
    assert stages([worker("p", **helper), worker("d", **last)], **options) == []
