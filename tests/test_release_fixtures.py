"""What release 718e64b stored opens whole, and its cached blocks hit. fixtures/README.md describes the files."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import msgspec
import pytest
import transformers

from kvrelay import AsyncClient
from kvrelay.bench.load.display import print_benchmarks
from kvrelay.bench.load.metrics import parse_benchmark
from kvrelay.bench.load.scenarios import LoadOptions, Scenario
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.models.general.former_name import former_cache_name, was_general
from tests.support.clusters import GREEDY, eventually, local_cluster
from tests.support.engines import load

RELEASE = Path(__file__).parent / "fixtures" / "718e64b"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
TENANTS = ("shop", "lab", "default")
RAN_ON_GENERAL = ("hybrid-window", "hybrid-recurrent")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = shutil.copytree(RELEASE / "models", tmp_path_factory.mktemp("release") / "models")
    for folder in root.iterdir():
        shutil.copytree(RELEASE / "tokenizer", folder, dirs_exist_ok=True)
    return root


@pytest.fixture
async def cluster(models, tmp_path):
    """A cluster on a copy of the release's state folder, which has contexts and their blocks."""
    state = shutil.copytree(RELEASE / "contexts", tmp_path / "state")
    keys = [f"{tenant}:{tenant}-key" for tenant in TENANTS]
    async with local_cluster(models / "gqa", api_key=keys, state_dir=state, prefill=0, disk_cache="1MiB") as cluster:
        yield cluster


def client_of(cluster, tenant):
    return AsyncClient(cluster.address, api_key=f"{tenant}-key")


def block_files(state):
    return {file.name for file in state.glob("cache/*/??/*")}


def keeps_its_keys(name):
    """The general back end's keys cover transformers' version, so they must miss under any other."""
    return name not in RAN_ON_GENERAL or transformers.__version__ == EXPECTED["transformers"]


async def ask(client, prompt, **options):
    return await client.generate(prompt, max_tokens=4, logprobs=0, restore="kv", **GREEDY, **options)


def assert_same_answer(answer, released):
    [choice] = answer.choices
    assert list(choice.token_ids) == released["tokens"]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(released["logprobs"], abs=1e-3)


@pytest.mark.parametrize("name", EXPECTED["cache_names"])
def test_a_model_knows_the_cache_name_that_the_release_gave_it(models, name):
    model = load(models / name)
    known_as = model.fingerprint.cache_name
    if was_general(model):
        known_as = former_cache_name(model.folder, model.spec, model.kernels.dtype)
    assert (known_as == EXPECTED["cache_names"][name]) == keeps_its_keys(name)


@pytest.mark.parametrize("case", EXPECTED["answers"])
async def test_the_releases_blocks_hit_and_give_its_answer(models, tmp_path, case):
    name, dtype = case.rsplit("-", 1)
    state, released = shutil.copytree(RELEASE / "blocks" / case, tmp_path / "state"), EXPECTED["answers"][case]
    async with local_cluster(models / name, dtype=dtype, state_dir=state, prefill=0, disk_cache="1MiB") as cluster:
        answer = await ask(cluster.client, EXPECTED["prompt"])
    cached = 3 * BLOCK_TOKENS if keeps_its_keys(name) else 0
    assert answer.report.loaded.disk == answer.usage.cached_tokens == cached
    if dtype == "float32":
        assert_same_answer(answer, released)
    else:  # Each kernel set rounds bfloat16 in its own way.
        assert answer.choices[0].logprobs[0].logprob == pytest.approx(released["logprobs"][0], abs=0.05)


async def test_each_tenant_lists_its_contexts_whole(cluster):
    for tenant in TENANTS:
        stored = [entry["context"] for entry in EXPECTED["contexts"] if entry["tenant"] == tenant]
        async with client_of(cluster, tenant) as client:
            listed = [asdict(context) for context in await client.list_contexts()]
        assert [{field: context[field] for field in stored[0]} for context in listed] == stored


async def test_each_kind_of_context_hits_and_gives_the_releases_answer(cluster):
    for entry in EXPECTED["contexts"]:
        async with client_of(cluster, entry["tenant"]) as client:
            answer = await ask(client, entry["question"], context=entry["context"]["id"])
        assert answer.report.loaded.disk >= entry["context"]["tokens"] // BLOCK_TOKENS * BLOCK_TOKENS, entry
        assert_same_answer(answer, entry["answer"])


async def test_each_kind_of_context_can_be_appended_to(cluster):
    for entry in EXPECTED["contexts"]:
        async with client_of(cluster, entry["tenant"]) as client:
            old = await client.get_context(entry["context"]["id"])
            added = {"chat": [{"role": "user", "content": "More"}], "tokens": list(b"More")}.get(old.name, "More")
            new = await client.append_context(old.id, added)
            echoed = await client.generate([7], context=old.id, max_tokens=0, echo=True)
        assert (old.version, new.version) == (1, 2) and new.sha256 != old.sha256
        assert echoed.choices[0].text.removesuffix("\7").removesuffix("[assistant]").endswith("More")


async def test_a_purge_that_the_release_left_pending_is_carried_out(cluster):
    released, to_purge = block_files(RELEASE / "contexts"), set(EXPECTED["to_purge"])
    assert to_purge and to_purge < released
    await eventually(
        lambda: block_files(cluster.state) == released - to_purge, "only the deleted context's blocks went"
    )


async def test_deleting_the_releases_contexts_removes_their_blocks_under_every_version_of_the_weights(cluster):
    for entry in EXPECTED["contexts"]:
        async with client_of(cluster, entry["tenant"]) as client:
            await client.delete_context(entry["context"]["id"])
    await eventually(lambda: not block_files(cluster.state), "every block was purged")


def holds_all_of(parsed, stored):
    """Later releases may add fields, but may drop or change none."""
    if isinstance(stored, dict):
        return all(key in parsed and holds_all_of(parsed[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(parsed) == len(stored) and all(map(holds_all_of, parsed, stored))
    return parsed == stored


def test_the_releases_benchmark_opens_whole_and_compares_with_a_new_one(capsys):
    text = (RELEASE / "bench-serve.json").read_text()
    benchmark = parse_benchmark(text, "bench-serve.json")
    assert holds_all_of(msgspec.to_builtins(benchmark), json.loads(text))
    print_benchmarks([benchmark])
    assert "goodput" in capsys.readouterr().out
    choices = LoadOptions(prompt_tokens=24, output_tokens=4, requests=4, per_s=50)
    for figures in benchmark.results:
        assert Scenario(figures.scenario, choices).describe_workload() == figures.workload
