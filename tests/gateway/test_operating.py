"""Drains, roles and several gateways."""

import asyncio

import pytest

from kvrelay import InvalidRequestError
from kvrelay.cache.keys import BLOCK_TOKENS as B
from tests.support import tiny
from tests.support.clusters import SPLIT, Brake, assert_clean, eventually, local_cluster, states, until_ready
from tests.support.engines import reference

PROMPT = tiny.prompt(10 * B, "operating")


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        yield cluster


async def test_a_drain_moves_every_gateways_requests_and_can_be_undone(cluster, tiny_folder):
    other, brake = await cluster.add_gateway(), Brake(cluster.workers["decode-0"], 20)
    requests = [asyncio.create_task(f.client.generate(PROMPT, max_tokens=800, **SPLIT)) for f in (cluster, other)]
    await brake.held()
    await eventually(lambda: len(cluster.workers["decode-0"].engine.scheduler.admitted) == 2, "both were there")
    draining = asyncio.create_task(other.client.drain("decode-0"))
    await eventually(lambda: not cluster.service.gateway.workers["decode-0"].available, "the first gateway heard")
    brake.release()
    drained = await draining
    assert (drained.state, drained.requests, drained.blocks_held) == ("drained", 0, 0)
    for answer in await asyncio.gather(*requests):
        assert answer.choices[0].token_ids == reference(tiny_folder, PROMPT, max_tokens=800)
        assert answer.report.decode_worker == "prefill-0" and "decode-0 was drained" in answer.report.reason
    assert (await cluster.client.generate([1], max_tokens=2, **SPLIT)).report.decode_worker == "prefill-0"
    assert (await states((await cluster.add_gateway()).client))["decode-0"] == "drained"

    assert (await cluster.client.drain("decode-0", undo=True)).state == "ready"
    assert (await cluster.client.generate([1], max_tokens=2, **SPLIT)).report.decode_worker == "decode-0"
    await assert_clean(cluster.client)


async def test_a_drained_prefill_worker_first_finishes_the_prompts_that_it_has(cluster, tiny_folder):
    brake = Brake(cluster.workers["prefill-0"])
    request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=9, **SPLIT))
    await brake.held()
    draining = asyncio.create_task(cluster.client.drain("prefill-0"))
    await eventually(lambda: not cluster.service.gateway.workers["prefill-0"].available, "the drain began")
    assert (await states(cluster.client))["prefill-0"] == "draining"
    brake.release()
    answer = await request
    assert (answer.choices[0].token_ids, answer.report.tokens.kv) == (reference(tiny_folder, PROMPT, max_tokens=9), 160)
    assert (await draining).state == "drained"


async def test_roles_swap_under_a_running_stream_and_keep_their_caches(cluster, tiny_folder):
    brake = Brake(cluster.workers["decode-0"], 5)
    request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=30, **SPLIT))
    await brake.held()
    assert (await cluster.client.set_role("decode-0", "prefill")).role == "prefill"
    await cluster.client.set_role("prefill-0", "decode")
    brake.release()
    answer = await request
    assert (answer.choices[0].token_ids, answer.report.recoveries) == (reference(tiny_folder, PROMPT, max_tokens=30), 0)

    await until_ready(cluster.client)
    longer = PROMPT + tiny.prompt(3 * B, "more")
    answer = await (await cluster.add_gateway()).client.generate(longer, max_tokens=9, **SPLIT)
    report = answer.report
    assert answer.choices[0].token_ids == reference(tiny_folder, longer, max_tokens=9)
    assert (report.prefill_worker, report.decode_worker) == ("decode-0", "prefill-0")
    assert (report.tokens.resident, report.tokens.kv) == (10 * B, 3 * B)


async def test_bad_commands_are_refused_by_name(cluster):
    with pytest.raises(InvalidRequestError, match="'decode-7' is not one of: prefill-0, decode-0"):
        await cluster.client.drain("decode-7")
    with pytest.raises(InvalidRequestError, match=r"role: .*'prefill' or 'decode'"):
        await cluster.client.set_role("decode-0", "both")
    await cluster.client.drain("decode-0")
    with pytest.raises(InvalidRequestError, match="last one in service"):
        await cluster.client.drain("prefill-0")


async def test_the_doctor_tries_each_link_and_names_a_missing_worker(cluster):
    checks = {(check.subject, check.topic): check async for check in cluster.client.diagnose()}
    assert checks["decode-0", "model"].level == "ok" and checks["prefill-0", "UCX"].level == "warning"
    assert "works over tcp" in checks["prefill-0 to decode-0", "hand-off"].finding
    await assert_clean(cluster.client)
    cluster.workers["prefill-0"].close()
    await eventually(cluster.service.missing, "it was missed")
    [failure] = [check async for check in cluster.client.diagnose() if check.level == "failure"]
    assert "prefill-0" in failure.finding


async def test_two_gateways_cannot_drain_the_last_two_workers_between_them(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        other = await cluster.add_gateway()
        drains = (cluster.client.drain("prefill-0"), other.client.drain("decode-0"))
        assert any(
            isinstance(result, InvalidRequestError) for result in await asyncio.gather(*drains, return_exceptions=True)
        )
        assert "ready" in (await states(cluster.client)).values()
