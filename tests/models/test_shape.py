"""Counting a model from its config, against what transformers builds from it."""

import copy
import re
from contextlib import suppress

import pytest
import torch
import transformers

from kvrelay.engine.calibration import sparsity_of
from kvrelay.errors import ModelError
from kvrelay.models.shape import find_shape, read_shape
from kvrelay.models.shape_built_in import BUILT_IN
from kvrelay.models.shape_families import FAMILIES
from kvrelay.models.shape_weights import weight_bytes
from kvrelay.planner.hardware import Devices, compute_costs, state_sizes
from tests.support import families, tiny
from tests.support.engines import load

IN_TRANSFORMERS = [family for family in FAMILIES if family != "brumby"]
SMALL = {
    "num_hidden_layers": 4,
    "n_layer": 4,
    "num_experts": 6,
    "num_local_experts": 6,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
BY_LAYER = ("layer_types", "moe_layers", "no_rope_layers")
OTHERS_KEYS = {
    "head_dim": 48,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
    "n_shared_experts": 3,
    "first_k_dense_replace": 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [1, 2],
    "moe_layers": [0],
    "num_experts": 5,
    "num_local_experts": 5,
    "n_routed_experts": 5,
    "kv_lora_rank": 32,
    "word_embed_proj_dim": 32,
    "full_attention_interval": 2,
    "intermediate_size": 72,
    "hidden_size": 1024,
}


def matrix_weights(raw_config):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(raw_config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    left_out = re.compile("wpe|embed_positions|norm|bias")
    return sum(p.numel() for name, p in model.named_parameters() if p.ndim > 1 and not left_out.search(name))


def small_config(family):
    """Return transformers' default config with few layers and experts."""
    raw_config = transformers.AutoConfig.for_model(family).to_dict()
    return {key: SMALL.get(key, value) for key, value in raw_config.items() if key not in BY_LAYER}


def edits(raw_config):
    """Yield the config with each count or switch left out, null or changed, and with other families' keys added."""
    for key, value in raw_config.items():
        if isinstance(value, int | None) and "token_id" not in key:
            yield f"no {key}", {name: kept for name, kept in raw_config.items() if name != key}
            for changed in {None, not value if isinstance(value, bool) else 2 * (value or 1)} - {value}:
                yield f"{key}={changed}", raw_config | {key: changed}
    for key, value in OTHERS_KEYS.items():
        yield f"{key}={value}", raw_config | {key: value}


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_familys_weights_are_those_that_transformers_builds(family):
    assert read_shape(raw_config := small_config(family)).weights == matrix_weights(raw_config)


@pytest.mark.slow
@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_an_edited_config_is_counted_as_transformers_builds_it_or_refused(family):
    ratios = {}
    for edit, raw_config in edits(small_config(family)):
        with suppress(ModelError):
            counted = read_shape(raw_config).weights
            with suppress(Exception):  # transformers builds nothing from some edits, so they have no right count.
                ratios[edit] = counted / matrix_weights(raw_config)
    assert len(ratios) > 20 and {edit: ratio for edit, ratio in ratios.items() if ratio != 1} == {}


def test_llama_4_with_experts_in_every_other_layer_has_400_billion_weights():
    text = {"num_hidden_layers": 48, "num_local_experts": 128, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
    raw_config = {"model_type": "llama4", "text_config": small_config("llama4_text") | text}
    shape = read_shape(raw_config)
    assert shape.weights == matrix_weights(raw_config) and round(shape.weights / 1e9, 1) == 400.7
    assert round((shape.active_weights + 2 * shape.output_weights) / 1e9) == 17


@pytest.mark.parametrize(
    ("name", "billions", "active_billions", "kv_bytes"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8.03, 7.5, 131_072),
        ("Llama 3 70B", 70.55, 69.5, 327_680),
        ("llama3.1_70b", 70.55, 69.5, 327_680),
        ("meta-llama/Llama-2-7b-chat-hf", 6.74, 6.6, 524_288),
        ("deepseek-ai/DeepSeek-V3", 671.03, 36.6, 70_272),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46.7, 12.7, 131_072),
        ("Qwen/Qwen3-30B-A3B", 30.53, 3.0, 98_304),
        ("qwen3-235b-a22b", 235.09, 21.6, 192_512),
        ("openai/gpt-oss-20b", 20.91, 3.6, 49_152),
        ("gpt-oss-120b", 116.79, 5.1, 73_728),
        ("google/gemma-3-27b-it", 27.01, 27.0, 507_904),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", 79.67, 3.6, 24_576),
        ("Qwen/Qwen3.5-35B-A3B", 34.66, 2.9, 20_480),
    ],
)
def test_built_in_shapes_have_their_published_sizes_under_any_spelling(name, billions, active_billions, kv_bytes):
    shape = find_shape(name)
    assert round(shape.weights / 1e9, 2) == billions and 2 * shape.kv_values == kv_bytes
    assert round((shape.active_weights + shape.output_weights) / 1e9, 1) == active_billions


def test_the_kv_cache_is_as_large_as_the_engines(tiny_folder):
    shape, model = find_shape(str(tiny_folder)), load(tiny_folder)
    sizes = [sum(state.bytes_per_token for state in states) for states in (model.states, model.hidden_states)]
    assert [4 * shape.kv_values, 4 * shape.hidden_values] == sizes


@pytest.mark.parametrize("name", ["mamba", "mamba2", *families.ONE_OF_EACH])
def test_each_kind_of_state_is_as_large_as_the_engines(name, tmp_path_factory):
    folder = families.saved(name, tmp_path_factory)
    sizes, model = state_sizes(find_shape(str(folder)), "bfloat16"), load(folder, "bfloat16")
    assert sizes.kv == sum(state.bytes_per_token for state in model.states)
    assert sizes.snapshot == 16 * sum(state.bytes_per_token for state in model.snapshot_states)
    assert sizes.windowed == sum(model.states[layer].bytes_per_token for layer in model.windowed)
    assert sizes.window == model.window
    shape = find_shape(str(folder))
    planned = compute_costs(shape, weight_bytes(shape, None, 2), sizes, Devices(1e12, 1e11, 1e10))
    assert planned.sparsity == pytest.approx(sparsity_of(model))


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.windowed_layers])
@pytest.mark.parametrize(
    "changes",
    [{}, {"sliding_window": 64}, {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 2}],
)
def test_windows_that_a_config_does_not_list_are_those_that_transformers_gives_it(family, changes):
    raw_config = {key: value for key, value in small_config(family).items() if "window" not in key}
    raw_config |= changes | {"num_hidden_layers": 7, "max_position_embeddings": 8192}
    config, shape = transformers.AutoConfig.for_model(**copy.deepcopy(raw_config)), read_shape(raw_config)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * 7
    windowed = kinds.count("sliding_attention") if config.sliding_window else 0
    assert 7 * shape.windowed_values == windowed * shape.kv_values
    assert shape.sliding_window == (config.sliding_window if windowed else None)


