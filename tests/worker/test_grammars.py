"""A grammar's way from a gateway to its workers, and an answer's way from worker to worker."""

import asyncio
import itertools
import re
import threading

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import KvrelayError
from kvrelay.gateway.request_runner import RequestRunner
from kvrelay.protocol.job import Job, Sampling
from tests.support import tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster, tokens

PATTERN = "([a-z]{4}-[0-9]{2};){6}"
SAMPLING = Sampling(
    99, temperature=1.0, stop_tokens=frozenset([tiny.EOS]), grammar=LLMatcher.grammar_from_regex(PATTERN)
)
JOB_NUMBERS = itertools.count()


async def constrained(cluster, route=None):
    """Return the answer's text and its report."""
    gateway, samples = cluster.service.gateway, []
    job = Job(f"job-{next(JOB_NUMBERS)}", tiny.prompt(40, 0), SAMPLING, version=gateway.registry.release.version)
    runner = RequestRunner(gateway, job, gateway.router.keys(job), route, 30, None)
    await runner.run(lambda more: samples.extend(more) or True)
    assert samples[-1].finish == "stop"
    return bytes(sampled.token for sampled in samples[:-1]).decode(), runner.report()


@pytest.mark.parametrize("options", [{}, pytest.param({"decode_tp": 2, "overlap": True}, marks=pytest.mark.slow)])
async def test_an_answer_is_the_same_after_a_hand_off_and_after_its_workers_death(tiny_folder, options):
    async with local_cluster(tiny_folder, **options) as cluster:
        cluster.service.gateway.vocabulary = Tokenizer(tiny_folder).vocabulary
        text, report = await constrained(cluster, "remote")
        assert re.fullmatch(PATTERN, text) and report.prefill_worker != report.decode_worker
        assert (await constrained(cluster, "local"))[0] == text

        brake = Brake(cluster.workers["decode-0"], steps=15)
        answering = asyncio.create_task(constrained(cluster, "local"))
        await brake.held()
        cluster.service.gateway.workers["decode-0"].close()
        brake.release()
        recovered, report = await answering
        assert (recovered, report.recoveries) == (text, 1)


async def test_other_requests_run_while_a_grammar_compiles_and_a_waiting_job_can_be_cancelled(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        cluster.service.gateway.vocabulary = Tokenizer(tiny_folder).vocabulary
        grammars, entered, released = cluster.workers["decode-0"].engine.executor.grammars, [], threading.Event()
        compile_now = grammars.compile
        grammars.compile = lambda *job: entered.append(job) or (released.wait(60) and compile_now(*job))
        cancelled, kept = (asyncio.create_task(constrained(cluster)) for _ in range(2))
        await eventually(lambda: entered, "compiling began")
        cancelled.cancel()
        assert len(await tokens(cluster.client, [1, 2, 3], max_tokens=5)) == 5
        released.set()
        assert re.fullmatch(PATTERN, (await kept)[0])
        await assert_clean(cluster.client)


async def test_an_unusable_vocabulary_fails_only_requests_with_a_grammar(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        cluster.service.gateway.vocabulary = replace(Tokenizer(tiny_folder).vocabulary, size=5)
        with pytest.raises(KvrelayError, match="grammar cannot be compiled: vocab size too small"):
            await constrained(cluster)
        await assert_clean(cluster.client)
