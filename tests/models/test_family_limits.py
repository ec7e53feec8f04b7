"""What a tuned family cannot do is refused by name, and a config that it lacks falls to the general back end."""

import json

import pytest

from kvrelay.errors import ModelError, SetupError
from kvrelay.models.options import ModelOptions
from kvrelay.models.select import check_options, select_spec
from tests.support.engines import load
from tests.support.families import saved

FULL = {"layer_types": ["full_attention"] * 2, "num_hidden_layers": 2}


def spec_of(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    return select_spec(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit = 5.0"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 30.0}}, "attn_logit_softcapping"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act = gelu"),
        ("qwen3_next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size = 0"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim = 1"),
        ("qwen3_next", {"num_hidden_layers": 3}, "no full_attention layer"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_a_setting_that_the_layers_lack_falls_to_the_general_back_end(tmp_path, model_type, settings, named):
    assert named in spec_of(tmp_path, model_type, **settings).why


def test_trusting_the_code_of_a_quantized_tuned_model_is_refused_with_the_remedy(tmp_path):
    spec_of(tmp_path, "deepseek_v3", auto_map={"AutoModel": "own.Model"}, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ModelError, match=r"--trust-remote-code .*leave that flag out"):
        select_spec(tmp_path, trust_code=True)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "gemma3_text", "qwen3_next", "qwen3_5_moe_text"])
def test_a_bias_setting_that_transformers_ignores_for_the_family_is_ignored(tmp_path, model_type):
    spec = spec_of(tmp_path, model_type, attention_bias=True, mlp_bias=True)
    assert not spec.mlp_bias and spec.qkv_bias == spec.out_bias == (model_type != "mixtral")


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, r"num_experts_per_tok \(9\) cannot be taken from 8 experts"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4 is supported only for experts"),
        ("mixtral", {"sliding_window": -4}, "sliding_window = -4"),
        ("qwen3_next", {"linear_num_value_heads": 24}, "must divide linear_num_value_heads"),
        ("gemma3_text", {"sliding_window": None}, "no sliding_window"),
        ("gpt_oss", {"sliding_window": None}, "no sliding_window"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_itself_is_refused(tmp_path, model_type, settings, named):
    with pytest.raises(ModelError, match=named):
        spec_of(tmp_path, model_type, **settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("qwen3_next", {}, "recurrent layers"),
        ("qwen3_next", FULL, "output gates"),
        ("gpt_oss", {}, "sinks"),
        ("gemma3_text", {}, "a RoPE of their own"),
    ],
    ids=str,
)
def test_a_pool_of_hidden_states_is_refused_before_any_weight_is_read(tmp_path, model_type, settings, named):
    with pytest.raises(SetupError, match=f"pool_form hidden .*{named}"):
        check_options(ModelOptions("hidden"), spec_of(tmp_path, model_type, **settings))


@pytest.mark.parametrize(("model_type", "named"), [("llama", "has no experts"), ("olmoe", "needs the tuned back end")])
def test_expert_parallelism_needs_tuned_experts(tmp_path, model_type, named):
    with pytest.raises(SetupError, match=f"enable_expert_parallel .*{named}"):
        check_options(ModelOptions(enable_expert_parallel=True), spec_of(tmp_path, model_type))


@pytest.mark.parametrize(
    ("name", "reason", "has_hidden_states"),
    [
        ("mixtral", None, True),
        ("gemma3_text", "it has layers with a sliding window", True),
        ("qwen3_5", "it has recurrent layers", False),
    ],
)
def test_a_model_says_what_its_kinds_of_state_rule_out(name, reason, has_hidden_states, tmp_path_factory):
    model = load(saved(name, tmp_path_factory))
    assert model.cannot_compact == reason
    assert bool(model.hidden_states) == model.runs_stages == has_hidden_states
