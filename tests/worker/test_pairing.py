import asyncio

import pytest
from msgspec.structs import replace

from kvrelay.engine.engine import Engine
from kvrelay.errors import LinkError, SetupError
from kvrelay.gateway.gateway import Gateway
from kvrelay.worker.worker import Worker
from tests.support import tiny
from tests.support.clusters import SECRET
from tests.support.engines import load


@pytest.fixture
async def start(tmp_path):
    workers = []

    async def start(role, model, secret=SECRET):
        workers.append(Worker(role, role, Engine(model, 64), secret, tmp_path))
        await workers[-1].start("127.0.0.1", None)
        return workers[-1], workers[-1].info

    yield start
    for worker in workers:
        worker.close()


@pytest.mark.parametrize("field", ["dtype", "weights", "config", "version"])
async def test_workers_that_differ_are_not_paired(start, tiny_folder, tmp_path, monkeypatch, field):
    _, source = await start("prefill", load(tiny_folder))
    changes = {"weights": {"seed": 1}, "config": {"rms_norm_eps": 0.1}}.get(field, {})
    tiny.random_model(**changes).save_pretrained(tmp_path)
    if field == "version":
        monkeypatch.setattr("kvrelay.transport.agent.VERSION", "99.0")
    receiver, info = await start("decode", load(tmp_path, "bfloat16" if field == "dtype" else "float32"))
    with pytest.raises(SetupError, match=f"they differ in {field}"):
        await Gateway(SECRET).connect([source, info])
    with pytest.raises(LinkError, match=f"they differ in {field}"):
        await receiver.agent.link_to(source.peer)


@pytest.mark.parametrize(
    ("setting", "value", "shown"),
    [("kv_cache_dtype", "fp8", "auto and fp8"), ("quantization", "int8", "none and int8, .*on load")],
)
async def test_workers_that_differ_in_precision_are_told_the_setting(start, tiny_folder, setting, value, shown):
    _, source = await start("prefill", load(tiny_folder))
    receiver, info = await start("decode", load(tiny_folder, **{setting: value}))
    with pytest.raises(SetupError, match=rf"they differ in {setting} \({shown}\)"):
        await Gateway(SECRET).connect([source, info])
    with pytest.raises(LinkError, match=rf"they differ in {setting} \({shown}\)"):
        await receiver.agent.link_to(source.peer)


async def test_a_worker_restarted_on_an_address_is_not_taken_for_the_old_one(start, tiny_folder):
    _, source = await start("prefill", load(tiny_folder))
    receiver, _ = await start("decode", load(tiny_folder))
    with pytest.raises(LinkError, match="restarted"):
        await receiver.agent.link_to(replace(source.peer, boot_id="earlier"))


async def test_a_worker_or_gateway_without_the_secret_is_turned_away(start, tiny_folder):
    _, source = await start("prefill", load(tiny_folder))
    stranger, _ = await start("decode", load(tiny_folder), b"another cluster's")
    with pytest.raises(LinkError, match="secret"):
        await stranger.agent.link_to(source.peer)
    with pytest.raises(SetupError, match="secret"):
        await Gateway(b"another cluster's").connect([source])


async def test_a_caller_without_the_secret_learns_nothing_but_a_challenge(start, tiny_folder):
    _, info = await start("prefill", load(tiny_folder))
    for port in (info.peer.port, info.control_port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        challenge = await reader.readexactly(32)
        writer.write(challenge * 2)
        assert await reader.read() == b""
        writer.close()
