import asyncio
import json

import pytest
from typer.testing import CliRunner

from kvrelay.cli.app import build_app
from tests.support.clusters import local_cluster


@pytest.mark.parametrize("reduced", [False, True])
async def test_the_status_shows_the_precision_of_the_weights_and_of_the_kv_cache(tiny_folder, reduced):
    settings = {"quantization": "int8", "kv_cache_dtype": "fp8"} if reduced else {}
    async with local_cluster(tiny_folder, prefill=0, **settings) as cluster:
        command = ["status", "--address", cluster.address]
        text = (await asyncio.to_thread(CliRunner().invoke, build_app(), command)).stdout
        as_json = (await asyncio.to_thread(CliRunner().invoke, build_app(), [*command, "--json"])).stdout
    [worker] = json.loads(as_json)["workers"]
    if reduced:
        assert worker["quantization"].startswith("int8") and worker["kv_cache_dtype"] == "fp8"
        assert f"in float32 with quantized weights ({worker['quantization']}) and an FP8 KV cache." in text
    else:
        assert (worker.get("quantization"), worker["kv_cache_dtype"]) == (None, "float32") and "It runs in" not in text
