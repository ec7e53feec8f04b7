"""An adapter's folder gives peft's logits, or is refused by name."""

import re
import shutil

import pytest
import torch
import transformers

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Span
from kvrelay.models.hub import locate_adapter, weight_files
from kvrelay.models.lora.adapter import PeftAdapter
from kvrelay.models.lora.base_model import check_base_model
from kvrelay.models.lora.config import LoraConfig
from kvrelay.models.lora.files import count_parameters
from tests.support import families, quantized, tiny
from tests.support.adapters import edit_config, edit_tensors, save_adapter, with_adapter
from tests.support.engines import load

PROMPT = tiny.prompt(40, "lora")
MODEL = tiny.random_model()
UP_A = "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"


def last_logits(model, folder):
    adapter = PeftAdapter(folder)
    model.adapters[adapter.version] = adapter.for_model(model)
    pages = model.new_store(model.states, 4).layers + model.new_store(model.snapshot_states, 1).layers
    spans = [Span(range(3), 0, len(PROMPT), adapter=adapter.version)]
    try:
        return model.forward(PROMPT, spans, pages, [0])[0]
    finally:
        model.adapters.clear()


@torch.no_grad()
def assert_matches_peft(model, peer, folder, peers_folder=None, tolerance=2e-3):
    expected, plain = (
        with_adapter(peer, one)(torch.tensor([PROMPT])).logits[0, -1] for one in (peers_folder or folder, None)
    )
    assert (expected - plain).abs().max() > 0.2
    torch.testing.assert_close(last_logits(model, folder), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_adapter(MODEL, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["v_proj", "up_proj"], "use_rslora": True, "lora_dropout": 0.5},
        {"rank_pattern": {"k_proj": 1, "^model.layers.2.mlp.*": 9}, "alpha_pattern": {r"1\.self_attn.._proj": 2.5}},
        {"target_modules": r".*\.[02]\..*(k|down)_proj", "init_lora_weights": "gaussian"},
        {"target_modules": ["o_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": 1},
        {"target_modules": ["q_proj"], "layers_to_transform": [0, 2], "layers_pattern": "layers"},
        {"exclude_modules": ["gate_proj"], "init_lora_weights": "mica"},
    ],
    ids=lambda options: " ".join(options),
)
def test_pefts_options_are_followed(tiny_folder, tmp_path, options):
    assert_matches_peft(load(tiny_folder), MODEL, save_adapter(MODEL, tmp_path, **options))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "qwen2", "qwen3"])
def test_each_dense_family_takes_an_adapter_on_all_its_layers(family, tmp_path):
    peer = tiny.random_model(family)
    assert_matches_peft(load(tiny.save(peer, tmp_path / "model")), peer, save_adapter(peer, tmp_path / "adapter"))


@pytest.mark.parametrize("name", [*families.ONE_OF_EACH, "deepseek_v2 lite"])
def test_each_other_family_takes_an_adapter_on_all_its_sites(name, tmp_path, tmp_path_factory):
    model, peer = load(families.saved(name, tmp_path_factory)), families.peer(name)
    targets = [f"model.{site}" for site in model.lora_sites]
    assert_matches_peft(model, peer, save_adapter(peer, tmp_path, target_modules=targets))


