"""How a running engine shares its steps between streams and prompts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.engine.engine import Engine
from kvrelay.scheduler.costs import ComputeCosts
from tests.support import tiny
from tests.support.clusters import eventually
from tests.support.engines import load, submit

COSTS = ComputeCosts(step_s=0.01, token_s=1e-3, pair_s=1e-12, stream_s=1e-3, context_s=1e-12, project_s=1e-4)


@pytest.mark.parametrize(
    ("stream_tokens", "gap_s", "steps"), [(500, None, 3), (500, 0.0755, 12), (500, 0.001, 48), (20, None, 19)]
)
async def test_the_steps_that_a_stream_takes_before_a_later_prompt_is_done(
    tiny_folder, monkeypatch, stream_tokens, gap_s, steps
):
    """Whole chunks; chunks cut to the target; a block, for a target out of reach; and first to its end, if that is near."""
    monkeypatch.setattr("kvrelay.engine.engine.corrected", lambda costs, *_: costs)
    engine = Engine(load(tiny_folder), 2048, token_gap_s=gap_s)
    engine.costs = COSTS
    _, streamed = submit(engine, [1], max_tokens=stream_tokens)
    engine.step()
    prompt, _ = submit(engine, tiny.prompt(768, 0), max_tokens=1)
    seen = []
    prompt.emit = lambda _: seen.append(len(streamed) - 1)
    with ThreadPoolExecutor(1) as compute:
        running = asyncio.create_task(engine.run(compute))
        await eventually(lambda: seen, "the prompt was done")
        running.cancel()
    assert seen == [steps]


def test_calibration_gives_every_price(tiny_folder):
    engine = Engine(load(tiny_folder), 16)
    engine.calibrate()
    assert all(price > 0 for price in engine.costs)
