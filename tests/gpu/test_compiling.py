import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SMALL = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 64}
LLAMA_3 = SMALL | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_2 = SMALL | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
WINDOWED_QWEN = SMALL | {"model_type": "qwen3", "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 128}
WINDOWED_QWEN |= {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1, "hidden_act": "relu"}
NEOX = SMALL | {"model_type": "gpt_neox", "num_attention_heads": 1}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 160, "n_head": 2, "tie_word_embeddings": False}
KERNELS = {"_single_row", "_normalize", "_activate", "_store", "_prefill", "_decode", "_sample", "_copy"}
SMALLEST_SHARED_MEMORY = 99 << 10


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(LLAMA_3, "bfloat16"), (LLAMA_2, "bfloat16"), (WINDOWED_QWEN, "bfloat16"), (NEOX, "float16"), (GPT2, "float32")],
    ids=["llama 3", "llama 2", "qwen3", "neox", "gpt2"],
)
def test_every_kernel_compiles_for_sm_90_and_none_after_start_up(shape, dtype, tmp_path):
    """A step that had to compile would stall its streams for seconds, and be taken for a hang."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_hopper.py"), json.dumps(shape), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert {k["name"] for k in found["kernels"]} == KERNELS
    assert all(k["bytes"] and k["shared"] <= SMALLEST_SHARED_MEMORY for k in found["kernels"]), found
    assert any(k["wgmma"] for k in found["kernels"]) == (dtype != "float32")
    assert found["late"] == []
