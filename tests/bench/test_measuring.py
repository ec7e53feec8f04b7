"""Tests of the load generator's arithmetic, against a fake server on a virtual clock."""

import asyncio
import selectors
import time
from dataclasses import dataclass, field

import pytest

from kvrelay.bench.load.driver import Driver
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.bench.load.scenarios import LoadOptions, Scenario
from kvrelay.bench.load.targets import Progress
from kvrelay.bench.load.workload import Request, poisson
from kvrelay.errors import InvalidRequestError, OverloadedError

SLO = Slo(2.5, 0.04, 0.25)


@pytest.fixture
def run(monkeypatch):
    class VirtualClock(selectors.DefaultSelector):
        now = 0.0

        def select(self, timeout=None):
            self.now += timeout
            return []

    clock = VirtualClock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
        yield runner.run


@dataclass
class OnePromptAtATime:
    """A prompt takes a millisecond a token and stops all decoding. A later token takes 10 ms."""

    max_waiting: int = 1000
    waiting: int = 0
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def stream(self, prompt, output_tokens):
        if self.waiting >= self.max_waiting:
            raise OverloadedError("full")
        self.waiting += 1
        try:
            async with self.busy:
                await asyncio.sleep(len(prompt) / 1000)
        finally:
            self.waiting -= 1
        for tokens in range(1, output_tokens + 1):
            yield Progress(tokens)
            async with self.busy:
                pass
            await asyncio.sleep(0.01)


def measure(run, name, slo=SLO, target=None, timeout_s=600, **options):
    driver = Driver(target or OnePromptAtATime(), timeout_s=timeout_s)
    return run(Scenario(name, LoadOptions(**options)).measure(driver, slo, lambda trial: None))


def test_single_times_each_token(run):
    metrics = measure(run, "single")
    times = metrics.first_token_ms.p50, metrics.second_token_ms.p50, metrics.token_time_ms.p50, metrics.gap_ms.p99
    assert times == pytest.approx((512, 522, 10, 10))
    assert (metrics.requests, metrics.slo_share, metrics.cached_share) == (3, 1, None)
    assert metrics.tokens_per_s == pytest.approx(128 / (0.512 + 1.27))


def test_a_burst_does_not_wait_for_answers(run):
    metrics = measure(run, "burst")
    assert metrics.first_token_ms.p50 == pytest.approx(8.5 * 256)
    assert metrics.tokens_per_s == pytest.approx(16 * 64 / (16 * 0.256 + 0.63))


def test_interference_reports_the_streams_itl_and_the_long_prompts_ttft(run):
    metrics = measure(run, "interference")
    assert (metrics.first_token_ms.p50, metrics.gap_ms.p50) == pytest.approx((2048, 10))
    assert 2048 <= metrics.gap_ms.p99 <= 2070 and metrics.requests == 12
    rare = measure(run, "interference", requests=1, output_tokens=500)
    assert rare.gap_ms.p99 < 20 and rare.longest_gap_ms >= 2048


def test_refusals_and_timeouts_are_counted_as_misses_and_kept_out_of_the_times(run):
    refused = measure(run, "burst", Slo(9, 9, 9), OnePromptAtATime(max_waiting=4), rounds=1)
    assert (refused.errors, refused.slo_share) == ({"full": 12}, 0.25)
    assert refused.first_token_ms.p50 == pytest.approx(2.5 * 256)
    late = measure(run, "single", timeout_s=1)
    assert (late.first_token_ms, late.tokens_per_s) == (None, 0) and "after 1 s" in next(iter(late.errors))


def test_skipping_idle_time_changes_no_metric(run):
    requests, driver = poisson([Request(300, 20)] * 40, 0.5, 0), Driver(OnePromptAtATime())
    waited = run(driver.replay(requests))
    halfway = time.monotonic()
    skipped = run(driver.replay(requests, skip_idle=True))
    assert [result.seconds for result in skipped.results] == pytest.approx(
        [result.seconds for result in waited.results]
    )
    assert skipped.seconds == pytest.approx(waited.seconds) and time.monotonic() - halfway < halfway / 3


@pytest.mark.parametrize("first_rate", [0.01, 1, 300])
def test_goodput_is_found_to_a_tenth_from_any_start(run, first_rate):
    slo, work = Slo(1.0, 9, 9), {"prompt_tokens": 200, "output_tokens": 1}
    goodput = measure(run, "goodput", slo, per_s=first_rate, **work).goodput
    at, above = (measure(run, "poisson", slo, per_s=goodput.requests_per_s * more, **work) for more in (1, 1.1))
    assert at.slo_share >= 0.9 > above.slo_share and not goodput.at_least
    assert min(trial.met + trial.missed for trial in goodput.trials) < 100, "a failed trial should be cut short"


def test_a_limit_that_refusals_set_is_found_from_above_and_names_them(run):
    low, high = (
        measure(run, "goodput", Slo(9, 9, 9), OnePromptAtATime(max_waiting=4), per_s=first, output_tokens=1).goodput
        for first in (1, 4096)
    )
    assert high.requests_per_s == pytest.approx(low.requests_per_s, 0.1) and low.requests_per_s > 1
    assert list(high.trials[0].errors) == ["full"]


def test_the_search_ends_where_no_rate_passes_or_every_rate_does(run):
    assert measure(run, "goodput", Slo(0.1, 9, 9)).goodput.requests_per_s == 0
    assert measure(run, "goodput", Slo(99, 99, 99), requests=5).goodput.at_least


@pytest.mark.parametrize(
    ("messages", "met"),
    [
        ([(0.1, 1), (2.4, 2), (2.43, 3)], True),
        ([(0.1, 1), (2.6, 2), (2.63, 3)], False),
        ([(0.1, 1), (0.2, 2), (0.25, 3)], False),
        ([(0.1, 2), (0.3, 10)], True),
        ([(0.1, 2), (0.4, 100)], False),
        ([(2.4, 1)], True),
        ([(0.1, 1), (1.0, 10), (1.06, 11)], False),
        ([(0.1, 1), (1.0, 10)], True),
    ],
)
def test_each_slo_counts(messages, met):
    assert SLO.met_by(RequestResult(Request(1, 1), messages)) is met


def test_a_trace_that_is_too_long_for_the_server_is_refused_with_a_scale_that_fits():
    scenario = Scenario("trace", LoadOptions(trace=[Request(10, 10), Request(3000, 1000)]))
    scenario.check_fits(4000)
    with pytest.raises(InvalidRequestError, match=r"4,000 tokens.*allows 1,000.*factor of 4\.01"):
        scenario.check_fits(1000)
