"""`kvrelay plan` with quantized weights and an FP8 KV cache."""

import asyncio
import json

import pytest

from kvrelay.errors import KvrelayError
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.models.shape import find_shape
from kvrelay.models.shape_built_in import BUILT_IN
from kvrelay.models.shape_weights import weight_bytes
from kvrelay.planner.hardware import state_sizes
from kvrelay.planner.worker_profile import HardwareOptions, from_presets
from tests.planner.test_plan import plan
from tests.support import tiny
from tests.support.clusters import local_cluster
from tests.support.engines import load

LAYER_WEIGHTS, HEAD_WEIGHTS = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336), 128_256 * 4096
"""The weights of Llama 3 8B are counted here. Its embedding is as large as its LM head."""
INT8 = {"config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}}}
COMPRESSED = INT8 | {"quant_method": "compressed-tensors", "format": "int-quantized"}


def quantized_config(folder, section):
    (folder / "config.json").write_text(json.dumps(BUILT_IN["llama-3-8b"] | {"quantization_config": section}))
    return folder


@pytest.mark.parametrize(("kind", "tied"), [("int8", True), ("int4", False), ("int4", True), ("fp8", False)])
def test_the_bytes_are_those_of_the_loaded_model(tmp_path, monkeypatch, kind, tied):
    weights, linear = [], ReferenceKernels.linear
    monkeypatch.setattr(
        ReferenceKernels, "linear", lambda self, spec: weights.append(spec.weight) or linear(self, spec)
    )
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "tie_word_embeddings": tied}
    tiny.random_model(**shape).save_pretrained(tmp_path)
    model = load(tmp_path, "bfloat16", "reference", quantization=kind, kv_cache_dtype="fp8")
    assert all(isinstance(weight, QuantizedWeight) for weight in weights)
    parts = [part for weight in weights for part in (weight.values, weight.scales, weight.zeros) if part is not None]
    loaded = sum(part.nbytes for part in parts) + (0 if tied else tiny.VOCAB_SIZE * 256 * 2)
    shape = find_shape(str(tmp_path))
    assert weight_bytes(shape, model.quantization, 2).total == pytest.approx(loaded, rel=0.02)
    assert state_sizes(shape, "bfloat16", "fp8").kv == sum(state.bytes_per_token for state in model.states)


@pytest.mark.parametrize(
    ("section", "layer_bytes", "head_bytes"),
    [
        ({"quant_method": "awq", "group_size": 128}, 0.5 + 3 / 128, 2),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "lm_head": True}, 0.5 + 2 / 32, 0.5 + 2 / 32),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1 + 2 / 128, 2),
        (COMPRESSED | {"ignore": ["lm_head", r"re:model\.layers\.[0-7]\."]}, 1.25, 2),
        ({"quant_method": "bitsandbytes"}, 2, 2),
    ],
)
def test_a_checkpoints_config_sets_the_memory_and_the_time_of_its_weights(tmp_path, section, layer_bytes, head_bytes):
    expected = LAYER_WEIGHTS * layer_bytes + HEAD_WEIGHTS * (head_bytes + 2)
    shape = find_shape(str(quantized_config(tmp_path, section)))
    prices = from_presets(shape, HardwareOptions(memory_bytes=40 * 10**9, memory_bytes_per_s=1e12), 1000).prices
    assert prices.compute.step_s == pytest.approx(expected / 1e12)
    assert prices.pool_tokens == int(0.8 * (40e9 - expected) / 131_072)
    assert ["bitsandbytes" in caveat for caveat in shape.caveats] == [True] * (layer_bytes == 2)


def test_the_flag_fits_a_model_on_fewer_devices():
    flags = ([], ["--quantization=fp8"], ["--quantization=int4"])
    assert [plan("llama-3-70b", *each, "--json")["devices_per_worker"] for each in flags] == [4, 2, 1]


def test_a_flag_that_contradicts_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(KvrelayError, match=r"already quantized \(awq int4"):
        plan(quantized_config(tmp_path, {"quant_method": "awq"}), "--quantization=int8")


@pytest.mark.parametrize("model", ["llama-3-8b", "llama-2-7b"])
def test_an_fp8_kv_cache_halves_what_is_held_and_sent(model):
    usual, fp8 = (plan(model, f"--kv-cache-dtype={dtype}", "--json") for dtype in ("auto", "fp8"))
    kv = usual["bytes_per_token"]["kv"] // 2
    assert fp8["bytes_per_token"] == usual["bytes_per_token"] | {"kv": kv, "kv_8bit": kv}
    assert fp8["break_even_bytes_per_s"] == pytest.approx(usual["break_even_bytes_per_s"] / 2)
    assert fp8["pool_tokens"] >= 2 * usual["pool_tokens"]


def test_the_simulator_sends_half_the_bytes_and_the_advice_repeats_the_flags(tmp_path):
    lines = ({"timestamp": 500 * n, "input_length": 1500, "output_length": 9, "hash_ids": []} for n in range(5))
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    common = ("llama-3-8b", f"--trace={trace}", "--devices=2", "--time-scale=1", "--json")
    usual, fp8 = plan(*common), plan(*common, "--quantization=int8", "--kv-cache-dtype=fp8")
    usual_bytes, fp8_bytes = (
        {each["policy"]: each["outcome"]["wire_bytes"] for each in answer["simulation"]["policies"]}["always-transfer"]
        for answer in (usual, fp8)
    )
    assert usual_bytes == 2 * fp8_bytes > 0
    assert any(sentence.endswith("--quantization int8 --kv-cache-dtype fp8.") for sentence in fp8["summary"])


async def test_a_running_cluster_gives_its_own_precision(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, quantization="int8", kv_cache_dtype="fp8") as cluster:
        answer = await asyncio.to_thread(plan, tiny_folder, f"--address={cluster.address}", "--json")
        with pytest.raises(KvrelayError, match="--kv-cache-dtype: is for presets"):
            plan(tiny_folder, f"--address={cluster.address}", "--kv-cache-dtype=fp8")
        sizes = cluster.workers["decode-0"].engine.scheduler.sizes
    assert (answer["bytes_per_token"]["kv"], answer["bytes_per_token"]["hidden"]) == (sizes.kv, sizes.hidden)
    assert "quantized weights (int8" in answer["basis"][0] and "FP8 KV cache" in answer["basis"][0]
