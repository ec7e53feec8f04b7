"""The dashboard's timelines, for each route, restore method and failure."""

import asyncio
from collections import Counter
from dataclasses import asdict

import pytest

from kvrelay import KvrelayError
from kvrelay.engine.restore import POLL_S
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, Brake, Valve, empty_pools, eventually, fail_steps, local_cluster
from tests.support.engines import fix_costs
from tests.support.http import fetch

PROMPT = tiny.prompt(200, "timelines")
WHOLE_BLOCKS = 192


@pytest.fixture(autouse=True)
def _brakes_may_hold_for_long(monkeypatch):
    monkeypatch.setattr("kvrelay.engine.watchdog.HANG_S", 1e9)


@pytest.fixture
async def cluster(multi_head_folder):
    async with local_cluster(multi_head_folder) as cluster:
        yield cluster


async def newest(cluster, condition=lambda request: True):
    seen = []

    async def holds():
        seen[:] = (await fetch(f"{cluster.url}/dashboard/snapshot"))[1]["requests"]
        return seen and condition(seen[0])

    await eventually(holds, "the newest request was as expected")
    assert all(0 <= bar["start_ms"] <= bar["end_ms"] <= seen[0]["duration_ms"] for bar in seen[0]["bars"])
    return seen[0]


def lanes(request, measured=True):
    """Return each lane that was used on each worker, with its tokens."""
    tokens = Counter()
    for bar in request["bars"]:
        if bar["measured"] == measured and bar["lane"] != "queue":
            tokens[bar["lane"], bar["worker"]] += bar["tokens"]
    return dict(tokens)


def bars(request, lane):
    return [bar for bar in request["bars"] if bar["lane"] == lane]


@pytest.mark.parametrize(
    ("way", "restoring"), [("kv", ["transfer"]), ("hidden", ["transfer", "projection"]), ("recompute", ["recompute"])]
)
async def test_a_hand_off_has_a_lane_for_each_part_and_agrees_with_its_report(cluster, way, restoring):
    report = (await cluster.client.generate(PROMPT, max_tokens=5, **SPLIT | {"restore": way})).report
    request = await newest(cluster)
    expected = {("prefill", "prefill-0"): 0, ("decode", "decode-0"): 0}
    assert lanes(request) == expected | {(lane, "decode-0"): len(PROMPT) for lane in restoring}
    assert not lanes(request, measured=False)
    assert all(bar["source"] == f"prefill-0 over {report.transport}" for bar in bars(request, "transfer"))

    [attempt], [queue], [prefill] = request["attempts"], bars(request, "queue"), bars(request, "prefill")
    assert (request["id"], request["state"], request["output_tokens"]) == (report.request_id, "finished", 5)
    assert (attempt["reason"], attempt["predicted_ms"]) == (report.reason, asdict(report.predicted_ms))
    assert attempt["actual_ms"].items() < asdict(report.ms).items() and len(attempt["actual_ms"]) == 3
    assert (queue["start_ms"], queue["end_ms"]) == (0, prefill["start_ms"])
    assert prefill["end_ms"] - prefill["start_ms"] == pytest.approx(report.ms.prefill, abs=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"route": "local", "max_tokens": 3}, [("prefill", "decode-0"), ("decode", "decode-0")]),
        ({"route": "stay", "max_tokens": 3, "n": 3}, [("prefill", "prefill-0"), ("decode", "prefill-0")]),
        ({"route": "local", "max_tokens": 1}, [("prefill", "decode-0")]),
        ({"route": "remote", "max_tokens": 1}, [("prefill", "prefill-0")]),
    ],
)
async def test_a_request_that_moves_no_kv_cache_has_no_lane_for_it(cluster, options, expected):
    await cluster.client.generate(PROMPT, **GREEDY | options)
    request = await newest(cluster)
    assert list(lanes(request)) == expected and not lanes(request, measured=False)
    assert request["attempts"][0]["report"] and request["choices"] == options.get("n", 1)


