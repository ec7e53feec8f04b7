"""Plans for models with windows, recurrent state or experts."""

import json
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from kvrelay.bench.load.workload import Request
from kvrelay.errors import KvrelayError
from kvrelay.models.shape import find_shape
from kvrelay.models.shape_weights import weight_bytes
from kvrelay.planner.simulator.cluster import TierPrices
from kvrelay.planner.worker_profile import HardwareOptions, from_cluster, from_presets
from kvrelay.results import Calibration
from kvrelay.routing.costs import LinkCosts
from kvrelay.routing.work import DENSE, Sparsity
from tests.planner.test_plan import plan
from tests.planner.test_simulator import COSTS, KINDS, cluster, shared, simulate


def sent(model, tokens):
    return plan(model, f"--prompt-tokens={tokens}", "--json")["hand_off_bytes"]


def test_windowed_layers_send_one_window_of_a_long_prompt():
    one, eight = sent("gemma-3-27b", 1024), sent("gemma-3-27b", 8192)
    assert one["windowed"] == eight["windowed"] == 52 * 1024 * 16 * 256 * 2
    assert eight["full_attention"] == 8 * one["full_attention"] == 10 * 8192 * 16 * 256 * 2
    assert "436 MB for the last 1,024 tokens in the windowed layers" in plan("gemma-3-27b")


def test_a_hybrid_sends_one_snapshot_at_any_length():
    short, long = sent("qwen3-next-80b-a3b", 100), sent("qwen3-next-80b-a3b", 100_000)
    assert short["snapshot"] == long["snapshot"] == 36 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert long["total"] == long["snapshot"] + 1000 * short["full_attention"]


