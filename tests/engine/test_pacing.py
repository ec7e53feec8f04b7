"""How a running engine shares its steps between streams and prompts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Job, Sampling, Token
from kvrelay.routing.costs import ComputeCosts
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
    """Whole chunks; chunks cut to the target; one block, if that is out of reach; and all, if its end is near."""
    monkeypatch.setattr("kvrelay.engine.engine.corrected", lambda costs, *_: costs)
    engine = Engine(load(tiny_folder), 2048, tpot_s=gap_s)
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


async def test_a_prompt_goes_on_when_the_stream_that_it_made_way_for_is_preempted(tiny_folder, monkeypatch):
    monkeypatch.setattr("kvrelay.engine.engine.corrected", lambda costs, *_: costs)
    engine = Engine(load(tiny_folder), 1024)
    engine.costs = COSTS._replace(token_s=1.0)
    submit(engine, [1], max_tokens=150)
    engine.step()
    offered = []
    engine.submit(engine.sequence(Job("offer", tiny.prompt(900, 0), Sampling(2)), Purpose.OFFER, offered.append))
    with ThreadPoolExecutor(1) as compute:
        running = asyncio.create_task(engine.run(compute))
        await eventually(lambda: offered, "the prompt was done")
        running.cancel()
    assert isinstance(offered[0], Token)


@pytest.mark.parametrize(("receiving_s", "priced_s"), [(0, 8), (3, 5), (9, 2)])
async def test_what_receiving_takes_from_a_step_is_not_priced_as_computing(
    tiny_folder, monkeypatch, receiving_s, priced_s
):
    engine, steps, priced = Engine(load(tiny_folder), 1024), [], []
    engine.costs, run = COSTS, engine.runner.run
    monkeypatch.setattr(engine.runner, "run", lambda step, *rest: steps.append(step) or run(step, *rest))
    monkeypatch.setattr("kvrelay.engine.engine.time", SimpleNamespace(monotonic=lambda: 8 * len(steps)))
    monkeypatch.setattr("kvrelay.engine.engine.corrected", lambda costs, _, took_s, __: priced.append(took_s) or costs)
    link = Mock(processor_s=lambda: receiving_s * len(steps))
    for name in "ab":
        engine.submit(sequence := engine.sequence(Job(name, [1, 2], Sampling(2)), Purpose.RECEIVE, Mock()))
        sequence.restorer = Mock(receiver=link, take_work=lambda _: None)
    submit(engine, [3], max_tokens=1)
    with ThreadPoolExecutor(1) as compute:
        running = asyncio.create_task(engine.run(compute))
        await eventually(lambda: priced, "a step had run")
        running.cancel()
    assert priced == [priced_s]


def test_calibration_gives_every_price(tiny_folder):
    engine = Engine(load(tiny_folder), 16)
    engine.calibrate()
    assert all(price > 0 for price in engine.costs)
