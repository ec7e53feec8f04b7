"""An FP8 KV cache on every route and in every tier, through real workers and sockets."""

import psutil
import pytest
from pydantic import ValidationError

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.engine.engine import Engine
from kvrelay.kernels.select import vector_sets
from kvrelay.routing.costs import Compression
from kvrelay.settings import Settings
from kvrelay.worker import loading
from kvrelay.worker.resources import ResourceShare
from tests.support import families, tiny
from tests.support.clusters import GREEDY, SPLIT, assert_clean, empty_pools, local_cluster, pages_of, tokens
from tests.support.engines import load, run
from tests.support.writes import never_pack

pytestmark = [
    pytest.mark.usefixtures("uncompressed"),
    pytest.mark.skipif(not vector_sets(), reason="only the compiled kernels round alike in any batch"),
]

PROMPT = tiny.prompt(12 * B + 5, "fp8")
FP8 = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
KV_VALUES = 3 * 2 * 4 * 16
"""A token of the multi-head model has keys and values in 3 layers, for 4 heads of 16."""
HIDDEN_VALUES = 2 * 64
ANSWER = {"max_tokens": 8, "logprobs": 0}


def sampled(engine):
    events = run(engine, PROMPT, **ANSWER)
    return [event.sampled.token for event in events], [event.sampled.logprob for event in events]


def first_logprob(folder, kv_cache_dtype):
    _, logprobs = sampled(Engine(load(folder, kv_cache_dtype=kv_cache_dtype), 256))
    return logprobs[0]


@pytest.fixture(scope="module")
def expected(multi_head_folder):
    """The tokens of one colocated worker."""
    return tuple(sampled(Engine(load(multi_head_folder, **FP8), 256))[0])


async def handed_off(cluster, expected, **options):
    """Return the report of a hand-off that gives the expected tokens and leaves both pools with the same bytes."""
    answer = await cluster.client.generate(PROMPT, **ANSWER | SPLIT | options)
    assert answer.choices[0].token_ids == expected
    assert pages_of(cluster.workers["decode-0"], PROMPT) == pages_of(cluster.workers["prefill-0"], PROMPT)
    await assert_clean(cluster.client)
    return answer.report


@pytest.mark.parametrize("link", ["packed", "direct", "shm"])
async def test_a_hand_off_moves_a_byte_for_each_value(multi_head_folder, expected, link, monkeypatch):
    if link == "direct":
        never_pack(monkeypatch)
    async with local_cluster(multi_head_folder, shares_pools=link == "shm", **FP8) as cluster:
        report = await handed_off(cluster, expected)
        assert report.tokens.kv == len(PROMPT) and (report.transport == "shm") == (link == "shm")
        assert report.wire_bytes == len(PROMPT) * KV_VALUES


@pytest.mark.parametrize("codec", ["int8", "fp8"])
async def test_a_lossy_codec_neither_grows_nor_rounds_it(multi_head_folder, expected, codec):
    async with local_cluster(multi_head_folder, **FP8) as cluster:
        assert (await handed_off(cluster, expected, codec=codec)).wire_bytes == len(PROMPT) * KV_VALUES


async def test_the_lossless_codec_shrinks_it(multi_head_folder, expected, monkeypatch):
    monkeypatch.setattr(Compression, "pays", lambda *_: True)
    async with local_cluster(multi_head_folder, **FP8) as cluster:
        assert 0 < (await handed_off(cluster, expected)).wire_bytes < len(PROMPT) * KV_VALUES


async def test_hidden_states_stay_in_the_models_dtype_and_are_sent_only_on_request(multi_head_folder, expected):
    async with local_cluster(multi_head_folder, **FP8) as cluster:
        report = await handed_off(cluster, expected, restore="hidden")
        assert (report.tokens.hidden, report.wire_bytes) == (len(PROMPT), len(PROMPT) * HIDDEN_VALUES * 2)
        lossy = await cluster.client.generate(PROMPT[::-1], **ANSWER | SPLIT | {"restore": "hidden", "codec": "int8"})
        assert lossy.report.wire_bytes == len(PROMPT) * HIDDEN_VALUES * (1 + 2 / 64)
        automatic = await cluster.client.generate(PROMPT[1:], **ANSWER | SPLIT | {"restore": "auto"})
        assert automatic.report.tokens.hidden == 0


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2)])
async def test_it_moves_between_tensor_parallel_degrees(multi_head_folder, prefill_tp, decode_tp):
    options = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "kv_cache_dtype": "fp8", "shares_pools": decode_tp > 1}
    async with local_cluster(multi_head_folder, **options) as cluster:
        answer = await cluster.client.generate(PROMPT, **ANSWER | SPLIT)
        assert (answer.report.tokens.kv, answer.report.wire_bytes) == (len(PROMPT), len(PROMPT) * KV_VALUES)
        assert answer.choices[0].token_ids == await tokens(cluster.client, PROMPT, max_tokens=8, route="stay")


