"""How an engine measures the prices of its steps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from kvrelay.engine.engine import Engine
from kvrelay.routing.costs import ComputeCosts, corrected
from kvrelay.routing.work import StepWork
from tests.support.clusters import eventually
from tests.support.engines import load, submit

COSTS = ComputeCosts(step_s=1.0, token_s=1e-3, pair_s=1e-12, stream_s=1e-3, context_s=1e-12, project_s=1e-4)


@pytest.mark.parametrize(("receiving_s", "priced_s"), [(0, 8), (3, 5), (9, 2)])
@pytest.mark.parametrize("cores", [1, 2])
async def test_what_receiving_takes_from_a_step_is_not_priced_as_computing(tiny_folder, receiving_s, priced_s, cores):
    engine = Engine(load(tiny_folder), 1024)
    engine.scheduler.costs, launch = COSTS, engine.executor.launch

    def slow_launch(*arguments):
        launched = launch(*arguments)
        return Mock(
            wraps=launched,
            step=launched.step,
            error=None,
            core_factor=cores,
            result=lambda: replace(launched.result(), seconds=8),
        )

    engine.executor.launch = slow_launch
    engine.connector = Mock(receiving_stopwatch=lambda: lambda: receiving_s)
    _, events = submit(engine, [3], max_tokens=1)
    with ThreadPoolExecutor(1) as compute:
        running = asyncio.create_task(engine.run(compute))
        await eventually(lambda: events, "a step had run")
        running.cancel()
    work = StepWork(steps=1, streams=1 / cores, context=1 / cores)
    assert engine.scheduler.costs == corrected(COSTS, work, priced_s, engine.cost_memory_s)


def test_calibration_gives_every_price(tiny_folder):
    engine = Engine(load(tiny_folder), 16)
    before = engine.scheduler.costs
    engine.calibrate()
    *prices, expert_s = engine.scheduler.costs.prices
    assert min(prices) > 0 and engine.scheduler.costs != before
    assert (expert_s > 0) == (engine.scheduler.costs.sparsity.active_expert_share < 1)
