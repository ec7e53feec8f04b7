"""The layouts and formats in which checkpoints store experts."""

import copy
import re

import pytest
import torch

from kvrelay.errors import ModelError
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.options import ModelOptions
from kvrelay.models.precision import is_lossless
from kvrelay.models.quantization.rounding import quantize
from kvrelay.models.quantization.spec import Scheme
from tests.support import quantized, tiny
from tests.support.engines import KERNEL_SETS, load
from tests.support.families import peer, saved
from tests.support.quantized import PROMPT, logits_of, transformers_logits


def kinds_by_shape(folder, **options):
    kernels, kinds = select_kernels("cpu", "float32", "reference"), {}
    linear = kernels.linear

    def recorded(spec):
        kind = spec.weight.kind if isinstance(spec.weight, QuantizedWeight) else "dense"
        kinds.setdefault(kind, set()).add(tuple(spec.weight.shape))
        return linear(spec)

    kernels.linear = recorded
    Decoder(folder, kernels, ModelOptions(**options))
    return kinds


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "qwen3_next", "deepseek_v3"])
def test_a_state_dict_of_stacked_experts_gives_the_logits_of_the_published_layout(name, tmp_path, tmp_path_factory):
    state_dict = copy.deepcopy(peer(name).state_dict())
    tiny.edit_tensors(tiny.save(peer(name), tmp_path), lambda tensors: (tensors.clear(), tensors.update(state_dict)))
    published = saved(name, tmp_path_factory)
    assert b".experts.0." in (published / "model.safetensors").read_bytes()
    assert torch.equal(logits_of(load(tmp_path)), logits_of(load(published)))


def test_mxfp4_gives_the_logits_of_transformers_unpacked_weights_and_stays_packed(tmp_path):
    folder, dense = quantized.write_mxfp4(tmp_path)
    for kernels in KERNEL_SETS:
        logits, tolerance = logits_of(load(folder, "float32", kernels)), 5e-4 if kernels == "reference" else 1e-2
        torch.testing.assert_close(logits, transformers_logits(dense), atol=tolerance, rtol=0)
    assert kinds_by_shape(folder)["mxfp4"] == {(192, 96), (96, 96)}
    tiny.edit_tensors(
        folder, lambda all: all.update({n: t.bfloat16() for n, t in all.items() if t.is_floating_point()})
    )
    assert is_lossless(folder, torch.bfloat16)


SCALES = "model.layers.1.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors[SCALES][4, 5].fill_(255), "down_proj_scales holds a NaN"),
        (lambda tensors: tensors.pop(SCALES), "lacks the tensor layers.1.mlp.experts.down_proj_scales"),
        (lambda tensors: tensors.update({SCALES: tensors[SCALES].float()}), "down_proj_scales is stored as F32"),
    ],
)
def test_damaged_mxfp4_is_refused_by_name(tmp_path, edit, named):
    folder, _ = quantized.write_mxfp4(tmp_path)
    tiny.edit_tensors(folder, edit)
    with pytest.raises(ModelError, match=named):
        load(folder)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("mixtral", "awq"),
        ("qwen3_moe", "gptq"),
        ("qwen3_next", "fp8 blocks"),
        ("qwen3_5_moe", "gptq"),
        ("gemma3_text", "awq"),
    ],
)
def test_a_quantized_checkpoint_gives_the_logits_of_its_dequantized_weights(tmp_path, name, format_name):
    folder, dense = quantized.write(tmp_path, format_name, name)
    expected = transformers_logits(dense)
    torch.testing.assert_close(logits_of(load(folder, "float32", "reference")), expected, atol=1e-3, rtol=0)
    # The compiled kernels round the inputs of a quantized layer to 16 bits.
    assert logits_of(load(folder)).dist(expected) < 0.005 * expected.norm()
    head, gates = (tiny.VOCAB_SIZE, 72), (12, 72)
    assert kinds_by_shape(folder)["dense"] == ({head, gates} if name in ("qwen3_next", "qwen3_5_moe") else {head})


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "qwen3_5_moe"])
def test_quantizing_on_load_rounds_all_but_routers_and_small_gates(name, tmp_path_factory):
    folder = saved(name, tmp_path_factory)
    assert kinds_by_shape(folder, quantization="int8").get("dense") == (None if name == "gpt_oss" else {(12, 72)})
    model = copy.deepcopy(peer(name))
    for tensor_name, tensor in model.state_dict().items():
        if re.search(r"(_proj(_qkvz?|_z)?|lm_head)(\.weight)?$", tensor_name):
            is_transposed = name == "gpt_oss" and tensor.ndim == 3
            for weight in tensor.mT if is_transposed else tensor.view(-1, *tensor.shape[-2:]):
                weight.copy_(quantize(weight, Scheme("int8")).dequantized(torch.float32))
    logits = logits_of(load(folder, "float32", "reference", quantization="int8"))
    torch.testing.assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=1e-3, rtol=0)


def test_deepseek_v3_loads_from_fp8_as_it_is_published(tmp_path):
    """Its blocks are larger than some modules, and its MTP layer is quantized too."""
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder, dense = quantized.write(
        tmp_path, "fp8 blocks", "deepseek_v3", writer=lambda w: quantized.fp8(w, (128, 128))
    )
    tiny.edit_config(folder, quantization_config=config, num_nextn_predict_layers=1)

    def add_mtp_layer(tensors):
        tensors |= {re.sub(r"layers\.2\.", "layers.3.", name): t.clone() for name, t in tensors.items()}
        tensors["model.layers.3.eh_proj.weight"] = torch.ones(64, 128)

    tiny.edit_tensors(folder, add_mtp_layer)
    torch.testing.assert_close(logits_of(load(folder)), transformers_logits(dense), atol=1e-2, rtol=0)
