"""One tenant cannot take the gateway's slots, threads, memory or event loop from the others."""

import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import AsyncClient, Chunk, InvalidRequestError, Logprob, OverloadedError
from kvrelay.api import output_buffer
from kvrelay.api.limits.fair_limit import FairLimit
from kvrelay.api.limits.inputs import LARGE_THREADS, SMALL_BYTES, InputLimiter
from tests.support.clusters import GREEDY, Brake, assert_clean, eventually, local_cluster, tokens
from tests.support.http import fetch


async def test_a_tenant_below_its_share_is_admitted_to_a_full_server(tiny_folder):
    async with (
        local_cluster(tiny_folder, prefill=0, max_requests=8, api_key=["red:r", "blue:b"]) as cluster,
        AsyncClient(cluster.address, api_key="r") as red,
        AsyncClient(cluster.address, api_key="b") as blue,
    ):
        brake, calls = Brake(cluster.workers["decode-0"]), []
        for client, n, held in ((red, 8, 8), (blue, 1, 9), (blue, 3, 12)):
            calls.append(asyncio.create_task(client.generate("hi", n=n, max_tokens=2)))
            await eventually(lambda held=held: cluster.service.choice_limit.total == held, "it was admitted")
        for client, own in ((red, 8), (blue, 4)):
            with pytest.raises(OverloadedError, match=f"{own} of 8 answers under way .--max-requests"):
                await client.generate("hi")
        brake.release()
        assert [len(answer.choices) for answer in await asyncio.gather(*calls)] == [8, 1, 3]


async def test_another_tenants_load_does_not_keep_a_batch_waiting():
    limit = FairLimit(8, "slots")
    limit.hold("red", 8)
    await limit.wait_for_half("blue", 1)
    reservation = limit.hold("blue", 2)
    waiting = asyncio.create_task(limit.wait_for_half("blue", 1))
    await asyncio.sleep(0)
    assert not waiting.done()
    reservation.close()
    await waiting


async def test_large_inputs_delay_no_small_one_and_tenants_take_turns():
    inputs, release, started = InputLimiter(), threading.Event(), []

    def large(tenant):
        return asyncio.create_task(
            inputs.run(tenant, SMALL_BYTES + 1, lambda: (started.append(tenant), release.wait()))
        )

    calls = [large(tenant) for tenant in ["red"] * 10 * LARGE_THREADS + ["blue"]]
    await eventually(lambda: started, "the first began")
    assert await inputs.run("red", 10, lambda: "done") == "done"
    release.set()
    await asyncio.gather(*calls)
    assert started.index("blue") < 2 * LARGE_THREADS


async def test_a_cancelled_request_keeps_its_turn_until_its_thread_is_free():
    inputs, release, started = InputLimiter(), threading.Event(), []

    def compile_slowly():
        started.append(None)
        release.wait()

    try:
        for _ in range(4 * LARGE_THREADS):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(inputs.run("red", 1, compile_slowly, compiles=True), 0.01)
        assert await asyncio.wait_for(inputs.run("blue", 1, lambda: "done", compiles=True), 30) == "done"
        assert len(started) <= LARGE_THREADS
    finally:
        release.set()


async def test_a_request_needs_no_thread_of_the_shared_pool(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        blocked = loop.run_in_executor(None, release.wait)
        try:
            assert len(await tokens(cluster.client, "hi", max_tokens=2, timeout=30)) == 2
        finally:
            release.set()
            await blocked


async def test_a_backlog_goes_out_in_bounded_chunks_with_turns_of_the_loop_between():
    limit, sizes, turns = FairLimit(1 << 30, "bytes"), [], []
    buffer = output_buffer.OutputBuffer(limit.hold("red"))
    for token in range(5000):
        buffer.put(Chunk(token_ids=(token,)))
    buffer.end((None, None))
    async for chunk in buffer:
        assert len(turns) == len(sizes)
        sizes.append(len(chunk.token_ids))
        asyncio.get_running_loop().call_soon(turns.append, None)
    assert sum(sizes) == 5000 and max(sizes) == output_buffer.JOINED_BYTES // output_buffer.TOKEN_BYTES
    assert limit.total == 0


async def test_a_backlog_of_logprobs_adds_few_objects_and_comes_out_unchanged():
    def chunk(token):
        top = tuple(Logprob(token_id=other, text="a", logprob=-0.1 * other, token_bytes=b"\xe2") for other in range(20))
        return Chunk(text="a", token_ids=(token,), logprobs=(Logprob(token_id=token, text="a", logprob=-1.0, top=top),))

    buffer = output_buffer.OutputBuffer(FairLimit(1 << 30, "bytes").hold("red"))
    before = len(gc.get_objects())
    for token in range(500):
        buffer.put(chunk(token))
    assert len(gc.get_objects()) - before < 1000
    buffer.end((None, None))
    assert output_buffer.join_chunks([part async for part in buffer]) == output_buffer.join_chunks(
        [chunk(token) for token in range(500)]
    )


async def test_an_answer_too_large_to_hold_is_refused_by_name_and_can_be_streamed(tiny_folder, monkeypatch):
    options = {"max_tokens": 200, "logprobs": 20, **GREEDY}
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        [whole] = (await cluster.client.generate("hi", **options)).choices
        monkeypatch.setattr(output_buffer, "MAX_ANSWER_BYTES", 400_000)
        with pytest.raises(InvalidRequestError, match="limit of 400000 bytes; stream it"):
            await cluster.client.generate("hi", **options)
        status, body = await fetch(f"{cluster.url}/v1/completions", json.dumps({"prompt": "hi", **options}).encode())
        assert status == 400 and "limit of 400000 bytes" in body["error"]["message"]
        streamed = output_buffer.join_chunks([chunk async for chunk in cluster.client.stream("hi", **options)])
        assert (streamed.text, streamed.token_ids) == (whole.text, whole.token_ids)
        assert [len(logprob.top) for logprob in whole.logprobs] == [20] * 200
        assert tuple(logprob.token_id for logprob in whole.logprobs) == whole.token_ids
        await assert_clean(cluster.client)
        assert cluster.service.answer_bytes.total == 0
