"""Writes tiny quantized checkpoints from each format's specification, and their dequantized weights beside them.

A writer maps a weight [outputs, inputs] to its stored tensors, by suffix, and to the weight that they stand for.
"""

import re
import shutil
from functools import partial

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.kernels.batch import Span
from kvrelay.models.model import ScoredRows
from tests.support import families, tiny

LINEAR = re.compile(r".*\.\d+\..*(_proj(_with_mqa|_qkvz|_qkv|_z)?|w[123]|c_attn|c_fc|dense\w*|query_key_value)")
PROMPT = tiny.prompt(40, "quantized")


def pack(fields, bits):
    """Pack the last dimension into int32 words, the first field in the lowest bits."""
    count = 32 // bits
    padded = np.pad(fields.numpy().astype(np.uint32), ((0, 0), (0, -fields.shape[1] % count)))
    words = (padded.reshape(len(padded), -1, count) << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, np.uint32)
    return torch.from_numpy(words.view(np.int32))


def round_to_integers(weight, bits, group, symmetric, shuffled=False):
    """Return unsigned values, float16 scales, zeros, each input's group, and the dequantized weight."""
    outputs, inputs = weight.shape
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) if shuffled else torch.arange(inputs)
    )
    groups = order // (inputs if group == -1 else group)
    count, middle = int(groups.max()) + 1, 2 ** (bits - 1)
    scales = torch.stack([weight[:, groups == index].abs().amax(1) / middle for index in range(count)], 1).half()
    zeros = torch.full((outputs, count), middle)
    if not symmetric:
        zeros += torch.randint(-2, 3, zeros.shape)
        zeros[0, 0], zeros[1, 0] = 0, 2**bits - 1
    values = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1).long()
    return values, scales, zeros, groups, (values - zeros[:, groups]) * scales[:, groups].float()


def awq(weight, group=32):
    def packed(matrix):
        padded = torch.nn.functional.pad(matrix.T, (0, -len(matrix) % 8))
        return pack(padded.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    values, scales, zeros, _, dense = round_to_integers(weight, 4, group, symmetric=False)
    return {"qweight": packed(values), "qzeros": packed(zeros), "scales": scales.T}, dense


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    values, scales, zeros, groups, dense = round_to_integers(weight, bits, group_size, sym, desc_act)
    # GPTQModel converts to the first version by subtracting a word of ones from each packed word.
    ones = pack(torch.ones(1, 32 // bits), bits) if checkpoint_format == "gptq" else 0
    tensors = {"qweight": pack(values, bits).T, "qzeros": pack(zeros.T, bits) - ones, "scales": scales.T}
    return tensors | {"g_idx": groups.int(), "bias": torch.zeros(len(weight), dtype=torch.float16)}, dense


def packed_with_activation_order(weight):
    """compressed-tensors wrote `weight_g_idx` until it dropped `actorder: group`."""
    values, scales, zeros, groups, dense = round_to_integers(weight, 4, 32, symmetric=False, shuffled=True)
    tensors = {"weight_packed": pack(values, 4), "weight_scale": scales, "weight_zero_point": pack(zeros.T, 4).T}
    return tensors | {"weight_g_idx": groups.int(), "weight_shape": torch.tensor(weight.shape)}, dense


def fp8(weight, block, name="weight_scale_inv"):
    """A `block` of None has all of a dimension."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    scales = torch.tensor([[one.abs().max() / 448 for one in band.split(columns, 1)] for band in weight.split(rows)])
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    values = (weight / each).to(torch.float8_e4m3fn)
    stored = scales.squeeze() if block == (None, None) else scales
    return {"weight": values, name: stored, "input_scale": torch.tensor(0.1)}, values.float() * each


def gptq_format(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32} | settings, partial(gptq, **settings)


ORDERED = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32, "actorder": "group"}
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq),
    "gptq": gptq_format(),
    "gptq in activation order": gptq_format(sym=False, desc_act=True),
    "gptq v2, groups of 16": gptq_format(sym=False, checkpoint_format="gptq_v2", group_size=16),
    "gptq 8 bits": gptq_format(bits=8, sym=False, group_size=64),
    "gptq 8 bits by channel": gptq_format(bits=8, group_size=-1, desc_act=True),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [24, 32]}, partial(fp8, block=(24, 32))),
    "fp8 by tensor": ({"quant_method": "fp8"}, partial(fp8, block=(None, None), name="weight_scale")),
    "fp8 by channel": ({"quant_method": "fp8"}, partial(fp8, block=(1, None), name="weight_scale")),
    "compressed-tensors in activation order": (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": ORDERED}}},
        packed_with_activation_order,
    ),
}


def write(folder, name, family="llama", seed=0, modules=LINEAR, writer=None, **changes):
    """Return a folder with a checkpoint in `FORMATS[name]`, and one with its dequantized weights."""
    config, writer = FORMATS[name][0], writer or FORMATS[name][1]
    family, shape = families.FAMILIES.get(family, (family, {}))
    quantized = tiny.save(tiny.random_model(family, seed, **shape | changes), folder / "quantized")
    dense = shutil.copytree(quantized, folder / "dense")
    originals, stored, dequantized = load_file(dense / "model.safetensors"), {}, {}
    for tensor_name, weight in originals.items():
        module = tensor_name.removesuffix(".weight")
        if not (weight.ndim == 2 and modules.fullmatch(module)):
            stored[tensor_name] = weight
            continue
        # GPT-2 stores [inputs, outputs]. FP8 keeps that shape, and the packed formats have their own.
        transposes = family == "gpt2" and config["quant_method"] in ("awq", "gptq")
        tensors, values = writer(weight.T if transposes else weight)
        stored = {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()} | stored
        dequantized[tensor_name] = (values.T if transposes else values).contiguous()
    tiny.edit_tensors(quantized, lambda tensors: (tensors.clear(), tensors.update(stored)))
    tiny.edit_tensors(dense, lambda tensors: tensors.update(dequantized))
    tiny.edit_config(quantized, quantization_config=config)
    return quantized, dense


def write_mxfp4(folder):
    """Return a folder with gpt-oss's experts in MXFP4, and one with the weights that transformers unpacks from it."""
    dense = tiny.save(families.peer("gpt_oss"), folder / "dense")
    quantized = shutil.copytree(dense, folder / "quantized")
    stored, unpacked, generator = load_file(dense / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tiny.edit_tensors(quantized, lambda tensors: (tensors.clear(), tensors.update(stored)))
    tiny.edit_tensors(dense, lambda tensors: tensors.update(unpacked))
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    tiny.edit_config(quantized, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": unconverted})
    return quantized, dense


def empty_cache(model, blocks=4):
    """Return what `forward` takes as `pages`, with one block table for all kinds of layer."""
    return model.new_store([*model.states, *model.snapshot_states], blocks).layers


def logits_of(model, adapter=""):
    """Return a kvrelay model's logits after each token of `PROMPT`."""
    logits = []
    scored = ScoredRows([len(PROMPT)], lambda _span, _row, rows: logits.append(rows))
    model.forward(PROMPT, [Span([0, 1, 2], 0, len(PROMPT), adapter=adapter)], empty_cache(model), [], scored=scored)
    return torch.cat(logits)


def transformers_logits(folder):
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0]
