"""Engines without a cluster, and the reference that every route must agree with."""

import functools

import torch

from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.kernels.select import select_kernels, vector_sets
from kvrelay.models.select import load_model
from kvrelay.protocol.job import Job, Sampling, Token

KERNEL_SETS = [*vector_sets(), "reference"]


@functools.lru_cache(maxsize=4)
def load(folder, dtype="float32", kernels="auto", form="kv"):
    return load_model(folder, lambda name: select_kernels("cpu", dtype, name or kernels), form)


def submit(engine, prompt, name="job", tenant="", **sampling):
    """The sequence, and the list in which its events gather."""
    events = []
    sequence = engine.sequence(Job(name, prompt, Sampling(**sampling), tenant), Purpose.GENERATE, events.append)
    engine.submit(sequence)
    return sequence, events


def finish(engine):
    while engine.step():
        pass


def run(engine, prompt, **sampling):
    _, events = submit(engine, prompt, **sampling)
    finish(engine)
    return events


def tokens_of(events):
    assert all(isinstance(event, Token) for event in events), events
    return tuple(event.sampled.token for event in events)


def reference(folder, prompt, **sampling):
    """The tokens of one cold colocated worker in float32, which takes no token for the end of the text."""
    return tokens_of(run(Engine(load(folder), len(prompt) + sampling["max_tokens"]), prompt, **sampling))


def transformers_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return tuple(output[0, len(prompt) :].tolist())
