"""Cache keys are a stored format. Every hash in this file was computed by release 718e64b."""

import json
from dataclasses import dataclass, fields, is_dataclass, make_dataclass, replace

import pytest
import torch

from kvrelay.cache.pages import LayerState
from kvrelay.models.config import read_spec
from kvrelay.models.model import Fingerprint
from kvrelay.models.options import ModelOptions
from kvrelay.models.quantization.spec import on_load
from kvrelay.models.serialization import general_config_hash, tuned_config_hash
from kvrelay.models.spec import ModelSpec
from tests.support.families import EXPERTS, GROUPS, LATENT, YARN

BASE = {"model_type": "llama", "vocab_size": 301, "hidden_size": 64, "intermediate_size": 104}
BASE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4] * 8}
DEEPSEEK_V3 = {"model_type": "deepseek_v3"} | LATENT | EXPERTS | GROUPS
QWEN3_NEXT = {"model_type": "qwen3_next", "full_attention_interval": 2}


def spec_of(folder, changes):
    (folder / "config.json").write_text(json.dumps(BASE | changes))
    return read_spec(folder)


@pytest.mark.parametrize(
    ("released", "form", "changes"),
    [
        ("f8e6ed3adc8e85b8", "kv", {}),
        ("d65032bbbad2f10c", "hidden", {}),
        ("88ef6f64709c59fd", "hidden-fp8", {}),
        ("43cd0dda427cd00f", "kv", {"num_hidden_layers": 1}),
        ("64238b181461035a", "kv", {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": 1000000}),
        ("63f98d042f4aaffb", "kv", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 256}}),
        ("41764b96ba9acecb", "kv", {"model_type": "mistral", "sliding_window": 40}),
        (
            "adc0e1dcba4d1da7",
            "kv",
            {"model_type": "qwen2", "rope_scaling": YARN | {"truncate": False, "beta_fast": None}},
        ),
        ("644c1a7abc102af0", "kv", {"model_type": "qwen3", "tie_word_embeddings": True}),
        ("c829d91a38f264ed", "kv", {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}),
        ("8e875cb0c7ac3732", "kv", {"model_type": "gpt_neox"}),
        ("e53f86ac2ead34b4", "kv", {"model_type": "deepseek_v2", "q_lora_rank": None} | LATENT | EXPERTS),
        ("92b9509147419b23", "kv", DEEPSEEK_V3),
    ],
)
def test_a_tuned_config_has_the_hash_that_the_release_gave_it(tmp_path, released, form, changes):
    assert tuned_config_hash(spec_of(tmp_path, changes), ModelOptions(form))[:16] == released


def test_a_general_config_has_the_hash_that_the_release_gave_it():
    config = {"b": {"z": [1, 2.5e-7], 0: None}, "_name_or_path": "/somewhere", "a": "it's é\n"}
    states, snapshots = [LayerState(1, 1, 8, torch.bfloat16)], [LayerState(1, 1, 3, torch.uint8)] * 2
    assert general_config_hash("5.27.1", config, states, snapshots)[:16] == "12c7a55c23ab48c4"


def test_renaming_a_class_or_adding_a_field_changes_no_key(tmp_path):
    @dataclass(frozen=True)
    class Renamed(Fingerprint):
        adapter: str = ""

    assert Renamed("float32", "c", "w").cache_name == "Fingerprint(dtype='float32', config='c', weights='w')"
    spec = spec_of(tmp_path, {})
    wider = make_dataclass("Wider", [("added", int, 0)], bases=(ModelSpec,), frozen=True, kw_only=True)
    assert tuned_config_hash(wider(**vars(spec)), ModelOptions()) == tuned_config_hash(spec, ModelOptions())


def with_one_field_changed(value):
    """Yield the name of each field, however deep, with a copy of the dataclass that differs only there."""
    for field in fields(value):
        own = getattr(value, field.name)
        if field.name == "layers":
            changes = [(name, (layer, *own[1:])) for name, layer in with_one_field_changed(own[0])]
        elif field.name == "quantization":
            changes = [(field.name, on_load("int8"))]
        elif field.name == "dense_layers":
            changes = [(field.name, (*own, later)) for later in (len(own), 12345)]
        elif is_dataclass(own) and field.name != "rotary":
            changes = with_one_field_changed(own)
        else:
            changes = [(field.name, 12345)]
        yield from ((name, replace(value, **{field.name: changed})) for name, changed in changes)


def test_no_field_of_a_spec_is_left_out_of_the_key_by_accident(tmp_path):
    spec = replace(spec_of(tmp_path, DEEPSEEK_V3), delta=spec_of(tmp_path, QWEN3_NEXT).delta)
    key = tuned_config_hash(spec, ModelOptions())
    left_out = {
        name for name, changed in with_one_field_changed(spec) if tuned_config_hash(changed, ModelOptions()) == key
    }
    assert left_out == {"rotary", "window_rotary"}  # They follow from rotary_settings.
