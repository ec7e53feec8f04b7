import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.triton_sources import entry_kernels

pytestmark = pytest.mark.slow

SMALL = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 64}
LLAMA_3 = SMALL | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_2 = SMALL | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
WINDOWED_QWEN = SMALL | {"model_type": "qwen3", "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 128}
WINDOWED_QWEN |= {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1, "hidden_act": "relu"}
NEOX = SMALL | {"model_type": "gpt_neox", "num_attention_heads": 1}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 160, "n_head": 2, "tie_word_embeddings": False}
LORA_KERNELS = {"_shrink", "_expand"}
KERNELS = {"_single_row", "_normalize", "_activate", "_store", "_prefill", "_decode", "_sample", "_copy"} | LORA_KERNELS
PREFIX_KERNELS = {"_attend_to_part", "_merge_parts"}
QUANTIZED_KERNELS = {"_store", "_prefill", "_decode", "_quantized_linear"}
MLA_KERNELS = {"_store_latent", "_attend_to_latents", "_merge_ranges"}
EXPERT_KERNELS = {"_normalize", "_single_row", "_route", "_sort_pairs", "_grouped_linear", "_sum_experts"}
LAYER_KERNELS = {
    "gated attention with sinks": {"_store", "_prefill", "_decode"},
    "MLA of 16 heads in fp8": MLA_KERNELS,
    "MLA of 128 heads": MLA_KERNELS,
    "gated delta": {"_convolve", "_keep_last_inputs", "solve_chunks", "scan_chunks", "step_tokens", "_gated_norm"},
    "MXFP4 experts": EXPERT_KERNELS,
    "grouped experts": EXPERT_KERNELS,
    "LoRA": LORA_KERNELS,
    "copy between pools": {"_copy_from_pool"},
}
SMALLEST_SHARED_MEMORY = 99 << 10
FEWEST_WEIGHT_EXCHANGES = 8
"""A thread's weights fill eight 16-byte stores. A kernel has fewer shuffles than that to find its warp's number."""


def compiled_by(script, cache, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(LLAMA_3, "bfloat16"), (LLAMA_2, "bfloat16"), (WINDOWED_QWEN, "bfloat16"), (NEOX, "float16"), (GPT2, "float32")],
    ids=["llama 3", "llama 2", "qwen3", "neox", "gpt2"],
)
def test_every_kernel_compiles_for_sm_90_and_none_after_start_up(shape, dtype, tmp_path):
    """A step that had to compile would stall its streams for seconds, and be taken for a hang."""
    found = compiled_by("compile_for_hopper.py", tmp_path, json.dumps(shape), dtype)
    assert {k["name"] for k in found["kernels"]} == KERNELS | (set() if shape is WINDOWED_QWEN else PREFIX_KERNELS)
    assert all(k["bytes"] and k["shared"] <= SMALLEST_SHARED_MEMORY for k in found["kernels"]), found
    assert any(k["wgmma"] for k in found["kernels"]) == (dtype != "float32")
    assert found["late"] == []


@pytest.mark.parametrize(
    ("capability", "shared", "kind"), [(80, SMALLEST_SHARED_MEMORY, "fp8"), (90, 227 << 10, "int4")]
)
def test_quantized_kernels_compile_once_for_all_row_counts(capability, shared, kind, tmp_path):
    found = compiled_by("compile_quantized.py", tmp_path, capability, shared, kind)
    assert {k["name"] for k in found["kernels"]} == QUANTIZED_KERNELS
    assert all(k["shared"] <= shared for k in found["kernels"]) and not found["late"], found
    linear = [k for k in found["kernels"] if k["name"] == "_quantized_linear"]
    assert not any(k["spilled"] for k in linear), linear
    assert capability < 90 or all(k["exchanges"] < FEWEST_WEIGHT_EXCHANGES for k in linear), linear


@pytest.mark.parametrize(
    ("capability", "shared", "own_layers"),
    [
        (80, SMALLEST_SHARED_MEMORY, ["MLA of 16 heads in fp8", "grouped experts", "copy between pools"]),
        (90, 227 << 10, ["MLA of 128 heads", "MXFP4 experts", "gated attention with sinks"]),
    ],
    ids=["sm_80", "sm_90"],
)
def test_layers_of_real_shapes_fit_in_shared_memory_and_compile_once(capability, shared, own_layers, tmp_path):
    layers = [*own_layers, "gated delta", "LoRA"]
    found = compiled_by("compile_layers.py", tmp_path, capability, shared, *layers)
    assert {k["name"] for k in found["kernels"]} == set().union(*(LAYER_KERNELS[layer] for layer in layers))
    assert all(k["shared"] <= shared for k in found["kernels"]) and not found["late"], found
    assert not any(k["spilled"] for k in found["kernels"] if k["name"] == "_grouped_linear"), found


def test_this_file_compiles_every_kernel_of_the_package():
    assert entry_kernels() == KERNELS.union(PREFIX_KERNELS, QUANTIZED_KERNELS, *LAYER_KERNELS.values())