def test_only_the_experts_of_gpt_oss_are_mxfp4():
    shape = find_shape("gpt-oss-120b")
    weights = weight_bytes(shape, shape.quantization, 2)
    assert weights.experts == shape.expert_weights * (1 / 2 + 2 / 32)
    assert weights.total - weights.experts == 2 * (shape.weights - shape.expert_weights)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_comes_before_a_built_in_shape_of_its_name(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama-3-8b").mkdir()
    (tmp_path / "llama-3-8b/config.json").write_text(tiny.config_for("llama").to_json_string(), encoding)
    assert find_shape("llama-3-8b") == find_shape("llama-3-8b/config.json") != read_shape(BUILT_IN["llama-3-8b"])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers = 0"),
        ({"vocab_size": "many"}, "vocab_size = 'many'"),
        ({"num_key_value_heads": True}, "num_key_value_heads = True"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "lacks num_experts_per_tok"),
        ({"num_local_experts": 8}, "sets num_local_experts, which cannot be planned for a llama model"),
        ({"model_type": "falcon"}, "model_type = 'falcon', and only these can be planned: brumby, cohere"),
        ({"model_type": "llava", "text_config": BUILT_IN["llama-3-8b"]}, "model_type = 'llava'"),
        ({"model_type": "gpt2", "n_embd": 8}, "different values for n_embd and hidden_size"),
        ({"layer_types": 7}, "layer_types = 7"),
        ({"mamba_d_state": 16}, "sets mamba_d_state"),
        ({"is_encoder_decoder": True}, "sets is_encoder_decoder"),
    ],
)
def test_a_config_that_cannot_be_counted_names_the_key(changes, problem):
    with pytest.raises(ModelError, match=problem):
        read_shape(BUILT_IN["llama-3-8b"] | changes)


def test_each_approximation_has_a_caveat():
    raw_config = {"model_type": "mistral3", "text_config": BUILT_IN["llama-3-8b"], "quantization_config": {"bits": 4}}
    caveats = read_shape(raw_config).caveats
    assert len(caveats) == 2 and "Only the text model" in caveats[0] and "quantized" in caveats[1]
    assert not find_shape("llama-3-8b").caveats
