"""Quantized checkpoints give the logits that transformers computes from their dequantized weights."""

import copy
import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.select import select_kernels
from kvrelay.models.config_file import QUANTIZATION_FILES
from kvrelay.models.decoder import Decoder
from kvrelay.models.precision import is_lossless
from tests.support import families, quantized, tiny
from tests.support.engines import KERNEL_SETS, load
from tests.support.quantized import FORMATS, PROMPT, logits_of, transformers_logits


def assert_gives(folder, expected):
    for kernels in KERNEL_SETS:
        # The compiled kernels round the inputs of a quantized layer to 16 bits.
        tolerance = 2e-4 if kernels == "reference" else 1e-2
        torch.testing.assert_close(logits_of(load(folder, "float32", kernels)), expected, atol=tolerance, rtol=0)


def weights_given_to_kernels(folder):
    kernels, weights = select_kernels("cpu", "float32", "reference"), []
    linear = kernels.linear
    kernels.linear = lambda spec: weights.append(spec.weight) or linear(spec)
    Decoder(folder, kernels)
    return [weight.kind if isinstance(weight, QuantizedWeight) else "dense" for weight in weights]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_logits_of_its_dequantized_weights_and_stays_packed(tmp_path, name):
    folder, dense = quantized.write(tmp_path, name)
    assert_gives(folder, transformers_logits(dense))
    head, *layers = weights_given_to_kernels(folder)
    assert head == "dense" and "dense" not in layers


@pytest.mark.parametrize("name", ["gptq in activation order", "fp8 blocks"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_neox", "deepseek_v3", "deepseek_v2 lite"])
def test_each_layout_of_a_family_is_read(tmp_path, family, name):
    folder, dense = quantized.write(tmp_path, name, family)
    assert_gives(folder, transformers_logits(dense))


def group(targets=("Linear",), layout=None, **weights):
    return {"targets": list(targets), "weights": weights, "format": layout}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "packed int4": ([group(**INT4)], {"int4"}),
    "packed int4 with zeros": ([group(**INT4, symmetric=False)], {"int4"}),
    "packed int8 with zeros": ([group(num_bits=8, strategy="channel", symmetric=False)], {"int8"}),
    "int8": ([group(layout="int-quantized", num_bits=8, strategy="channel")], {"int8"}),
    "int8 by tensor": ([group(layout="int-quantized", num_bits=8, strategy="tensor", symmetric=False)], {"int8"}),
    "int4 in bytes": ([group(layout="int-quantized", **INT4)], {"int4"}),
    "fp8 by channel": ([group(layout="float-quantized", type="float", strategy="channel")], {"fp8"}),
    "fp8 in ragged blocks": (
        [group(layout="float-quantized", type="float", strategy="block", block_structure=[48, 64])],
        {"fp8"},
    ),
    "several groups": (
        [
            group(**INT4),
            group([r"re:.*\.down_proj", "lm_head", "Embedding"], num_bits=8, strategy="channel"),
            group(["model.layers.1.mlp.down_proj", r"re:.*2\.self_attn\.k_proj"], type="float", strategy="tensor"),
        ],
        {"int4", "int8", "fp8", "dense"},
    ),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_checkpoint_that_compressed_tensors_wrote_gives_the_logits_of_its_dequantized_weights(tmp_path, name):
    groups, kinds = COMPRESSED[name]
    model = tiny.random_model(intermediate_size=96)
    dense = copy.deepcopy(model)
    ignore = [r"re:.*0\.self_attn\.v_proj"] if name == "several groups" else []
    config = {f"group_{index}": one for index, one in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=config, ignore=ignore), show_progress=False)
    with torch.no_grad():
        for module_name, module in model.named_modules():
            if scheme := getattr(module, "quantization_scheme", None):
                largest = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
                module.weight_scale.uniform_(0.4 / largest, 0.6 / largest)
                if not scheme.weights.symmetric:
                    module.weight_zero_point.random_(-3, 4)
                weight = fake_quantize(module.weight, module.weight_scale, module.weight_zero_point, scheme.weights)
                dense.get_submodule(module_name).weight.copy_(weight)
        expected = dense(torch.tensor([PROMPT])).logits[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_gives(tmp_path, expected)
    assert set(weights_given_to_kernels(tmp_path)) == kinds


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_that_transformers_wrote_gives_the_logits_of_its_dequantized_weights(tmp_path, scale_fmt):
    """As in a trainer's `state_dict`, the experts are stacked. Modules that the blocks do not divide stay dense."""
    config = FineGrainedFP8Config(weight_block_size=(8, 8), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    model = copy.deepcopy(families.peer("deepseek_v3"))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, weight in model.state_dict().items():
        if "_proj" in name and len(stored := Fp8Quantize(quantizer).convert({name: weight})) == 2:
            tensors |= stored
            weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32))
    model.save_pretrained(tmp_path)
    tiny.edit_tensors(tmp_path, lambda saved: (saved.clear(), saved.update(tensors)))
    tiny.edit_config(tmp_path, quantization_config=config.to_dict())
    assert "model.layers.1.mlp.experts.gate_up_proj_scale_inv" in tensors
    assert_gives(tmp_path, model(torch.tensor([PROMPT])).logits[0])


def test_fused_modules_in_different_activation_orders_are_dequantized(tmp_path):
    folder, dense = quantized.write(tmp_path, "gptq in activation order")
    key, name = "model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.k_proj.weight"
    stored, weight = quantized.gptq(torch.randn(32, 64) / 5)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({f"{key}.{s}": t.contiguous() for s, t in stored.items()}))
    tiny.edit_tensors(dense, lambda tensors: tensors.update({name: weight}))
    assert_gives(folder, transformers_logits(dense))
    _head, out, qkv, *others = weights_given_to_kernels(folder)
    assert (qkv, {out, *others}) == ("dense", {"int4"})