async def test_a_copied_prefix_is_a_transfer_and_a_projection_before_the_prefill(cluster, monkeypatch):
    await cluster.client.generate(PROMPT, max_tokens=1, route="stay")
    for worker in cluster.workers.values():
        fix_costs(worker.engine, token_s=0.1)
    for route in ("stay", "local"):  # These requests bring the new costs to the gateway.
        await cluster.client.generate([1], max_tokens=1, route=route)
    await cluster.client.generate(PROMPT, max_tokens=2, route="local", restore="hidden", **GREEDY)
    request = await newest(cluster)
    assert lanes(request)["transfer", "decode-0"] == lanes(request)["projection", "decode-0"] == WHOLE_BLOCKS
    assert bars(request, "transfer")[0]["source"].startswith("prefill-0 over ")
    assert bars(request, "projection")[-1]["end_ms"] <= bars(request, "prefill")[0]["start_ms"]


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_load_is_a_transfer_from_its_tier(tiny_folder, tier):
    async with local_cluster(tiny_folder, prefill=0, **{f"{tier}_cache": "8MiB"}) as cluster:
        await cluster.client.generate(PROMPT, max_tokens=2, **GREEDY)
        await empty_pools(cluster)
        await cluster.client.generate(PROMPT, max_tokens=2, restore="kv", **GREEDY)
        request = await newest(cluster)
        assert lanes(request)["transfer", "decode-0"] == WHOLE_BLOCKS
        assert {bar["source"] for bar in bars(request, "transfer")} == {f"its {tier} cache"}


async def test_work_is_awaited_until_its_worker_reports_it(cluster):
    prefill, decode = Brake(cluster.workers["prefill-0"]), Brake(cluster.workers["decode-0"])
    answer = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=5, **SPLIT | {"restore": "hidden"}))
    request = await newest(cluster, lambda request: lanes(request, measured=False))
    assert list(lanes(request, measured=False)) == [("prefill", "prefill-0"), ("transfer", "decode-0")]
    assert (request["state"], request["attempts"][0]["actual_ms"], lanes(request)) == ("running", {}, {})

    prefill.release()
    request = await newest(cluster, lambda request: len(lanes(request)) == 2)
    assert list(lanes(request, measured=False)) == [("projection", "decode-0")]
    [attempt] = request["attempts"]
    assert list(attempt["actual_ms"]) == ["queue", "prefill"] and "ended the answer" not in attempt["reason"]

    decode.release()
    await answer
    assert not lanes(await newest(cluster), measured=False)


async def test_a_transfer_does_not_begin_while_its_source_has_computed_nothing(cluster):
    brake = Brake(cluster.workers["prefill-0"])
    answer = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=5, **SPLIT))
    await brake.held()
    [link] = cluster.workers["decode-0"].agent.links.values()
    await eventually(lambda: link.pending_bytes, "the state was asked for")
    held_ms = (await newest(cluster))["duration_ms"]
    await asyncio.sleep(2 * POLL_S)  # timers fire in order, so the restore has ticked by then
    brake.release()
    await answer
    assert bars(await newest(cluster), "transfer")[0]["start_ms"] >= held_ms


async def test_a_cancelled_request_keeps_what_was_known_of_it(cluster):
    brake = Brake(cluster.workers["decode-0"])
    answer = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=5, route="local"))
    await brake.held()
    answer.cancel()
    request = await newest(cluster, lambda request: request["state"] == "cancelled")
    brake.release()
    assert list(lanes(request, measured=False)) == [("prefill", "decode-0")] and request["ttft_ms"] is None


async def test_a_failed_request_says_why(cluster):
    for worker in cluster.workers.values():
        fail_steps(worker, "out of luck")
    with pytest.raises(KvrelayError):
        await cluster.client.generate(PROMPT, max_tokens=5, route="local")
    request = await newest(cluster)
    assert request["state"] == "failed" and "out of luck" in request["problem"]


async def test_a_request_that_moved_has_both_attempts_in_order(cluster):
    brake = Brake(cluster.workers["decode-0"], steps=5)
    answer = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=20, **SPLIT))
    await newest(cluster, lambda request: request["output_tokens"] == 6)
    cluster.workers["decode-0"].close()
    brake.release()
    await answer
    request = await newest(cluster)
    before, after = bars(request, "decode")
    assert [attempt["interruption"] for attempt in request["attempts"]] == ["decode-0 was lost after 6 tokens", None]
    assert (request["moves"], before["worker"], after["worker"]) == (1, "decode-0", "prefill-0")
    assert before["end_ms"] <= request["attempts"][0]["ended_ms"] <= after["start_ms"]


async def test_a_broken_link_is_a_transfer_followed_by_recomputing(tiny_folder):
    valve = Valve()
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        valve.allow(10_000)
        answer = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=5, **SPLIT))
        await newest(cluster, lambda request: request["output_tokens"])
        valve.cut()
        computed = (await answer).report.tokens.computed
        tokens = lanes(await newest(cluster))
        assert 0 < computed == tokens["recompute", "decode-0"] == len(PROMPT) - tokens["transfer", "decode-0"]