def test_retention_sends_whichever_is_smaller(tmp_path):
    config = {"model_type": "brumby", "num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 17_408}
    config |= {"num_attention_heads": 40, "num_key_value_heads": 8, "vocab_size": 151_936, "switch_over_seq_len": 8192}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    before, at, far = (sent(path, tokens) for tokens in (8192, 8448, 65_536))
    assert before["snapshot"] == at["windowed"] == 0 and before["total"] < at["total"] == far["total"]
    assert "From 8,448 tokens on" in plan(path)
    with pytest.raises(KvrelayError, match="--kv-cache-dtype: cannot be fp8"):
        plan(path, "--kv-cache-dtype=fp8")


def test_a_step_reads_the_active_weights_for_one_stream_and_all_for_many():
    shape, options = find_shape("qwen3-30b-a3b"), HardwareOptions(memory_bytes_per_s=1e12)
    costs = from_presets(shape, options, 1000).prices.compute
    assert costs.pass_s(1) == pytest.approx(2 * (shape.active_weights + 2 * shape.output_weights) / 1e12)
    assert costs.pass_s(2048) == pytest.approx(2 * shape.weights / 1e12)


def test_under_expert_parallelism_a_small_batch_waits_for_the_busiest_device():
    sliced, whole = (
        from_presets(find_shape("mixtral-8x7b"), HardwareOptions(devices=8, enable_expert_parallel=on), 1000)
        for on in (False, True)
    )
    assert whole.prices.compute.pass_s(1) > 3 * sliced.prices.compute.pass_s(1)
    assert whole.prices.compute.pass_s(2048) == pytest.approx(sliced.prices.compute.pass_s(2048))
    assert whole.serve_flags == ("--enable-expert-parallel",)
    with pytest.raises(KvrelayError, match="--enable-expert-parallel: needs an expert for each"):
        plan("llama-3-8b", "--enable-expert-parallel")


def test_prices_that_name_no_window_and_no_experts_are_read_as_they_were_measured():
    prices = {name: getattr(COSTS, name) for name in (*COSTS._fields[:6], "chunk_tokens")}
    worker = SimpleNamespace(
        calibration=msgspec.convert(prices, Calibration), role="decode", blocks_total=100, tiers=(), device="cpu"
    )
    vars(worker).update(dtype="bfloat16", kv_cache_dtype="auto", precision="bfloat16")
    status = SimpleNamespace(ready=True, workers=[worker], links=(), block_tokens=16, model="gpt-oss-20b")
    measured = from_cluster(find_shape("gpt-oss-20b"), status, HardwareOptions()).prices
    assert measured.compute == COSTS and measured.compute.sparsity == DENSE and measured.sizes.window is None


def test_simulated_steps_count_windows_and_experts():
    sparsity = Sparsity(128, 0.8, 1 / 16)
    costs = COSTS._replace(expert_s=0.1, sparsity=sparsity)
    [attempt], _ = simulate([Request(100, 300)], cluster(compute=costs, sizes=KINDS["mixed windows"]))
    assert attempt.ttft_s == pytest.approx(costs.prefill_s(0, 100), rel=0.01)
    decode_s = sum(costs.decode_s(1, sparsity.context(length)) for length in range(101, 400))
    assert attempt.seconds - attempt.ttft_s == pytest.approx(decode_s, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_simulated_hand_off_sends_what_the_estimate_says(kind):
    sizes = KINDS[kind]
    [attempt], gateway = simulate([shared(0, 1, 2, 3, 4)], cluster(2, 1, "always-transfer", sizes=sizes))
    carried_bytes = sum(link.sending.carried_bytes for link in gateway.network.links)
    assert attempt.route == "remote" and carried_bytes == pytest.approx(sizes.state_bytes(0, 2049), rel=0.02)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tiers", [{}, {"host": TierPrices(10**9, LinkCosts(0, 1e-10))}])
def test_a_simulated_prefix_is_reused_from_the_pool_or_a_tier(kind, tiers):
    others = [shared(10 * n, *range(10 * n, 10 * n + 4)) for n in range(1, 30)] if tiers else []
    requests = [shared(0, 1, 2, 3, 4), *others, shared(400, 1, 2, 3, 4, 5)]
    attempts, _ = simulate(requests, cluster(sizes=KINDS[kind], tiers=tiers, pool_tokens=8192))
    assert attempts[-1].cached_tokens == 2048 and all(attempt.seconds for attempt in attempts)


def test_a_simulated_tier_stores_no_hidden_states_of_a_prompt_beyond_its_window():
    sizes, tiers = replace(KINDS["mixed windows"], hidden=900), {"host": TierPrices(10**9, LinkCosts(0, 1e-10))}
    _, gateway = simulate([shared(0, 1, 2, 3, 4)], cluster(sizes=sizes, tiers=tiers))
    [worker] = gateway.workers.values()
    stored = worker.scheduler.cache.tiers["host"].entries.values()
    assert {entry.form for entry in stored} == {"full", "window"}


@pytest.mark.parametrize(
    ("kind", "limit"), [("hybrid", {"snapshot_slots": 4}), ("mixed windows", {"window_tokens": 1024})]
)
def test_simulated_requests_wait_for_whichever_pool_is_full(kind, limit):
    requests = [Request(200, 100)] * 16
    roomy, tight = (simulate(requests, cluster(sizes=KINDS[kind], **pools))[0] for pools in ({}, limit))
    assert max(one.ttft_s for one in roomy) < min(one.seconds for one in roomy)
    assert max(one.ttft_s for one in tight) > min(one.seconds for one in tight)


@pytest.mark.parametrize("model", ["gemma-3-27b", "gpt-oss-20b", "qwen3-next-80b-a3b"])
def test_the_pools_together_fill_most_of_the_memory_that_the_weights_leave(model):
    shape, options = find_shape(model), HardwareOptions(devices=1, memory_bytes=200 * 10**9)
    prices = from_presets(shape, options, 8192).prices
    sizes, spare_bytes = prices.sizes, 200e9 - weight_bytes(shape, shape.quantization, 2).total
    held_bytes = prices.pool_tokens * (sizes.kv - sizes.windowed) + prices.window_tokens * sizes.windowed
    held_bytes += prices.snapshot_slots * sizes.snapshot
    assert 0.79 * spare_bytes < held_bytes < 0.86 * spare_bytes
    assert 0 < prices.prompts_held(8192) * sizes.state_bytes(0, 8192) <= held_bytes