@pytest.mark.parametrize("name", ["awq", "gptq in activation order"])
def test_an_adapter_applies_to_quantized_weights(name, original, tmp_path):
    packed, dense = quantized.write(tmp_path, name)
    assert_matches_peft(
        load(packed), transformers.AutoModelForCausalLM.from_pretrained(dense), original, tolerance=0.02
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_tensors_may_have_any_float_type(tiny_folder, folder, dtype):
    edit_tensors(folder, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    assert_matches_peft(load(tiny_folder), MODEL, folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [("^", "module._orig_mod."), (r"\.weight", ".default.weight"), (r"\.mlp", "._checkpoint_wrapped_module.mlp")],
)
def test_names_that_trainers_wrap_keep_the_version(original, folder, old, new):
    edit_tensors(folder, lambda tensors: {re.sub(old, new, name): tensor for name, tensor in tensors.items()})
    edit_config(folder, lora_dropout=0.3, base_model_name_or_path="elsewhere", a_later_option=None)
    assert PeftAdapter(folder).version == PeftAdapter(original).version


@pytest.mark.parametrize("method", ["corda", "astra", "lora_ga", "loftq"])
def test_an_adapter_that_was_converted_to_plain_lora_may_keep_its_initializations_settings(original, folder, method):
    edit_config(folder, **{f"{method}_config": {"cache_file": None}})
    assert PeftAdapter(folder).version == PeftAdapter(original).version


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_an_adapter_of_a_multimodal_model_gives_its_text(tmp_path, tmp_path_factory, prefix):
    peer = families.peer("gemma3_text")
    original, folder = (save_adapter(peer, tmp_path / name) for name in ("text", "multimodal"))

    def as_multimodal(tensors):
        vision = {"base_model.model.model.visual.blocks.0.mlp.up_proj.lora_A.weight": torch.ones(4, 9)}
        return vision | {name.replace("model.layers", f"{prefix}.layers"): one for name, one in tensors.items()}

    edit_tensors(folder, as_multimodal)
    edit_config(folder, target_modules="all-linear")
    assert_matches_peft(load(families.saved("gemma3_text", tmp_path_factory)), peer, folder, original)


@pytest.mark.parametrize("change", [{"lora_alpha": 7}, {"use_rslora": True}, {"alpha_pattern": {"up_proj": 1}}, {}])
def test_whatever_changes_the_result_changes_the_version(original, folder, change):
    edit_config(folder, **change)
    edit_tensors(folder, lambda tensors: tensors if change else tensors | {UP_A: tensors[UP_A].flip(0)})
    assert PeftAdapter(folder).version != PeftAdapter(original).version


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"use_dora": True}, "use_dora to True, and DoRA"),
        ({"bias": "all"}, "sets bias"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ({"trainable_token_indices": [0]}, "sets trainable_token_indices"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"a_later_option": 3}, "sets a_later_option to 3, .*; remove it if"),
        *[({"init_lora_weights": init}, f"is '{init}', which changed") for init in ("pissa_niter_4", "olora", "loftq")],
        ({"peft_type": "IA3"}, "peft_type .* 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type .* 'SEQ_CLS'"),
        ({"r": 5}, "give it the rank 5"),
        ({"r": 0}, r"bad value.*\$\.r"),
        ({"lora_alpha": float("nan")}, "finite numbers"),
        ({"lora_alpha": 1e300}, "too large for torch.float32"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern .* bad regex"),
        ({"target_modules": ["q_proj"]}, "tensors for model.layers.0.mlp.down_proj, which .* does not target"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tiny_folder, folder, change, complaint):
    edit_config(folder, **change)
    with pytest.raises(ModelError, match=complaint):
        PeftAdapter(folder).for_model(load(tiny_folder))


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        (UP_A, torch.full((4, 64), torch.inf), "up_proj.lora_A.weight has a NaN or an infinity"),
        (UP_A, torch.ones(4, 64, dtype=torch.int8), "matrix of floats"),
        (UP_A, None, "lacks lora_A of model.layers.1.mlp.up_proj"),
        (UP_A.replace(".weight", ".other.weight"), torch.ones(4, 64), "several adapters"),
        (UP_A.replace("lora_A.weight", "lora_magnitude_vector"), torch.ones(104), "lora_magnitude_vector"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(4, 64), "changes the LM head"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 301), "changes the embedding"),
        (UP_A.replace("mlp", "mlp.experts.0"), torch.ones(4, 64), "changes experts"),
    ],
)
def test_an_unsupported_tensor_is_refused_by_name(folder, name, tensor, complaint):
    edit_tensors(folder, lambda tensors: {n: t for n, t in (tensors | {name: tensor}).items() if t is not None})
    with pytest.raises(ModelError, match=complaint):
        PeftAdapter(folder)


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("llama", {"intermediate_size": 96}, r"down_proj has shape \(64, 96\), and this model's has \(64, 104\)"),
        ("llama", {"num_hidden_layers": 4}, "changes model.layers.3.* has 3 layers"),
        ("llama", {"num_hidden_layers": 2}, "no tensors for model.layers.2"),
        ("gpt2", {}, "changes transformer.h.0.attn.c_attn"),
    ],
)
def test_an_adapter_of_another_base_model_is_refused(tiny_folder, tmp_path, family, changes, complaint):
    targets = ["down_proj", "c_attn"]
    adapter = PeftAdapter(save_adapter(tiny.random_model(family, **changes), tmp_path, target_modules=targets))
    with pytest.raises(ModelError, match=complaint) as refusal:
        adapter.for_model(load(tiny_folder))
    assert "another base model" in str(refusal.value)


def test_only_another_name_on_the_hub_is_taken_for_another_model(tmp_path, monkeypatch):
    name = "meta-llama/Llama-3.1-8B-Instruct"
    for served in (name, "/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f"):
        twins = ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "RedHatAI/Llama-3.1-8B-Instruct-quantized.w4a16")
        for same in (*twins, "", "/models/my-8b", "outputs/checkpoint-500", "./copy-8b"):
            check_base_model(LoraConfig(base_model_name_or_path=same), served)
        for other in ("meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B-Instruct"):
            with pytest.raises(ModelError, match=f"is '{other}', and this server has Llama-3.1-8B-Instruct"):
                check_base_model(LoraConfig(base_model_name_or_path=other), served)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/base-8b").mkdir(parents=True)
    for local in ("/models/base-8b", "models/base-8b"):
        check_base_model(LoraConfig(base_model_name_or_path=name), local)


def test_a_folder_that_holds_no_whole_adapter_says_what_it_holds(tiny_folder, folder):
    def assert_refused(path, complaint):
        with pytest.raises(ModelError, match=complaint):
            PeftAdapter(path)

    assert_refused(tiny_folder, "is a whole model and not an adapter")
    assert_refused(folder.parent, f"{folder} has one")
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert_refused(folder, "may be truncated")
    (folder / "adapter_config.json").unlink()
    assert_refused(folder, "has no adapter_config.json")
    file.rename(folder / "adapter_model.bin")
    assert_refused(folder, "pickles such as adapter_model.bin are never read")
    (folder / "adapter_model.bin").rename(folder / "adapter_config.json")
    assert_refused(folder, "pickles such as adapter_model.bin are never read")
    file.mkdir()
    assert_refused(folder, "cannot read .*: Is a directory")


def test_an_adapters_size_counts_its_rank_as_the_kernels_pad_it(tmp_path):
    save_adapter(MODEL, tmp_path, r=1, target_modules=["o_proj"], layers_to_transform=0)
    assert count_parameters(tmp_path) == 2 * 16 * 64


def test_a_path_that_is_no_folder_is_refused_with_its_cause(original):
    for path, complaint in (
        (original / "adapter_model.safetensors", "is a file; name the folder"),
        (original / ("a" * 300), "cannot read .*File name too long"),
        ("~no-such-user/sql", "cannot read .*home directory"),
    ):
        with pytest.raises(ModelError, match=complaint):
            locate_adapter(str(path))


@pytest.mark.parametrize("read", [Tokenizer, weight_files])
def test_an_adapter_in_place_of_a_model_is_refused_with_the_commands_that_take_it(original, read):
    with pytest.raises(ModelError, match=r"is an adapter and not a whole model; .*--lora-modules"):
        read(original)
