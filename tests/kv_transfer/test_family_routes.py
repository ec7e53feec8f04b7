"""Each family with experts, windows or recurrent layers gives transformers' tokens, wherever its state comes from."""

import asyncio

import pytest
import transformers

from tests.support import families, quantized, tiny
from tests.support.clusters import GREEDY, SPLIT, Brake, assert_clean, empty_pools, local_cluster
from tests.support.engines import transformers_greedy

PROMPT = tiny.prompt(100, "routes")
CACHED = 96
ANSWER_TOKENS = 20
MXFP4 = "gpt_oss in mxfp4"
ONE_OF_EACH_KIND = [MXFP4, "qwen3_5_moe", "brumby"]
NAMES = list(dict.fromkeys([*ONE_OF_EACH_KIND, *families.ONE_OF_EACH, "deepseek_v2"]))


@pytest.fixture
def checkpoint(name, tmp_path, tmp_path_factory):
    """Return a family's folder, and a function that gives transformers' answer to a prompt."""
    if name == MXFP4:
        folder, unpacked = quantized.write_mxfp4(tmp_path)
        peer = transformers.AutoModelForCausalLM.from_pretrained(unpacked)
    else:
        folder, peer = families.saved(name, tmp_path_factory), families.peer(name)
    return folder, lambda prompt: transformers_greedy(peer, prompt, ANSWER_TOKENS)


async def empty_host_tiers(cluster):
    for worker in cluster.workers.values():
        host, _ = worker.engine.tiers
        await host.purge(list(host.tree.entries))


@pytest.mark.slow_after(len(ONE_OF_EACH_KIND))
@pytest.mark.parametrize("name", NAMES)
async def test_colocated_from_each_tier_through_a_hand_off_and_after_a_death(checkpoint):
    folder, peer_answer = checkpoint
    other = PROMPT[::-1]
    expected = {tuple(prompt): peer_answer(prompt) for prompt in (PROMPT, other)}
    async with local_cluster(folder, host_cache="16MiB", disk_cache="16MiB") as cluster:

        async def answered(prompt, **options):
            answer = await cluster.client.generate(prompt, max_tokens=ANSWER_TOKENS, **GREEDY | options)
            assert answer.choices[0].token_ids == expected[tuple(prompt)]
            return answer.report

        async def sources():
            """Return the prompt's tokens that came from the device, from host memory, and from disk."""
            report = await answered(PROMPT, route="local", restore="kv")
            assert (report.route, report.wire_bytes) == ("local", 0)
            return report.tokens.resident, report.loaded.host, report.loaded.disk

        assert {worker.backend for worker in (await cluster.client.status()).workers} == {"tuned"}
        assert await sources() == (0, 0, 0)
        device, *tiers = await sources()
        assert device >= CACHED and tiers == [0, 0]
        await empty_pools(cluster)
        assert await sources() == (0, CACHED, 0)
        await empty_pools(cluster)
        await empty_host_tiers(cluster)
        assert await sources() == (0, 0, CACHED)

        report = await answered(other, **SPLIT)
        assert (report.tokens.kv, report.decode_worker) == (len(other), "decode-0") and report.wire_bytes

        brake = Brake(cluster.workers["decode-0"], steps=8)
        answer = asyncio.create_task(answered(other, **SPLIT))
        await brake.held()
        cluster.workers["decode-0"].close()
        brake.release()
        report = await answer
        assert (report.recoveries, report.decode_worker) == (1, "prefill-0")
        await assert_clean(cluster.client)
