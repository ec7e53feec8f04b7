import asyncio
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import Client, DeadlineExceededError, InvalidRequestError, Options, UnavailableError
from kvrelay.api import request
from kvrelay.cli.generate import REQUEST_FLAGS
from kvrelay.v1 import kvrelay_pb2, kvrelay_pb2_grpc
from tests.support.clusters import GREEDY, SPLIT, Valve, assert_clean, eventually, local_cluster, tokens


def test_every_front_end_knows_the_validators_options():
    options = {*request.Options.model_fields, "warm_prefix"}
    assert set(Options.__annotations__) == options
    assert set(kvrelay_pb2.GenerateRequest.DESCRIPTOR.fields_by_name) == options | {"prompt", "token_ids", "messages"}
    assert set(REQUEST_FLAGS) - {"timeout"} <= options


async def test_the_blocking_client_gives_what_the_async_one_does(tiny_folder):
    def use(address):
        with Client(address) as client:
            streamed = [token for chunk in client.stream("hi", max_tokens=9, **GREEDY) for token in chunk.token_ids]
            abandoned = client.stream("hi", **GREEDY)
            next(abandoned)
            abandoned.close()
            whole = client.generate(np.array([256, *b"hi"]), max_tokens=9, seed=None, **GREEDY)
            return tuple(streamed), whole.choices[0].token_ids, client.status().model

    async with local_cluster(tiny_folder) as cluster:
        expected = await tokens(cluster.client, "hi", max_tokens=9)
        assert await asyncio.to_thread(use, cluster.address) == (expected, expected, "tiny")
        await assert_clean(cluster.client)


async def test_a_deadline_stops_the_work(tiny_folder):
    valve = Valve()
    async with local_cluster(tiny_folder, valve=valve) as cluster:
        valve.allow(0)
        with pytest.raises(DeadlineExceededError):
            await cluster.client.generate("hi", timeout=0.3, **SPLIT)
        await eventually(
            lambda: not any(w.engine.cache.pool.held for w in cluster.workers.values()), "the work stopped"
        )
        assert cluster.workers["decode-0"].engine.cache.pool.idle == 0


async def test_health_follows_the_workers_and_two_prompts_are_refused(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        with pytest.raises(grpc.RpcError, match="token_ids: cannot be sent together with prompt"):
            both = kvrelay_pb2.GenerateRequest(prompt="a", token_ids=[1])
            await kvrelay_pb2_grpc.InferenceServiceStub(channel).Generate(both)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
        cluster.workers["decode-0"].close()
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        watch.cancel()


def test_the_client_names_what_it_cannot_send_or_reach():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address) as client:
            with pytest.raises(UnavailableError, match=address):
                client.generate("hi")
            with pytest.raises(TypeError, match="max_token"):
                client.generate("hi", max_token=1)
            for prompt, options, field in [
                ("hi", {"top_k": 0.5}, "top_k"),
                (b"hi", {}, "prompt"),
                ("hi", {"timeout": float("nan")}, "timeout"),
                ("\ud800", {}, "prompt"),
                ([{"role": "user", "text": "hi"}], {}, "messages"),
            ]:
                with pytest.raises(InvalidRequestError) as refusal:
                    client.generate(prompt, **options)
                assert refusal.value.field == field