def test_gptq_modules_may_have_settings_of_their_own_and_include_the_head(tmp_path):
    def writer(weight):
        return quantized.gptq(weight, bits=8, group_size=64) if weight.shape[1] == 104 else quantized.gptq(weight)

    modules = re.compile(f"lm_head|{quantized.LINEAR.pattern}")
    folder, dense = quantized.write(tmp_path, "gptq", modules=modules, writer=writer)
    dynamic = {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}
    tiny.edit_config(folder, quantization_config=FORMATS["gptq"][0] | {"dynamic": dynamic, "lm_head": True})
    assert_gives(folder, transformers_logits(dense))
    assert weights_given_to_kernels(folder)[:5] == ["int4", "int4", "int4", "int4", "int8"]


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("compressed-tensors in activation order", "config.json", None),
    ],
)
def test_the_configs_of_older_tools_are_read_and_give_the_same_cache_keys(tmp_path, name, file, content):
    folder, _ = quantized.write(tmp_path, name)
    expected = load(folder).fingerprint
    tiny.edit_config(folder, quantization_config=None)
    if content:
        (folder / file).write_text(json.dumps(content))
    else:
        tiny.edit_config(folder, compression_config=FORMATS[name][0] | {"quant_method": "sparseml"})
    assert Decoder(folder, select_kernels("cpu", "float32")).fingerprint == expected


@pytest.mark.parametrize("file", QUANTIZATION_FILES)
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_an_older_tools_config_that_is_left_beside_plain_weights_is_ignored(tmp_path, file, shard_size):
    tiny.random_model().save_pretrained(tmp_path, max_shard_size=shard_size)
    kernels = select_kernels("cpu", "float32", "reference")
    expected = Decoder(tmp_path, kernels).fingerprint
    (tmp_path / file).write_text('{"bits": 4, "group_size": 32}')
    assert Decoder(tmp_path, kernels).fingerprint == expected


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("stored", "named"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_gptq_is_read_whichever_version_the_config_names(tmp_path, bits, stored, named):
    folder, dense = quantized.write(
        tmp_path, "gptq", writer=partial(quantized.gptq, bits=bits, checkpoint_format=stored)
    )
    tiny.edit_config(folder, quantization_config=FORMATS["gptq"][0] | {"bits": bits, "checkpoint_format": named})
    assert_gives(folder, transformers_logits(dense))


def test_a_group_index_of_zeros_stands_for_groups_in_order(tmp_path):
    folder, dense = quantized.write(tmp_path, "gptq")
    tiny.edit_tensors(folder, lambda tensors: [one.zero_() for name, one in tensors.items() if name.endswith("g_idx")])
    assert_gives(folder, transformers_logits(dense))


def test_fbgemm_is_fp8_by_channel_in_some_modules(tmp_path):
    folder, dense = quantized.write(tmp_path, "fp8 by channel", modules=re.compile(r".*\.1\.mlp\..*"))
    section = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}
    tiny.edit_config(folder, quantization_config=section)
    bound = {"model.layers.1.mlp.up_proj.input_scale_ub": torch.tensor([1200.0])}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(bound))
    assert_gives(folder, transformers_logits(dense))


def test_the_same_bytes_have_other_cache_keys_if_they_are_read_in_another_way(tmp_path):
    def as_bfloat16(tensors):
        tensors.update({name: scales.view(torch.bfloat16) for name, scales in tensors.items() if "scales" in name})

    folder, _ = quantized.write(tmp_path, "gptq")
    kernels = select_kernels("cpu", "float32", "reference")
    prints = [Decoder(folder, kernels).fingerprint]
    tiny.edit_config(folder, quantization_config=FORMATS["gptq"][0] | {"checkpoint_format": "gptq_v2"})
    prints.append(Decoder(folder, kernels).fingerprint)
    tiny.edit_tensors(folder, as_bfloat16)
    assert len({*prints, Decoder(folder, kernels).fingerprint}) == 3


@pytest.mark.parametrize("form", ["hidden", "hidden-fp8"])
def test_a_pool_of_hidden_states_works_with_quantized_weights(tmp_path, form):
    folder, dense = quantized.write(tmp_path, "gptq in activation order", num_key_value_heads=4)
    logits, expected = (logits_of(load(one, "float32", "reference", form)) for one in (folder, dense))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["awq", "fp8 blocks", "fp8 by tensor"])
def test_scales_do_not_decide_the_dtype(tmp_path, name):
    def to_bfloat16(tensors):
        tensors.update(
            {n: t.bfloat16() for n, t in tensors.items() if n.endswith("weight") and t.dtype == torch.float32}
        )

    folder, _ = quantized.write(tmp_path, name)
    assert not is_lossless(folder, torch.bfloat16)
    tiny.edit_tensors(folder, to_bfloat16)
    assert is_lossless(folder, torch.bfloat16)
