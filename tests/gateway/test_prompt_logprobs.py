"""A request has each prompt logprob exactly once before its first token, on every route and after any failure."""

import asyncio
import itertools

import pytest
import torch
import transformers

from kvrelay.gateway.request_runner import RequestRunner
from kvrelay.protocol.job import LOGPROBS_PER_EVENT, Job, Progress, Sampled, Sampling
from kvrelay.routing.costs import CHUNK_TOKENS
from tests.support import tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster, tokens, watch_steps
from tests.support.engines import reference

PROMPT = tiny.prompt(2 * CHUNK_TOKENS + 40, "scored")
NUMBERS = itertools.count()


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, host_cache="8MiB") as cluster:
        yield cluster
        await assert_clean(cluster.client)


@pytest.fixture(scope="module")
def expected(tiny_folder):
    """The prompt's logprobs under transformers, and the answer."""
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)(torch.tensor([PROMPT])).logits[0]
    logprobs = logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    return logprobs, reference(tiny_folder, PROMPT, max_tokens=8)


def new_runner(cluster, route, max_tokens=8):
    gateway = cluster.service.gateway
    version = gateway.registry.release.version
    job = Job(f"job-{next(NUMBERS)}", PROMPT, Sampling(max_tokens), "anonymous", version=version, prompt_logprobs=2)
    return RequestRunner(gateway, job, gateway.router.keys(job), route, 30, None)


async def run_and_check(runner, expected, max_tokens=8):
    answer = []

    def deliver(samples):
        assert [sampled.token for sampled in runner.prompt_logprobs] == PROMPT[1:]
        answer.extend(sampled.token for sampled in samples)
        return True

    await runner.run(deliver)
    assert [sampled.logprob for sampled in runner.prompt_logprobs] == pytest.approx(expected[0], abs=1e-3)
    assert (tuple(answer), runner.cached_tokens) == (expected[1][:max_tokens], 0)
    return runner.report()


async def test_a_cached_prompt_is_scored_on_every_route(cluster, expected):
    await tokens(cluster.client, PROMPT, max_tokens=2, route="remote")
    for route, max_tokens in itertools.product([None, "local", "remote", "stay"], [1, 8]):
        await run_and_check(new_runner(cluster, route, max_tokens), expected, max_tokens)


@pytest.mark.parametrize(
    ("route", "victim", "max_tokens"),
    [("remote", "prefill-0", 8), ("remote", "prefill-0", 1), ("remote", "decode-0", 8), ("local", "decode-0", 8)],
)
async def test_a_worker_dies_in_the_middle_of_the_prefill(cluster, expected, route, victim, max_tokens):
    runner = new_runner(cluster, route, max_tokens)
    brake = Brake(cluster.workers["prefill-0" if route == "remote" else "decode-0"], steps=1)
    request = asyncio.create_task(run_and_check(runner, expected, max_tokens))
    await eventually(lambda: brake.holding and runner.prompt_logprobs, "the first chunk was scored")
    cluster.workers[victim].close()
    await eventually(lambda: not cluster.service.gateway.workers[victim].alive, "the gateway noticed")
    brake.release()
    report = await request
    assert report.prefill_worker != victim and report.tokens.computed == len(PROMPT)


async def test_nothing_is_scored_again_after_the_first_token(cluster, expected):
    scored = []
    for worker in cluster.workers.values():
        watch_steps(worker, lambda step: scored.extend(len(s.scoring.targets) for s in step.sequences if s.scoring))
    runner, brake = new_runner(cluster, "remote"), Brake(cluster.workers["decode-0"], steps=4)
    request = asyncio.create_task(run_and_check(runner, expected))
    await eventually(lambda: brake.holding and runner.attempts[0].output_tokens, "the answer began")
    cluster.workers["decode-0"].close()
    brake.release()
    assert ((await request).recoveries, sum(scored)) == (1, len(PROMPT) - 1)


async def test_the_gateways_loop_turns_between_events_that_arrive_together(cluster):
    runner, count = new_runner(cluster, "local"), 20 * LOGPROBS_PER_EVENT
    brake = Brake(cluster.workers["decode-0"])
    request = asyncio.create_task(runner.run(lambda samples: True))
    await brake.held()
    [sequence] = cluster.workers["decode-0"].engine.scheduler.sequences
    for event in Progress.with_logprobs(sequence.job.id, 0, (Sampled(1, logprob=-1.0),) * count):
        cluster.service.gateway.workers["decode-0"]._handle(event)
    seen = {0}
    while len(runner.prompt_logprobs) < count:
        await asyncio.sleep(0)
        seen.add(len(runner.prompt_logprobs))
    request.cancel()
    brake.release()
    assert sorted(seen) == list(range(0, count + 1, LOGPROBS_PER_EVENT))
