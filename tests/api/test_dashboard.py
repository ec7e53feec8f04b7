"""What the gateway serves for the dashboard, and to whom."""

import asyncio
import gc
import json
import weakref
from types import SimpleNamespace

import pytest

from kvrelay import AsyncClient
from kvrelay.api.answer import Answer, PreparedRequest
from kvrelay.api.auth import Caller
from kvrelay.api.dashboard import shared_status
from kvrelay.api.dashboard.history import ENDED_KEPT, RUNNING_SHOWN, History
from kvrelay.api.dashboard.latency import PERIOD_S, PERIODS, Latency
from kvrelay.api.dashboard.trace import Trace
from kvrelay.api.request import Options, Prompt, Request
from kvrelay.gateway.request_runner import RequestRunner
from kvrelay.results import ClusterStatus
from tests.support.clusters import GREEDY, eventually, local_cluster
from tests.support.http import exchange, fetch

KEYS = {"api_key": ["red:red-key", "blue:blue-key"], "operator_key": ["root-key"]}
OPERATOR = Caller("operator", is_operator=True)


async def test_the_page_needs_no_key_and_may_load_nothing_from_elsewhere(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, **KEYS) as cluster:
        for path, kind in [("/", "text/html"), ("/dashboard/page/main.js", "text/javascript")]:
            status, headers, _ = await exchange(cluster.url + path)
            policy = headers["content-security-policy"]
            assert (status, headers.get_content_type(), headers["x-content-type-options"]) == (200, kind, "nosniff")
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        for name in ("absent.js", "routes.py", "..%2Froutes.py", "%2E%2E"):
            assert (await exchange(f"{cluster.url}/dashboard/page/{name}"))[0] == 404


async def test_a_tenant_sees_its_own_requests_and_latency_and_an_operator_sees_all(tiny_folder):
    async with local_cluster(tiny_folder, **KEYS) as cluster:
        ids = []
        for key in ("red-key", "blue-key", "blue-key"):
            async with AsyncClient(cluster.address, api_key=key) as client:
                ids.append((await client.generate("my diary", max_tokens=3, **GREEDY)).report.request_id)
        for key, own in [("red-key", ids[:1]), ("blue-key", ids[1:]), ("root-key", ids)]:
            _, headers, text = await exchange(
                f"{cluster.url}/dashboard/snapshot?follow={ids[0]}&follow={ids[1]}", key=key
            )
            snapshot = json.loads(text)
            assert [request["id"] for request in snapshot["requests"]] == own[::-1]
            assert {latency["overall"]["count"] for latency in snapshot["latencies"].values()} == {len(own)}
            assert "diary" not in text and headers["cache-control"] == "no-store"


REQUEST_TYPES = {Answer, PreparedRequest, RequestRunner}


def request_objects():
    return [found for found in gc.get_objects() if type(found) in REQUEST_TYPES]


async def test_nothing_that_holds_a_requests_text_or_tokens_outlives_it(tiny_folder):
    earlier = request_objects()
    async with local_cluster(tiny_folder) as cluster:
        request = Request([Prompt("prompt", "my diary")], Options(max_tokens=3, route="remote"))
        answer = await cluster.service.answer(request, Caller("anonymous"))
        await answer.whole()
        answer.close()
        holders = [weakref.ref(found) for found in request_objects() if not any(found is old for old in earlier)]
        assert {type(holder()) for holder in holders} == REQUEST_TYPES
        del answer
        await eventually(lambda: gc.collect() >= 0 and not any(holder() for holder in holders), "they were freed")
        assert len((await fetch(f"{cluster.url}/dashboard/snapshot"))[1]["requests"]) == 1


def remember(history, tenant, count, ends=True):
    for number in range(count):
        history.begin(trace := Trace(f"{tenant}-{number}-{ends}", tenant, number + 1.0, 1, 1))
        if ends:
            history.end(trace, "finished")


def test_a_busy_tenant_fills_only_its_own_list_and_its_share_of_an_operators():
    history = History()
    for tenant, count in (("quiet", 3), ("busy", 1000)):
        remember(history, tenant, count)
        remember(history, tenant, count, ends=False)
    assert len(history.recent(Caller("quiet"))) == 6
    assert len(history.recent(Caller("busy"))) == len(history.recent(OPERATOR)) == ENDED_KEPT + RUNNING_SHOWN
    assert sum(trace.tenant == "quiet" for trace in history.recent(OPERATOR)) == 6
    assert (history.running(Caller("quiet")), history.running(OPERATOR)) == (3, 1003)


def test_a_followed_request_is_listed_while_it_is_kept():
    history = History()
    remember(history, "busy", 100)
    remember(history, "busy", 100, ends=False)
    listed = {trace.id for trace in history.recent(Caller("busy"), {"busy-0-False", "busy-0-True"})}
    assert "busy-0-False" in listed and "busy-0-True" not in listed


def test_percentiles_are_close_and_forget_what_is_old():
    latency = Latency()
    for ms in range(1, 1001):
        latency.observe(ms / 1000, now=0)
    overall = latency.view(now=PERIOD_S).overall
    assert (overall.count, overall.p50_ms, overall.p95_ms) == pytest.approx((1000, 500, 950), rel=0.01)
    assert latency.view(now=PERIOD_S * PERIODS).overall is None
    for period in range(10 * PERIODS):
        latency.observe(0.0, now=period * PERIOD_S)
    assert latency.view(now=9 * PERIODS * PERIOD_S - 1).overall is None  # Older periods have been dropped.
    assert latency.view(now=10 * PERIODS * PERIOD_S - 1).overall.count == PERIODS


async def test_dashboards_share_an_inspection_and_do_not_wait_for_a_slow_one():
    clock, answers = SimpleNamespace(monotonic=lambda: 0.0), asyncio.Queue()
    status, inspections = shared_status.SharedStatus(lambda: inspect(), lambda: clock.monotonic()), []

    async def inspect():
        inspections.append(clock.monotonic())
        return ClusterStatus(model=await answers.get(), max_model_len=1, block_tokens=1)

    async def models():
        return {
            json.loads(bytes(seen))["model"] for seen in await asyncio.gather(*(status.encoded() for _ in range(5)))
        }

    answers.put_nowait("first")
    assert await models() == await models() == {"first"}
    clock.monotonic = lambda: 2.0
    assert await models() == {"first"}
    answers.put_nowait("second")
    await eventually(answers.empty, "the inspection ended")
    assert await models() == {"second"} and inspections == [0.0, 2.0]
