"""The network's model, and the comparison of links."""

import pytest

from kvrelay.bench.load.workload import Request
from kvrelay.planner.link_comparison import difference
from kvrelay.planner.simulator.cluster import HostPrices
from kvrelay.planner.simulator.replay import replay
from kvrelay.planner.simulator.traffic import paged
from kvrelay.routing.costs import LinkCosts
from tests.planner.test_plan import plan
from tests.planner.test_simulator import cluster, simulate


@pytest.fixture
def flags(tmp_path):
    rows = (f"{n / 4},{3000 + 170 * (n % 7)},60" for n in range(16))
    (trace := tmp_path / "t.csv").write_text("\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *rows]))
    return "llama-3-8b", f"--trace={trace}", "--devices=2", "--prefill=1", "--ttft-slo=250ms", "--tpot-slo=7ms"


@pytest.mark.parametrize(
    ("per_host", "shares_link", "seconds", "busy"), [(2, False, 100, 1), (2, True, 200, 1), (4, True, 10, 0)]
)
def test_a_hosts_workers_share_its_adapter_and_reach_each_other_without_it(per_host, shares_link, seconds, busy):
    host = HostPrices(per_host, shares_link, LinkCosts(0, 1e-5))
    simulated, requests = cluster(4, 2, "always-transfer", link=LinkCosts(0, 1e-4), host=host), [Request(1000, 2)] * 2
    assert max(attempt.seconds for attempt in simulate(requests, simulated)[0]) == pytest.approx(seconds, rel=0.01)
    outcome = replay(paged(requests), simulated)
    assert outcome.link_utilization.busiest == outcome.link_utilization.mean == pytest.approx(busy)
    assert outcome.wire_bytes == 2_000_000


@pytest.mark.parametrize(
    ("sharing", "adapters"),
    [([], 1), (["--link-per=gpu"], 4), (["--link-per=host"], 1), (["--link-per=host", "--devices-per-host=2"], 2)],
)
def test_without_a_trace_each_rate_is_priced_over_all_of_a_workers_adapters(sharing, adapters):
    answer = plan("llama-3-70b", "--link=3GB/s,1GB/s", "--link=2GB/s", *sharing, "--json")
    rates = [link["bytes_per_s"] for link in answer["links"] if link["source"] == "as given"]
    assert rates == [adapters * 1e9, adapters * 2e9, adapters * 3e9] and "Add --trace" in answer["caveats"][-1]


@pytest.mark.parametrize(
    ("merits", "within_noise", "suffices"),
    [
        ((104, 114, 94, 104, 99), True, True),
        ((97, 107, 87, 97, 97), False, True),
        ((92, 102, 82, 92, 92), False, False),  # The two links' own ranges overlap, but every pair agrees.
        ((92, 110, 82, 92, 92), True, None),
        ((100, 110, 90, 70, 100), True, None),
    ],
)
def test_a_link_is_judged_ordering_by_ordering(merits, within_noise, suffices):
    found = difference(merits, (100, 110, 90, 100, 100), resolution=0.02)
    assert (found.within_noise, found.suffices) == (within_noise, suffices)


def test_the_slowest_link_that_suffices_is_named(flags):
    answer = plan(*flags, "--link=400Gbit,100Mbit,200Gbit", "--json")
    comparison = answer["link_comparison"]
    assert comparison["simulated"] and comparison["sufficient_bytes_per_s"] == 25e9
    slow, enough, fastest = comparison["links"]
    assert (slow["difference"]["suffices"], enough["difference"]["suffices"]) == (False, True)
    assert fastest["difference"] is None
    assert "In simulation, 200 Gbit/s for each worker suffices, and 400 Gbit/s is not needed." in answer["summary"]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--time-scale=0.5"], "400 Gbit/s for each worker is needed"),
        (["--time-scale=1", "--pool-tokens=512"], "no link suffices"),
        (["--requests=2", "--length-scale=0.01"], "too short to compare links"),
    ],
)
def test_a_comparison_ends_in_a_plain_verdict(flags, extra, words):
    shown = plan(*flags, "--link=100Mbit,400Gbit", *extra)
    assert words in shown and "link per worker (simulated)" in shown
