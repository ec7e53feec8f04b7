"""Engines without a cluster, and the reference that every route must agree with."""

import functools
import itertools
import math

import torch

from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.kernels.select import select_kernels, vector_sets
from kvrelay.models.options import ModelOptions
from kvrelay.models.select import load_model
from kvrelay.protocol.job import Job, Sampling, Token

KERNEL_SETS = [*vector_sets(), "reference"]
JOB_NUMBERS = itertools.count()


@functools.lru_cache(maxsize=4)
def load(folder, dtype="float32", kernels="auto", form="kv", **options):
    options = ModelOptions(form, **options)
    return load_model(folder, lambda name: select_kernels("cpu", dtype, name or kernels), options)


def fix_costs(engine, **prices):
    """Change some of an engine's prices, and keep its steps from correcting any."""
    engine.cost_memory_s = math.inf
    engine.scheduler.costs = engine.scheduler.costs._replace(**prices)


def submit(engine, prompt, tenant="", **sampling):
    """Return the job's id, and the list in which its events gather."""
    job, events = Job(f"job-{next(JOB_NUMBERS)}", prompt, Sampling(**sampling), tenant), []
    engine.submit(job, Purpose.GENERATE, events.append)
    return job.id, events


def execute(executor, step):
    launched = executor.launch(step)
    launched.wait()
    return launched.result()


def step(engine):
    """Run one step on this thread and return it, or return None if there is nothing to do."""
    with engine.commands() as scheduler:
        if scheduled := scheduler.schedule():
            scheduler.update(scheduled, execute(engine.executor, scheduled))
    return scheduled


def steps(engine):
    """Yield each step once it has run, or None when idle. With overlap, the next step is in flight by then."""
    in_flight, depth = [], 2 if engine.scheduler.config.overlap else 1
    while True:
        with engine.commands() as scheduler:
            while len(in_flight) < depth and (scheduled := scheduler.schedule()):
                in_flight.append(engine.executor.launch(scheduled))
            if launched := in_flight.pop(0) if in_flight else None:
                launched.wait()
                scheduler.update(launched.step, launched.result())
        yield launched and launched.step


def finish(engine):
    all(steps(engine))


def run(engine, prompt, **sampling):
    _, events = submit(engine, prompt, **sampling)
    finish(engine)
    return events


def tokens_of(events):
    assert all(isinstance(event, Token) for event in events), events
    return tuple(event.sampled.token for event in events)


def reference(folder, prompt, **sampling):
    """Return the tokens of one cold colocated worker in float32, which takes no token for the end of the text."""
    return tokens_of(run(Engine(load(folder), len(prompt) + sampling["max_tokens"]), prompt, **sampling))


def transformers_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return tuple(output[0, len(prompt) :].tolist())
