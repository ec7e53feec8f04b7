import shutil

import pytest
import torch

from kvrelay.errors import ModelError
from kvrelay.kernels.select import select_kernels
from kvrelay.models.config import read_end_tokens, read_spec
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from tests.support import tiny
from tests.support.tiny import UP, edit_tensors


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def fingerprint(folder, dtype="float32"):
    return Decoder(folder, select_kernels("cpu", dtype)).fingerprint


def test_a_sharded_checkpoint_is_the_same_model(folder, tmp_path):
    tiny.random_model().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    shards = sorted((tmp_path / "sharded").glob("*.safetensors"))
    assert len(shards) > 2 and fingerprint(tmp_path / "sharded") == fingerprint(folder)
    shards[1].unlink()
    with pytest.raises(ModelError, match=shards[1].name):
        fingerprint(tmp_path / "sharded")


def test_the_fingerprint_follows_weights_config_and_dtype(folder):
    prints = [fingerprint(folder), fingerprint(folder, "bfloat16")]
    edit_tensors(folder, lambda tensors: tensors[UP][5, 5].add_(1))
    prints.append(fingerprint(folder))
    tiny.edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    assert len({*prints, fingerprint(folder)}) == 4


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "model_type = gemma"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "hidden_act = mish"),
        ({"hidden_act": "SILU"}, "hidden_act = 'SILU', which is no activation"),
        ({"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "rope_type = proportional"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 25}}, "rotary_pct = 25; it must be 0 to 1"),
        ({"rope_parameters": {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "qwen2", "architectures": None, "layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 100}, r"gate_proj.weight has shape \(104, 64\)"),
        ({"num_hidden_layers": 2}, "no use for, such as layers.2"),
    ],
    ids=str,
)
def test_a_config_that_would_be_misread_is_refused_by_name(folder, changes, named):
    tiny.edit_config(folder, **changes)
    with pytest.raises(ModelError, match=named):
        fingerprint(folder)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(UP), "lacks the tensor layers.1.mlp.up_proj.weight"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "I8: quantized"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}), "F8_E4M3: quantized"),
        (lambda tensors: tensors.update({UP + "_scale": torch.ones(1)}), "up_proj.weight_scale"),
    ],
)
def test_tensors_that_would_be_misread_are_refused_by_name(folder, edit, named):
    edit_tensors(folder, edit)
    with pytest.raises(ModelError, match=named):
        fingerprint(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ModelError, match=name):
        fingerprint(folder)
    (folder / name).unlink()
    with pytest.raises(ModelError, match=name):
        fingerprint(folder)


def test_a_clone_without_git_lfs_is_refused_with_the_likely_cause(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        fingerprint(folder)


def test_a_tensor_that_is_stored_both_quantized_and_not_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors.update({f"module.{UP}": tensors[UP].to(torch.float8_e4m3fn)}))
    with pytest.raises(ModelError, match="two values for one tensor"):
        fingerprint(folder)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        locate(str(tmp_path / "absent"))


def test_the_context_ends_where_rope_frequencies_would_change(folder):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 128}
    tiny.edit_config(folder, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    assert read_spec(folder).max_positions == 128


def test_generation_config_names_the_end_tokens_before_the_config_does(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert read_end_tokens(folder) == {5, 6}
    (folder / "generation_config.json").unlink()
    assert read_end_tokens(folder) == {tiny.EOS}


def test_end_tokens_are_read_as_ids_or_refused(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": ["5", 6.0, null]}')
    assert sorted(map(repr, read_end_tokens(folder))) == ["5", "6"]
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ModelError, match=r"generation_config\.json has eos_token_id = </s>"):
        read_end_tokens(folder)


def test_an_index_of_the_wrong_form_is_named(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": ["model.safetensors"]}')
    with pytest.raises(ModelError, match=r"weight_map in .*index\.json must map tensors to files"):
        fingerprint(folder)
