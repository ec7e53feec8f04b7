import random

import pytest

from kvrelay.transport.meter import LinkMeter

SENDERS_CLOCK_AHEAD_S = 12_345.0


@pytest.fixture
def carry():
    """A function that advances a fake clock through one payload, and returns the link costs afterwards."""
    now = [0.0]
    meter = LinkMeter(clock=lambda: now[0])

    def carry(size, took_s, idle_s=0.0, announced_late_s=0.0):
        now[0] += idle_s
        ready_at = now[0] + SENDERS_CLOCK_AHEAD_S
        now[0] += announced_late_s
        meter.record_announcement(ready_at)
        now[0] += took_s
        meter.record_arrival(size, ready_at)
        return meter.costs

    carry.meter = meter
    return carry


def test_time_that_the_source_had_nothing_to_send_is_not_blamed_on_the_link(carry):
    for _ in range(30):
        costs = carry(4e6, took_s=0.041, idle_s=0.5)
    assert costs.byte_s == pytest.approx(1e-8, rel=0.05)


def test_a_slow_spell_on_small_payloads_does_not_hide_a_later_change_of_rate(carry):
    for _ in range(200):
        carry(1000, took_s=0.02)
    for _ in range(60):
        costs = carry(8e6, took_s=0.017)
    assert costs.byte_s == pytest.approx(2e-9, rel=0.1)


def test_a_probe_that_waited_behind_other_work_is_not_the_links_latency(carry):
    carry.meter.record_round_trip(3e-4)
    carry.meter.record_round_trip(8e-3)
    for _ in range(30):
        costs = carry(8e6, took_s=0.016)
    assert costs.message_s == 3e-4 and costs.byte_s == pytest.approx(2e-9, rel=0.1)


def test_a_distant_peers_latency_is_not_taken_out_of_each_payload(carry):
    carry.meter.record_round_trip(0.02)
    for _ in range(30):
        costs = carry(8e6, took_s=0.016)
    assert costs.byte_s == pytest.approx(2e-9, rel=0.1)


FAST_BYTE_S = 8 / 2.9e9


@pytest.fixture
def fast(carry):
    """A link that has been measured at 2.9 Gbit/s."""
    carry.meter.record_round_trip(3e-4)
    for _ in range(60):
        carry(8e6, took_s=6e-4 + 8e6 * FAST_BYTE_S)
    return carry


@pytest.mark.parametrize("mean_wait_s", [0.001, 0.005, 0.02])
@pytest.mark.parametrize("size", [20e3, 200e3, 1e6])
def test_small_payloads_that_wait_for_busy_processors_leave_the_rate_alone(fast, size, mean_wait_s):
    rng = random.Random(0)
    for _ in range(1000):
        first_s, *others_s = (rng.expovariate(1 / mean_wait_s) for _ in range(3))
        costs = fast(size, size * FAST_BYTE_S + sum(others_s), idle_s=0.01, announced_late_s=first_s)
    assert costs.byte_s == pytest.approx(FAST_BYTE_S, rel=0.2)


def test_a_stall_now_and_then_leaves_the_rate_alone(fast):
    for count in range(200):
        costs = fast(100e3, took_s=0.004 if count % 5 else 0.5)
    assert costs.byte_s == pytest.approx(FAST_BYTE_S, rel=0.05)


@pytest.mark.parametrize(("size", "payloads"), [(200e3, 12), (8e6, 6)])
def test_a_link_that_really_slows_is_noticed_and_so_is_its_recovery(fast, size, payloads):
    slow_byte_s = 8 / 20e6
    for _ in range(payloads):
        costs = fast(size, size * slow_byte_s, idle_s=0.1)
    assert costs.byte_s == pytest.approx(slow_byte_s, rel=0.2)
    for _ in range(20):
        costs = fast(size, size * FAST_BYTE_S, idle_s=0.1)
    assert costs.byte_s < slow_byte_s / 10


def test_a_payload_that_was_queued_behind_a_late_one_does_not_raise_the_rate(carry):
    for _ in range(30):
        before = carry(500e3, took_s=0.04)
    for _ in range(100):
        carry(100e3, took_s=0.016, idle_s=0.1)
        ready_at = carry.meter.last_arrival_at - 0.016 + SENDERS_CLOCK_AHEAD_S
        carry.meter.record_announcement(ready_at)
        carry.meter.record_arrival(100e3, ready_at)
    assert carry.meter.costs.byte_s == pytest.approx(before.byte_s, rel=0.1)
