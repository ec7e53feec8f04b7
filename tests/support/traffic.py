"""A seeded run of one engine under mixed traffic: shared prefixes, tenants, forks, cancellations and a small pool.

After a deliberate change to scheduling or sampling, record it again with `python -m tests.support.traffic`.
"""

import json
import random
from pathlib import Path

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Fork, Job, Sampling
from tests.support import tiny
from tests.support.engines import fix_costs, load, steps

MODELS = Path(__file__).parents[1] / "fixtures" / "718e64b" / "models"
RECORDING = Path(__file__).parents[1] / "fixtures" / "traffic.json"
SEEDS = {"gqa": 0, "mha": 1, "mla": 1, "hybrid-window": 0, "hybrid-recurrent": 2}
JOBS = 24
PRICES = {"step_s": 10.0, "token_s": 1.0, "pair_s": 1e-3, "stream_s": 15.0, "context_s": 1e-3, "project_s": 0.1}


def new_engine(model, **options):
    engine = Engine(model, pool_tokens=14 * B, chunk_tokens=24, tpot_s=70.0, **options)
    fix_costs(engine, **PRICES)
    return engine


def random_job(name, chance, earlier, **sampling):
    prompt, fork = tiny.prompt(chance.randrange(1, 5 * B), chance.randrange(3)), Fork()
    if len(earlier) > 2 * B and chance.random() < 0.4:
        prompt, fork = earlier[: B + 7] + prompt[:9], Fork(1, earlier[B : 2 * B])
    options = chance.choice([{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}])
    return Job(
        id=name,
        prompt=prompt,
        sampling=Sampling(chance.randrange(1, 3 * B), seed=chance.randrange(99), **options | sampling),
        tenant=chance.choice("aaab"),
        background=chance.random() < 0.15,
        yields=chance.random() < 0.15,
        fork=fork,
    )


def run_traffic(engine, seed, on_job=lambda job: None, **sampling):
    """Return the steps that ran, and each job's tokens."""
    chance, stepping, ran, tokens, prompt = random.Random(seed), steps(engine), [], {}, []
    while len(tokens) < JOBS or engine.scheduler.sequences:
        if len(tokens) < JOBS and chance.random() < 0.25:
            job = random_job(str(len(tokens)), chance, prompt, **sampling)
            on_job(job)
            tokens[job.id], prompt = [], job.prompt
            engine.submit(job, Purpose.GENERATE, lambda event: tokens[event.job].append(event.sampled.token))
        if tokens and chance.random() < 0.02:
            engine.cancel(chance.choice(list(tokens)))
        if scheduled := next(stepping):
            ran.append(scheduled)
    return ran, tokens


def summary(name):
    engine = new_engine(load(MODELS / name))
    ran, tokens = run_traffic(engine, SEEDS[name])
    parts = (sorted(f"{part.job}:{part.start}-{part.end}" for part in step.sequences) for step in ran)
    # The general back end's keys cover transformers' version, so they are not recorded.
    keys = engine.cache.pool.cached_keys() if engine.model.backend == "tuned" else []
    return {"steps": list(map(" ".join, parts)), "tokens": tokens, "keys": sorted(key.hex()[:12] for key in keys)}


if __name__ == "__main__":
    RECORDING.write_text(json.dumps({name: summary(name) for name in SEEDS}) + "\n")
