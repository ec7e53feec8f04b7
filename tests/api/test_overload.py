import asyncio

import grpc
import pytest

from kvrelay import Chunk, KvrelayError, OverloadedError
from kvrelay.api import output_buffer
from kvrelay.api.limits.fair_limit import FairLimit
from kvrelay.v1 import kvrelay_pb2, kvrelay_pb2_grpc
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, assert_clean, eventually, local_cluster, tokens
from tests.support.engines import reference
from tests.support.http import exchange


async def test_at_ten_times_capacity_the_excess_is_refused_at_once_and_the_rest_finish(tiny_folder):
    prompts = [tiny.prompt(100, number) for number in range(160)]
    async with local_cluster(tiny_folder, max_requests=16, pool_tokens=512) as cluster:
        brakes = [Brake(worker) for worker in cluster.workers.values()]
        requests = [asyncio.create_task(tokens(cluster.client, prompt, max_tokens=20)) for prompt in prompts]
        await eventually(lambda: sum(request.done() for request in requests) == 144, "all but 16 were refused")
        status, headers, text = await exchange(f"{cluster.url}/v1/completions", b'{"prompt": "hi"}')
        assert status == 429 and int(headers["retry-after"]) >= 1 and "16 of 16" in text
        for brake in brakes:
            brake.release()
        for prompt, result in zip(prompts, await asyncio.gather(*requests, return_exceptions=True), strict=True):
            if isinstance(result, OverloadedError):
                assert result.retry_after_s >= 1
            else:
                assert result == reference(tiny_folder, prompt, max_tokens=20)
        await assert_clean(cluster.client)


async def test_each_choice_counts_but_an_idle_server_takes_any_valid_request(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, max_requests=4) as cluster:
        assert len((await cluster.client.generate("hi", n=8, max_tokens=2)).choices) == 8
        brake = Brake(cluster.workers["decode-0"])
        first = asyncio.create_task(cluster.client.generate("hi", n=3, max_tokens=2))
        await brake.held()
        with pytest.raises(OverloadedError, match="3 of 4"):
            await cluster.client.generate("hi", n=2)
        brake.release()
        await first


@pytest.mark.slow
async def test_a_client_that_does_not_read_holds_no_blocks_and_later_gets_everything(tiny_folder):
    request = kvrelay_pb2.GenerateRequest(prompt="hi", max_tokens=500, n=8, logprobs=20, **GREEDY)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with (
        local_cluster(tiny_folder, pool_tokens=8192) as cluster,
        grpc.aio.insecure_channel(cluster.address, small_window) as channel,
    ):
        call = kvrelay_pb2_grpc.InferenceServiceStub(channel).GenerateStream(request)
        chunks = [await call.read()]
        await assert_clean(cluster.client)
        while (chunk := await call.read()) is not grpc.aio.EOF:
            chunks.append(chunk)
    answer = tuple(token for chunk in chunks if chunk.index == 7 for token in chunk.token_ids)
    assert answer == reference(tiny_folder, [tiny.BOS, *b"hi"], max_tokens=500)
    assert len(chunks) < 8 * 500 / 2


async def test_waiting_tokens_are_joined_and_a_lone_one_is_not_held_back():
    buffer = output_buffer.OutputBuffer(FairLimit(1000, "bytes").hold("red"))
    chunks = aiter(buffer)
    buffer.put(Chunk(text="a", token_ids=(1,)))
    assert (await anext(chunks)).text == "a"
    for index, text in ((0, "b"), (1, "x"), (0, "c")):
        buffer.put(Chunk(index=index, text=text, token_ids=(ord(text),)))
    assert [await anext(chunks), (await anext(chunks)).text] == [Chunk(text="bc", token_ids=(98, 99)), "x"]


async def test_an_answer_that_nobody_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(output_buffer, "UNREAD_S", 0.01)
    buffer = output_buffer.OutputBuffer(FairLimit(1000, "bytes").hold("red"))
    buffer.put(Chunk(text="a"))
    buffer.end((None, None))
    await asyncio.sleep(0.1)
    with pytest.raises(KvrelayError, match="read nothing"):
        await anext(aiter(buffer))
