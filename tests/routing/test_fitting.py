import random
from operator import mul

import pytest

from kvrelay.routing.costs import ComputeCosts, batch_class
from kvrelay.routing.fitting import PriceFit
from kvrelay.routing.work import StepWork

TRUE = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=4e-7, stream_s=1e-3, context_s=3e-6, project_s=7e-5)
WRONG = ComputeCosts(step_s=0.02, token_s=5e-4, pair_s=8e-7, stream_s=2e-3, context_s=1e-7, project_s=9e-5)


def feed(fit, costs, steps):
    draw = random.Random(0)
    for _ in range(steps):
        tokens, streams = draw.choice([0, 0, 0, draw.randint(2, 256)]), draw.randint(0, 16)
        work = StepWork(1, tokens, tokens * draw.randint(0, 4000), streams, streams * draw.randint(1, 2000))
        fit.add(work, sum(map(mul, TRUE, work)), sum(map(mul, costs, work)) * draw.uniform(0.7, 1.3))


def test_noisy_steps_give_the_prices_that_they_bear_on_and_leave_the_others():
    feed(fit := PriceFit(), TRUE, 3000)
    assert fit.prices(WRONG).prices == pytest.approx(TRUE._replace(project_s=WRONG.project_s).prices, rel=0.1)
    assert PriceFit().prices(WRONG).prices == pytest.approx(WRONG.prices)


def test_a_pause_barely_counts_and_old_steps_are_forgotten():
    feed(fit := PriceFit(), WRONG, 3000)
    feed(fit, TRUE, 15_000)
    fit.add(StepWork(1, streams=1), 0.011, 3600)
    assert fit.prices(TRUE).prices == pytest.approx(TRUE.prices, rel=0.1)


def test_no_price_becomes_negative():
    feed(fit := PriceFit(), TRUE._replace(stream_s=-5e-4), 1000)
    assert min(fit.prices(TRUE).prices[:-1]) > 0


def test_batch_factors_give_each_batch_size_its_measured_time():
    step_s = {1: 0.014, 2: 0.016, 4: 0.022, 6: 0.04, 12: 0.08}
    fit = PriceFit()
    for streams, count in zip(step_s, (4000, 1000, 400, 200, 100), strict=True):
        for _ in range(count):
            fit.add(StepWork(1, streams=streams), step_s[streams], step_s[streams])
    fit.add(StepWork(1, tokens=256, streams=1), 0.3, 0.3)
    costs = fit.prices(TRUE)
    factors = fit.batch_factors(costs)
    assert costs.decode_s(4, 0) != pytest.approx(step_s[4], rel=0.1)
    assert {n: factors[batch_class(n)] * costs.decode_s(n, 0) for n in step_s} == pytest.approx(step_s, rel=0.02)
    assert factors[batch_class(1000)] == pytest.approx(factors[batch_class(12)])
    assert set(PriceFit().batch_factors(TRUE)) == {1.0}