async def test_mlas_latent_is_fp8_too(tmp_path_factory):
    folder = families.saved("deepseek_v3", tmp_path_factory)
    async with local_cluster(folder, kv_cache_dtype="fp8") as cluster:
        local, _ = sampled(Engine(load(folder, kv_cache_dtype="fp8"), 256))
        assert (await handed_off(cluster, tuple(local))).wire_bytes == len(PROMPT) * 3 * (24 + 8)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_it_changes_a_prediction_only_a_little(tiny_folder, tmp_path_factory, family):
    folder = tiny_folder if family == "llama" else families.saved(family, tmp_path_factory)
    assert 0 < abs(first_logprob(folder, "auto") - first_logprob(folder, "fp8")) < 0.3


@pytest.mark.parametrize(("family", "module"), [("gpt_neox", "query_key_value"), ("gpt2", "c_attn")])
def test_a_large_key_bias_that_softmax_cancels_costs_no_precision(tmp_path, family, module):
    model = tiny.random_model(family)
    small = tiny.save(model, tmp_path / "small")
    for name, bias in model.named_parameters():
        if name.endswith(f"{module}.bias"):
            # GPT-NeoX groups its outputs by head, and RoPE rotates the first 4 values of each key.
            unrotated = bias.data.view(4, 3, 16)[:, 1, 4:] if family == "gpt_neox" else bias.data.view(3, -1)[1]
            unrotated += 100
    large = tiny.save(model, tmp_path / "large")
    assert first_logprob(large, "fp8") == first_logprob(small, "fp8")
    assert first_logprob(large, "fp8") == pytest.approx(first_logprob(large, "auto"), abs=0.3)


async def test_the_tiers_hold_half_the_bytes_and_share_nothing_across_dtypes(tiny_folder, tmp_path):
    """With one KV head, bfloat16 tiers hold KV cache too, and not hidden states."""
    folder, stored = tiny.save(tiny.random_model(num_key_value_heads=1), tmp_path / "model"), {}
    options = {"prefill": 0, "dtype": "bfloat16", "state_dir": tmp_path / "state", "disk_cache": "8MiB"}
    for dtype in ("auto", "fp8"):
        async with local_cluster(folder, kv_cache_dtype=dtype, host_cache="8MiB", **options) as cluster:
            cold = await cluster.client.generate(PROMPT, **ANSWER | GREEDY, restore="kv")
            await empty_pools(cluster)
            warm = await cluster.client.generate(PROMPT, **ANSWER | GREEDY, restore="kv")
            assert (cold.usage.cached_tokens, warm.report.loaded.host, warm.choices) == (0, 12 * B, cold.choices)
        files = set(tmp_path.glob("state/cache/*/??/*")).difference(*stored.values())
        stored[dtype] = files
        header_bytes, block_values = 64, B * 3 * 2 * 16
        assert {file.stat().st_size - header_bytes for file in files} == {block_values * (1 if dtype == "fp8" else 2)}


async def test_a_named_context_is_loaded_from_disk_after_a_restart(multi_head_folder, expected, tmp_path):
    options = FP8 | {"prefill": 0, "state_dir": tmp_path, "disk_cache": "8MiB"}
    async with local_cluster(multi_head_folder, **options) as cluster:
        context = await cluster.client.create_context(PROMPT[: 12 * B])
        await empty_pools(cluster)
    assert {file.suffix for file in tmp_path.glob("cache/*/??/*")} == {".kv"}
    async with local_cluster(multi_head_folder, **options) as cluster:
        answer = await cluster.client.generate(PROMPT[12 * B :], context=context.id, restore="kv", **ANSWER | GREEDY)
        assert (answer.choices[0].token_ids, answer.report.loaded.disk) == (expected, 12 * B)
        await cluster.client.delete_context(context.id)
        assert not list(tmp_path.glob("cache/*/??/*"))


def test_the_same_memory_holds_a_token_for_each_byte_of_its_values(multi_head_folder, monkeypatch):
    monkeypatch.setattr(loading, "spare_bytes", lambda *_: 2 * 100 * B * KV_VALUES)  # A pool takes half by default.
    share = ResourceShare("cpu", (), psutil.virtual_memory().total, 0.0)
    storage = loading.load_engine("decode-0", Settings(model=str(multi_head_folder), **FP8), share).storage
    assert (storage.blocks, storage.kv.bytes_per_token, storage.hidden_is_smaller) == (100, KV_VALUES, False)


@pytest.mark.parametrize("form", ["hidden", "hidden-fp8"])
def test_a_pool_of_hidden_states_is_refused_with_it(form):
    with pytest.raises(ValidationError, match=f"--kv-cache-dtype fp8 rules out --pool-form {form},"):
        Settings(model="tiny", kv_cache_dtype="fp8", pool_form=form)
