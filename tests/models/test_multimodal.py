"""A multimodal checkpoint serves its text."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.models.config import read_end_tokens, read_spec
from kvrelay.models.precision import is_lossless
from kvrelay.models.update_validation import validate_new_weights
from tests.support import families, quantized, tiny
from tests.support.engines import load
from tests.support.quantized import PROMPT, logits_of

SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
MULTIMODAL = {
    "gemma3": ("gemma3_text", SIGLIP, True),
    "qwen3_5": ("qwen3_5", QWEN_VISION, True),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_VISION, False),
}


@pytest.fixture(scope="module", params=MULTIMODAL)
def multimodal(request, tmp_path_factory):
    name, vision, tied = MULTIMODAL[request.param]
    text = families.peer(name)
    text_config = text.config.to_dict() | {"tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        request.param, text_config=text_config, vision_config=dict(vision), tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model, tiny.save(model, tmp_path_factory.mktemp(request.param))


def replace_tensors(folder, tensors):
    tiny.edit_tensors(folder, lambda old: (old.clear(), old.update({n: t.clone() for n, t in tensors.items()})))


def test_the_text_has_transformers_logits_tokenizer_and_end_tokens(multimodal):
    model, folder = multimodal
    decoder = load(folder)
    assert decoder.backend == "tuned"
    torch.testing.assert_close(logits_of(decoder), model(torch.tensor([PROMPT])).logits[0], atol=5e-4, rtol=0)
    assert Tokenizer(folder).size == tiny.VOCAB_SIZE
    (folder / "generation_config.json").unlink()
    assert read_end_tokens(folder) == {tiny.EOS}


@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "language_model.model.", "model.", "model." + "language_model." * 3]
)
def test_an_update_may_have_any_prefix_and_tensors_that_text_does_not_use(multimodal, prefix, tmp_path):
    model, folder = multimodal
    tensors = {re.sub(r"^model\.language_model\.", prefix, name): t for name, t in model.state_dict().items()}
    if prefix == "language_model.model.":
        tensors["language_model.lm_head.weight"] = tensors.pop("lm_head.weight")
    replace_tensors(tiny.save(model, tmp_path), tensors | {"mtp.fc.weight": torch.ones(2)})
    decoder = load(folder)
    validate_new_weights(decoder, tmp_path)
    assert torch.equal(logits_of(decoder.with_weights(tmp_path)), logits_of(decoder))


def test_neither_the_vision_tower_nor_what_stays_in_float32_decides_the_dtype(multimodal, tmp_path):
    model, _ = multimodal
    wide = re.compile(r"vision_tower|visual|A_log|linear_attn\.norm")
    tensors = {name: t if wide.search(name) else t.bfloat16() for name, t in model.state_dict().items()}
    replace_tensors(tiny.save(model, tmp_path), tensors)
    assert is_lossless(tmp_path, torch.bfloat16)


def test_a_quantized_head_may_be_under_the_language_models_prefix(tmp_path):
    folder, _ = quantized.write(tmp_path, "gptq", "gemma3_text", modules=re.compile("lm_head"))
    nested = shutil.copytree(folder, tmp_path / "nested")
    replace_tensors(nested, {f"language_model.{n}": t for n, t in load_file(folder / "model.safetensors").items()})
    assert torch.equal(logits_of(load(nested)), logits_of(load(folder)))


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder)


def test_a_quantization_config_may_be_part_of_the_text_config(tmp_path):
    text = {"quantization_config": {"quant_method": "fp8"}, "full_attention_interval": 2}
    spec = spec_of(tmp_path, {"model_type": "qwen3_5", "text_config": text})
    assert spec.quantization.method == "fp8"
    assert [layer.recurrent for layer in spec.layers[:3]] == [True, False, True]
