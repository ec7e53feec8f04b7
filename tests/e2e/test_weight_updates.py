"""Weight updates work on a real cluster under load and through real kills. The docs' examples run too."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from kvrelay import AsyncClient, UnavailableError
from kvrelay.bench.server import ONE_TOKEN_A_STEP, running_server
from tests.support import tiny
from tests.support.clusters import GREEDY, assert_clean, eventually, until_ready
from tests.support.engines import load, reference
from tests.support.updates import find_files

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PROMPTS = [tiny.prompt(20 + 9 * number, number) for number in range(4)]
ANSWER_TOKENS = 150


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folders = [tiny.save(tiny.random_model(seed=seed), tmp_path_factory.mktemp("version")) for seed in range(5)]
    return {load(folder).fingerprint.weights[:16]: folder for folder in folders}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(versions, state):
    """The link limit makes the transfer of the weights take most of a second."""
    flags = ["--device=cpu", "--dtype=float32", "--link-limit=6Mbit", f"--state-dir={state}"]
    with running_server(str(next(iter(versions.values()))), [*flags, ONE_TOKEN_A_STEP]) as server:
        yield server
    assert not list(state.glob("weights/*"))


@pytest.fixture
async def client(server):
    async with AsyncClient(server.address) as client:
        yield client
        await until_ready(client)
        await assert_clean(client)


@asynccontextmanager
async def under_load(client, versions):
    """Yield the list of completions so far. On exit, check each against its weights version's reference."""
    answers, ending = [], asyncio.Event()

    async def keep_asking(prompt):
        for route in itertools.takewhile(lambda _: not ending.is_set(), itertools.cycle(["remote", "auto", "stay"])):
            answers.append((prompt, await client.generate(prompt, max_tokens=ANSWER_TOKENS, route=route, **GREEDY)))

    async with asyncio.TaskGroup() as tasks:
        for prompt in PROMPTS:
            tasks.create_task(keep_asking(prompt))
        await eventually(lambda: answers, "the load began")
        yield answers
        ending.set()
    distinct = {(a.report.weights_version, tuple(prompt), a.choices[0].token_ids) for prompt, a in answers}
    for version, prompt, tokens in distinct:
        assert tokens == reference(versions[version], list(prompt), max_tokens=ANSWER_TOKENS)


async def until_served(answers, version):
    await eventually(lambda: answers[-1][1].report.weights_version == version, "the new weights answered", 120)


def run(*command):
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True).stdout


async def test_the_command_updates_under_load(server, client, versions):
    async with under_load(client, versions) as answers:
        for version in list(versions)[1:3]:
            command = ["-m", "kvrelay", "update-weights", versions[version], f"--address={server.address}", "--json"]
            update = json.loads(await asyncio.to_thread(run, *command))
            assert update["weights_version"] == version and update["transport"].startswith("ucx/")
            await until_served(answers, version)
    assert len({answer.report.weights_version for _, answer in answers}) == 3


@pytest.mark.parametrize(("victim", "number"), [("decode-0", 3), ("prefill-0", 4)])
async def test_a_worker_is_killed_while_the_weights_travel(client, versions, state, victim, number):
    version, before = list(versions)[number], await client.status()
    async with under_load(client, versions) as answers:
        update = asyncio.create_task(client.update_weights(versions[version]))
        await eventually(lambda: find_files(state, "weights/*-decode-0/incoming-*/file-0*"), "they began to arrive")
        os.kill(next(worker.pid for worker in before.workers if worker.id == victim), signal.SIGKILL)
        with suppress(UnavailableError):
            await update
        # Without its source, the other worker cannot fetch the weights.
        present = version if victim == "decode-0" else before.weights_version
        assert (await client.status()).weights_version == present
        await until_ready(client)
        await until_served(answers, present)
    report = (await client.generate(tiny.prompt(9, victim), max_tokens=2, route="remote", **GREEDY)).report
    assert (report.prefill_worker, report.decode_worker, report.weights_version) == ("prefill-0", "decode-0", present)


async def test_the_examples_run(server, client, versions, tmp_path):
    (text := tmp_path / "text").write_text("Tea is at noon. " * 20)
    assert (await asyncio.to_thread(run, EXAMPLES / "margins.py", text, "When?", server.address)).startswith("[100%]")
    lines = await asyncio.to_thread(run, EXAMPLES / "training.py", next(iter(versions.values())), server.address)
    named = [line.split("weights ")[1][:16] for line in lines.splitlines()]
    assert len(set(named)) == 5 and named[-1] == (await client.status()).weights_version
