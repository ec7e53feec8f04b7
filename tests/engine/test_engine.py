"""The scheduler and the executor together, on real models."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.protocol.job import Failed, Job, KeepWarm, Sampling
from tests.support import tiny
from tests.support.engines import load, reference, run, step, tokens_of
from tests.support.traffic import MODELS, RECORDING, new_engine, run_traffic, summary

RECORDED = json.loads(RECORDING.read_text())
REPLAY = """
import json, sys
from pathlib import Path
import msgspec
from kvrelay.engine.executor import Executor
from kvrelay.engine.step import Step
from kvrelay.engine.storage import CacheStorage
from tests.support.engines import execute, load

model, tokens = load(Path(sys.argv[1])), {}
executor = Executor(model, CacheStorage(model, int(sys.argv[2]), int(sys.argv[3])))
for step in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Step]):
    for sequence, result in zip(step.sequences, execute(executor, step).sequences):
        tokens.setdefault(sequence.job, []).extend(sampled.token for sampled in result.tokens)
print(json.dumps(tokens))
"""
WITHOUT_TORCH_OR_LOOP = """
import asyncio, sys
import pytest
sys.modules["torch"] = None
asyncio.BaseEventLoop.__init__ = None
sys.exit(pytest.main(["-q", "--noconftest", "-p", "no:asyncio", "-p", "no:cacheprovider", sys.argv[1]]))
"""


@pytest.mark.parametrize("model", RECORDED)
def test_steps_tokens_and_cache_keys_are_as_recorded(model):
    assert summary(model) == RECORDED[model]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", ["gqa", "hybrid-recurrent"])
def test_recorded_steps_replay_in_a_fresh_process_to_the_same_tokens(model):
    engine = new_engine(load(MODELS / model))
    steps, tokens = run_traffic(engine, seed=0)
    assert any(sequence.copies_before for step in steps for sequence in step.sequences)
    sizes = map(str, (engine.storage.blocks, engine.storage.snapshot_slots))
    command = [sys.executable, "-c", REPLAY, MODELS / model, *sizes]
    replayed = json.loads(subprocess.check_output(command, input=msgspec.msgpack.encode(steps)))
    assert {job: replayed.get(job, []) for job in tokens} == tokens


@pytest.mark.slow
def test_the_schedulers_tests_pass_without_torch_or_an_event_loop():
    command = [sys.executable, "-c", WITHOUT_TORCH_OR_LOOP, Path(__file__).parent / "scheduler"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("seed", "overlap"), [(2, False), (3, False), (2, True), (3, True), (4, True)])
def test_batching_overlap_stops_cancellations_and_preemptions_never_change_an_answer(tiny_folder, seed, overlap):
    engine, jobs = new_engine(load(tiny_folder), overlap=overlap), []
    steps, tokens = run_traffic(engine, seed, jobs.append, stop_tokens=frozenset(range(0, tiny.VOCAB_SIZE, 61)))
    assert any(not part.tokens for step in steps for part in step.sequences) == overlap
    assert any(tokens[job.id][-1] in job.sampling.stop_tokens for job in jobs if tokens[job.id]), "no job stopped"
    starts = [[part.start for step in steps for part in step.sequences if part.job == job.id] for job in jobs]
    assert any(own != sorted(own) for own in starts), "no job was preempted"
    assert engine.cache.pool.held == 0
    for job in jobs:
        expected = reference(tiny_folder, job.prompt, **msgspec.structs.asdict(job.sampling))
        assert tuple(tokens[job.id]) == expected[: len(tokens[job.id])]


def test_warm_blocks_are_dropped_with_their_weights(tiny_folder, later):
    engine = Engine(load(tiny_folder), 16 * B)
    old, new = engine.model.fingerprint.weights, load(later[0])
    engine.executor.versions[new.fingerprint.weights] = new
    for version, blocks in [(old, 3), (new.fingerprint.weights, 2)]:
        job = Job(version, [1] * (blocks * B + 1), Sampling(1), version=version, keep_warm=KeepWarm(2 * B, 3600))
        engine.submit(job, Purpose.GENERATE, lambda _: None)
    while step(engine):
        pass
    assert engine.cache.pool.idle == 5
    engine.drop_versions(lambda version: version != old)
    assert engine.cache.pool.idle == 2


def test_a_failed_step_fails_its_jobs_and_the_engine_goes_on(tiny_folder):
    engine = Engine(load(tiny_folder), 4 * B)
    [failure] = run(engine, [10**6], max_tokens=3)
    assert isinstance(failure, Failed) and engine.cache.pool.held == 0
    assert len(tokens_of(run(engine, [1], max_tokens=3))) == 3
