"""Every API and command takes an adapter's name as its model, and only operators load adapters."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from kvrelay import AsyncClient, InvalidRequestError, MarginNote, PermissionDeniedError, UnavailableError
from kvrelay.cli.app import build_app
from tests.support import tiny
from tests.support.adapters import cluster_with, edit_config, peft_tokens, save_adapter
from tests.support.clusters import GREEDY, assert_clean, eventually
from tests.support.http import fetch

MODEL = tiny.random_model()
CHAT = [{"role": "user", "content": "hi"}]
BODIES = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 8},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 8},
    "/v1/responses": {"input": "hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": CHAT, "max_tokens": 8},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_adapter(MODEL, tmp_path_factory.mktemp("adapter"))


async def test_each_http_api_answers_with_the_adapter_that_it_names(tiny_folder, folder):
    async with cluster_with(tiny_folder, {"team/sql": folder}, prefill=0) as cluster:
        [adapter] = await cluster.client.list_loras()
        for path, body in BODIES.items():

            async def post(model, url=cluster.url + path, body=body):
                return await fetch(url, json.dumps(body | {"model": model}).encode())

            for model, version in (("team/sql", adapter.version), ("tiny", None)):
                status, answer = await post(model)
                assert (status, answer["model"], answer["kvrelay"]["adapter_version"]) == (200, model, version)
            status, refusal = await post("other")
            assert (status, refusal["error"]["message"]) == (404, "model: this server has tiny, team/sql, not other")
        models = (await fetch(f"{cluster.url}/v1/models"))[1]["data"]
        assert [(model["id"], model["parent"]) for model in models] == [("tiny", None), ("team/sql", "tiny")]
        assert (await fetch(f"{cluster.url}/v1/models/team/sql"))[1] == models[1]
        shown = (await fetch(f"{cluster.url}/dashboard/snapshot"))[1]["requests"]
        assert [request["adapter"] for request in shown] == [None, "team/sql"] * len(BODIES)
        assert (await fetch(f"{cluster.url}/tokenize", b'{"model": "team/sql", "prompt": "hi"}'))[1]["count"] == 3


async def test_notes_and_batches_use_the_adapter(tiny_folder, folder):
    async with cluster_with(tiny_folder, {"sql": folder}, prefill=0) as cluster:
        client = cluster.client
        [adapter] = await client.list_loras()
        events = [event async for event in client.ask("word " * 20, "Why?", note_tokens=2, max_tokens=2, model="sql")]
        assert isinstance(events[0], MarginNote)
        assert events[0].report.adapter_version == events[-1].report.adapter_version == adapter.version
        [result] = [result async for result in client.generate_batch([[1, 2]], model="sql", max_tokens=8, **GREEDY)]
        assert result.completion.choices[0].token_ids == peft_tokens(MODEL, folder, [1, 2], 8)


async def test_the_commands_load_use_list_and_unload(tiny_folder, folder, tmp_path):
    (prompts := tmp_path / "in.txt").write_text("hi\n")
    async with cluster_with(tiny_folder, {}, prefill=0) as cluster:

        async def run(*arguments):
            command = [*map(str, arguments), f"--address={cluster.address}"]
            return await asyncio.to_thread(CliRunner().invoke, build_app(), command, catch_exceptions=False)

        async def output(*arguments):
            return (await run(*arguments)).stdout

        loaded = json.loads(await output("lora", "load", "sql", folder, "--json"))
        assert (loaded["rank"], loaded["size_bytes"]) == (4, (folder / "adapter_model.safetensors").stat().st_size)
        assert json.loads(await output("lora", "list", "--json")) == [loaded]
        assert loaded["version"] in await output("status")
        answer = json.loads(await output("generate", "hi", "--model=sql", "--max-tokens=2", "--json"))
        assert answer["report"]["adapter_version"] == loaded["version"]
        printed = await run("generate", "hi", "--model=sql", "--max-tokens=2")
        assert f"adapter  sql, version {loaded['version']}" in printed.stderr

        await output("batch", prompts, "--model=sql", "--max-tokens=2")
        await output("lora", "load", "sql", save_adapter(MODEL, tmp_path / "next", seed=1))
        prompts.write_text("hi\nho\n")
        with pytest.raises(InvalidRequestError, match=f"has answers from the adapter sql at {loaded['version']}"):
            await output("batch", prompts, "--model=sql", "--max-tokens=2")

        await output("lora", "unload", "sql")
        assert await output("lora", "list") == "No adapter is loaded\n"


async def test_a_refusal_names_its_cause_and_the_service_goes_on(tiny_folder, folder, tmp_path):
    wider = save_adapter(tiny.random_model(intermediate_size=96), tmp_path / "wider")
    edit_config(dora := save_adapter(MODEL, tmp_path / "dora"), use_dora=True)
    async with cluster_with(tiny_folder, {"sql": folder}) as cluster:
        client = cluster.client
        before = await client.list_loras()
        for name, path, complaint in (
            ("sql", wider, "adapter: the adapter is for another base model"),
            ("sql", dora, "adapter: adapter_config.json sets use_dora"),
            ("sql", tiny_folder, "adapter: .* is a whole model"),
            ("sql", tmp_path / "absent", "adapter: .* is not a folder"),
            ("tiny", folder, "name: tiny is the base model's name"),
            *[
                (name, folder, "name: an adapter's name should be")
                for name in ("", "a\n", "\x1b[2J", "../a", "a" * 129)
            ],
        ):
            with pytest.raises(InvalidRequestError, match=complaint):
                await client.load_lora(name, path)
        with pytest.raises(InvalidRequestError, match="name: no adapter is named 'other'"):
            await client.unload_lora("other")
        assert await client.list_loras() == before
        await assert_clean(client)


async def test_only_an_operator_loads_and_unloads(tiny_folder, folder):
    keys = {"api_key": ["user"], "operator_key": ["boss"], "client_options": {"api_key": "boss"}}
    async with (
        cluster_with(tiny_folder, {"sql": folder}, prefill=0, **keys) as cluster,
        AsyncClient(cluster.address, api_key="user") as tenant,
    ):
        for call in (tenant.load_lora("mine", folder), tenant.unload_lora("sql")):
            with pytest.raises(PermissionDeniedError):
                await call
        assert [adapter.name for adapter in await tenant.list_loras()] == ["sql"]
        assert (await tenant.generate("hi", model="sql", max_tokens=1)).report.adapter == "sql"


async def test_only_an_operator_is_told_the_path_of_an_adapter_that_did_not_load(tiny_folder, tmp_path):
    keys = {"api_key": ["user"], "operator_key": ["boss"], "client_options": {"api_key": "boss"}}
    async with (
        cluster_with(tiny_folder, {}, prefill=0, lora_modules={"sql": tmp_path}, **keys) as cluster,
        AsyncClient(cluster.address, api_key="user") as tenant,
    ):

        async def operator_is_told():
            return str(tmp_path) in str(await cluster.client.status())

        loading = asyncio.create_task(cluster.service.adapters.keep_loading_from_settings())
        await eventually(operator_is_told, "the status named the folder")
        loading.cancel()
        with pytest.raises(UnavailableError, match="sql is not loaded yet") as refusal:
            await tenant.generate("hi", model="sql")
        pages = [await fetch(cluster.url + path, key="user") for path in ("/v1/models", "/dashboard/snapshot")]
        assert [status for status, _ in pages] == [200, 200]
        assert str(tmp_path) not in f"{refusal.value} {await tenant.status()} {pages}"
