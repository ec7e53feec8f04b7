"""Each family on tensor-parallel ranks gives transformers' tokens, wherever its state comes from."""

import asyncio
import functools

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.timing import best_s
from tests.support import families, tiny
from tests.support.clusters import GREEDY, SPLIT, Brake, assert_clean, empty_pools, eventually, local_cluster
from tests.support.engines import fix_costs, load, transformers_greedy
from tests.support.retention import random_brumby
from tests.support.scheduling import KnowingDrafter

ONE_HEAD = {"num_key_value_heads": 1}
"""Two ranks replicate this head, and so share each fetch of its state."""
LENGTH = 9 * B - 2
"""An answer of four tokens then fills a block, whose end a second turn starts from."""
LOCAL = GREEDY | {"route": "local", "restore": "kv"}


@functools.cache
def peer(name):
    family, _, variant = name.partition(", ")
    if not variant:
        return families.peer(family)
    model_type, config = families.TUNED[family]
    build = random_brumby if family == "brumby" else functools.partial(tiny.random_model, model_type)
    return build(**config | ONE_HEAD)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny.save(peer(name), tmp_path_factory.mktemp("family")))


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    """Most of a tiny worker's start is spent on timing long steps, and no test here depends on their prices."""
    monkeypatch.setattr("kvrelay.engine.calibration.FAR_POSITION", 4 * B)
    monkeypatch.setattr("kvrelay.engine.calibration._best_s", functools.partial(best_s, tries=1))


def state_bytes(folder, length):
    """Return the size of one copy of a prompt's state, as an unsharded worker holds it."""
    model = load(folder)
    # Windowed layers send the window of the last block's start, where the prefix cache can resume.
    start = model.window.start(length // B * B) // B * B if model.window else 0
    sizes = {"kv": length, "window": length - start, "snapshot": B}
    return sum(model.pool_layout.bytes_per_token(form) * tokens for form, tokens in sizes.items())


async def answered(cluster, name, prompt, count=4, **options):
    answer = await cluster.client.generate(prompt, max_tokens=count, **options)
    assert answer.choices[0].token_ids == await asyncio.to_thread(transformers_greedy, peer(name), prompt, count)
    return answer


async def assert_all_clean(cluster):
    await assert_clean(cluster.client)
    groups = [group for worker in cluster.workers.values() for group in worker.engine.cache.groups.values()]
    await eventually(lambda: not any(group.pool.held for group in groups), "every pool's blocks came back")


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("name", "experts", "prefill_tp", "decode_tp"),
    [
        ("gpt_oss", "whole", 1, 2),
        ("qwen3_next", "sliced", 2, 1),
        ("deepseek_v3", "whole", 1, 2),
        ("gpt_oss", "sliced", 2, 1),
        ("qwen3_next, one head", "whole", 1, 2),
        ("deepseek_v3", "sliced", 2, 1),
        ("qwen3_moe", "sliced", 1, 2),
        ("qwen3_moe", "whole", 2, 1),
        ("mixtral", "sliced", 2, 1),
        ("mixtral", "whole", 1, 2),
        ("gemma3_text, one head", None, 1, 2),
        ("qwen3_5", None, 1, 2),
        ("brumby", None, 2, 1),
        ("brumby, one head", None, 1, 2),
    ],
)
async def test_colocated_and_through_a_hand_off_that_sends_each_byte_once(
    saved, uncompressed, name, experts, prefill_tp, decode_tp
):
    settings = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "enable_expert_parallel": experts == "whole"}
    async with local_cluster(saved(name), shares_pools=experts != "sliced", **settings) as cluster:
        workers = (await cluster.client.status()).workers
        assert [(w.backend, len(w.ranks)) for w in workers] == [("tuned", prefill_tp), ("tuned", decode_tp)]
        await answered(
            cluster, name, tiny.prompt(70, "colocated"), route="local" if decode_tp > 1 else "stay", **GREEDY
        )

        prompt = tiny.prompt(LENGTH, "handed off")
        first = await answered(cluster, name, prompt, **SPLIT)
        assert (first.report.tokens.kv, first.report.decode_worker) == (LENGTH, "decode-0")
        assert first.report.wire_bytes == state_bytes(saved(name), LENGTH)
        second = await answered(cluster, name, [*prompt, *first.choices[0].token_ids, 1, 2, 3], **SPLIT)
        assert (second.report.tokens.resident, second.report.tokens.computed) == (9 * B, 0)
        await assert_all_clean(cluster)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss", "deepseek_v3", "brumby"])
async def test_from_the_host_tier_and_from_a_disk_cache_of_another_degree(saved, name, tmp_path):
    prompt, options = tiny.prompt(LENGTH, "stored"), {"prefill": 0, "disk_cache": "8MiB", "state_dir": tmp_path}
    async with local_cluster(saved(name), decode_tp=2, host_cache="8MiB", **options) as cluster:
        await answered(cluster, name, prompt, 1, **LOCAL)
        await empty_pools(cluster)
        assert (await answered(cluster, name, prompt, **LOCAL)).report.loaded.host == 8 * B
        await empty_pools(cluster)
    async with local_cluster(saved(name), **options) as cluster:
        assert (await answered(cluster, name, prompt, **LOCAL)).report.loaded.disk == 8 * B


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss"])
async def test_an_answer_goes_on_after_a_drain_and_after_a_follower_is_lost(saved, name):
    async with local_cluster(saved(name), prefill_tp=2, decode_tp=2) as cluster:
        brake = Brake(cluster.workers["decode-0"], steps=5)
        answer = asyncio.create_task(answered(cluster, name, tiny.prompt(LENGTH, "drained"), 200, **SPLIT))
        await brake.held()
        draining = asyncio.create_task(cluster.client.drain("decode-0"))
        await eventually(lambda: not cluster.service.gateway.workers["decode-0"].available, "the gateway heard")
        brake.release()
        assert (await answer).report.decode_worker == "prefill-0"
        await draining
        await cluster.client.drain("decode-0", undo=True)

        brake = Brake(cluster.workers["decode-0"], steps=5)
        answer = asyncio.create_task(answered(cluster, name, tiny.prompt(LENGTH, "lost"), 10, **SPLIT))
        await brake.held()
        cluster.followers["decode-0"][0].close()
        brake.release()
        report = (await answer).report
        assert (report.recoveries, report.decode_worker) == (1, "prefill-0")


async def test_every_rank_rolls_its_recurrent_state_back_past_rejected_drafts(saved):
    name, prompt = "qwen3_next", tiny.prompt(20, "drafted")
    async with local_cluster(saved(name), prefill=0, decode_tp=2, speculation="auto") as cluster:
        engine, whole = cluster.workers["decode-0"].engine, [*prompt, *transformers_greedy(peer(name), prompt, 30)]
        fix_costs(engine, step_s=0.1, stream_s=1e-4, context_s=1e-9)
        engine.scheduler.speculator.drafters[:] = [KnowingDrafter(lambda s, count: whole[s.tokens.length :][:count])]
        speculation = (await answered(cluster, name, prompt, 30, **LOCAL)).report.speculation
        assert speculation.drafted > speculation.accepted > 0
