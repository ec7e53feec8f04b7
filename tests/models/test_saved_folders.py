"""Folders as trainers save them and as users edit them, on both back ends."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvrelay.engine.engine import Engine
from kvrelay.errors import ModelError
from kvrelay.models.config_file import read_config
from kvrelay.models.select import select_spec
from tests.support import tiny
from tests.support.engines import load, run, tokens_of, transformers_greedy
from tests.support.tiny import UP, edit_config, edit_tensors

PROMPT = tiny.prompt(40, "saved")
THETA = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
BACK_ENDS = {"tuned": ("llama", {}), "general": ("olmoe", {"num_experts": 2, "num_experts_per_tok": 2})}


@pytest.fixture(params=BACK_ENDS)
def new_model(request):
    family, own = BACK_ENDS[request.param]
    return lambda **changes: tiny.random_model(family, **own | {"num_hidden_layers": 2} | changes)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def assert_serves(folder, model, prompt=PROMPT):
    engine = Engine(load(folder), len(prompt) + 32)
    assert tokens_of(run(engine, prompt, max_tokens=6)) == transformers_greedy(model, prompt, 6)


def rename_tensors(folder, rename):
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")


def test_a_head_with_values_of_its_own_is_not_tied(new_model, tmp_path):
    edit_config(saved(new_model(), tmp_path), tie_word_embeddings=True)
    assert_serves(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_serves(tmp_path, new_model())


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"_orig_mod.module.pretrained_model.{name}",
        lambda name: name.replace("layers.1.", "layers.1._fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
    ids=["compiled", "compiled DDP and TRL", "a wrapped layer"],
)
def test_the_names_of_wrappers_are_dropped(new_model, tmp_path, rename):
    rename_tensors(saved(new_model(), tmp_path / "wrapped"), rename)
    assert load(tmp_path / "wrapped").fingerprint == load(saved(new_model(), tmp_path / "plain")).fingerprint


def test_heads_for_other_tasks_are_left_aside_but_no_part_of_the_models_own(new_model, tmp_path):
    heads = {name: torch.ones(1, 64) for name in ("v_head.summary.weight", "v_head.summary.bias", "score.weight")}
    edit_tensors(saved(new_model(), tmp_path / "heads"), lambda tensors: tensors.update(heads))
    assert_serves(tmp_path / "heads", new_model())
    edit_tensors(saved(new_model(), tmp_path / "bias"), lambda tensors: tensors.update({"lm_head.bias": torch.ones(1)}))
    with pytest.raises(ModelError, match=r"no use for, such as lm_head\.bias"):
        load(tmp_path / "bias")


def test_linear_scaling_extends_the_context(new_model, tmp_path):
    model = new_model(max_position_embeddings=32, rope_parameters=THETA | {"rope_type": "linear", "factor": 4.0})
    assert select_spec(saved(model, tmp_path)).max_positions == 128
    assert_serves(tmp_path, model, tiny.prompt(120, "long"))


def test_shards_saved_over_a_whole_model_are_refused_with_both_names(new_model, tmp_path):
    saved(new_model(seed=1), saved(new_model(), tmp_path), max_shard_size="100KB")
    with pytest.raises(ModelError, match=r"two checkpoints: model\.safetensors, and model\.safetensors\.index\.json"):
        load(tmp_path)


def test_a_whole_model_saved_over_shards_is_served(new_model, tmp_path):
    saved(new_model(seed=1), saved(new_model(), tmp_path, max_shard_size="100KB"))
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_serves(tmp_path, new_model(seed=1))


def test_an_index_may_name_the_whole_file(new_model, tmp_path):
    index = {
        "weight_map": dict.fromkeys(load_file(saved(new_model(), tmp_path) / "model.safetensors"), "model.safetensors")
    }
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_serves(tmp_path, new_model())


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_an_adapter_beside_the_weights_is_not_silently_ignored(folder):
    save_file({"lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=r"both model\.safetensors and adapter_model\.safetensors"):
        load(folder)


def test_a_tensor_that_is_stored_twice_must_have_one_value(folder, tiny_folder):
    edit_tensors(folder, lambda tensors: tensors.update({f"_orig_mod.{UP}": tensors[UP].clone()}))
    assert load(folder).fingerprint == load(tiny_folder).fingerprint
    edit_tensors(folder, lambda tensors: tensors[UP].add_(1))
    with pytest.raises(ModelError, match=rf"two values for one tensor: _orig_mod\.{UP} in .*, and {UP} in"):
        load(folder).with_weights(folder)


def test_a_rope_scaling_block_keeps_the_theta_of_rope_parameters(new_model, tmp_path):
    edit_config(saved(new_model(rope_parameters=dict(THETA)), tmp_path), rope_scaling=YARN)
    assert select_spec(tmp_path).max_positions == 4096
    assert_serves(tmp_path, new_model(rope_parameters=YARN | {"rope_theta": 500.0}))


def test_rope_scaling_is_merged_in_a_text_config_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"rope_parameters": THETA, "rope_scaling": YARN}}))
    assert read_config(tmp_path) == {"text_config": {"rope_parameters": YARN | {"rope_theta": 500.0}}}


def test_rope_scaling_may_repeat_the_parameters_of_the_full_attention_layers(tmp_path):
    linear = {"rope_type": "linear", "factor": 8.0}
    parameters = {"full_attention": THETA | linear, "sliding_attention": THETA}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text", "rope_parameters": parameters}))
    expected = select_spec(tmp_path)
    edit_config(tmp_path, rope_scaling=linear)
    assert select_spec(tmp_path) == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_theta": 1e6}, "rope_theta = 1000000.0 and rope_parameters.rope_theta = 500.0"),
        (
            {"rope_scaling": YARN | {"rope_theta": 9}},
            "rope_scaling.rope_theta = 9 and rope_parameters.rope_theta = 500",
        ),
        (
            {"rope_parameters": THETA | {"rope_type": "linear", "factor": 4.0}, "rope_scaling": YARN},
            "rope_scaling.rope_type = yarn and rope_parameters.rope_type = linear",
        ),
        ({"rope_parameters": THETA | YARN}, "rope_parameters.type = yarn and rope_parameters.rope_type = default"),
        ({"rope_parameters": {"full_attention": THETA}, "rope_scaling": YARN}, "rope_scaling, and rope_parameters for"),
        ({"rope_scaling": "yarn"}, "rope_scaling = yarn"),
    ],
)
def test_rope_settings_that_contradict_are_refused_with_both_names(folder, changes, named):
    edit_config(folder, **{"rope_parameters": THETA} | changes)
    with pytest.raises(ModelError, match=named):
        select_spec(folder)


def test_a_repositorys_own_code_is_not_given_two_rope_blocks(folder):
    edit_config(folder, rope_scaling=YARN, auto_map={"AutoConfig": "own.OwnConfig"})
    with pytest.raises(ModelError, match="both rope_scaling and rope_parameters"):
        select_spec(folder, trust_code=True)


def test_a_key_that_is_set_twice_must_have_one_value(folder):
    path = folder / "config.json"
    rest = path.read_text().removeprefix("{")
    path.write_text(f'{{"rope_scaling": null, "rope_scaling": null, {rest}')
    assert select_spec(folder).max_positions == tiny.CONTEXT
    path.write_text(f'{{"rope_scaling": {json.dumps(YARN)}, "rope_scaling": null, {rest}')
    with pytest.raises(ModelError, match=r"sets rope_scaling twice, to \{.*yarn.*\} and null"):
        select_spec(folder)
