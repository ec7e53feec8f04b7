"""A quantization that would be misread is refused by name."""

import shutil

import pytest
import torch

from kvrelay.errors import ModelError, SetupError
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.options import ModelOptions
from kvrelay.models.quantization.config import read_quantization
from kvrelay.models.select import check_options, select_spec
from tests.support import quantized, tiny

GPTQ, AWQ = quantized.FORMATS["gptq"][0], quantized.FORMATS["awq"][0]
UP = tiny.UP.removesuffix(".weight")


def compressed(layout="pack-quantized", targets=("Linear",), weights=(), **settings):
    groups = {"group_0": {"targets": list(targets), "weights": {"num_bits": 4, "strategy": "channel", **dict(weights)}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("section", "named"),
    [
        *(({"quant_method": method}, f"quant_method {method}") for method in ("modelopt", "gguf", "hqq")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype fp4"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (GPTQ | {"bits": 3}, "GPTQ bits 3"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "GPTQ bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"group_size": 0}, "group_size = 0"),
        (GPTQ | {"bits": "four"}, "bits"),
        (AWQ | {"version": "GEMV"}, "AWQ version gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "AWQ bits 8"),
        (compressed("nvfp4-pack-quantized"), "format nvfp4-pack-quantized"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "format dense"),
        (compressed("mixed-precision", weights={"type": "float"}), "float4"),
        (compressed(weights={"num_bits": 2}), "int2"),
        (compressed(weights={"strategy": "tensor_group"}), "tensor_group"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(targets=["re:("]), r"pattern '\('"),
        ("awq", "Expected `object`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_scheme_is_refused_from_the_config_alone(section, named):
    with pytest.raises(ModelError, match=named):
        read_quantization({"quantization_config": section})


def test_schemes_that_are_not_under_the_usual_key_are_named(tiny_folder, tmp_path):
    with pytest.raises(ModelError, match=r"MLX.*--quantization"):
        read_quantization({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}})
    folder = shutil.copytree(tiny_folder, tmp_path / "modelopt")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    tiny.edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.weight_scale": torch.ones(1)}))
    with pytest.raises(ModelError, match="modelopt"):
        select_spec(folder)


def test_a_config_that_quantizes_only_the_kv_cache_leaves_the_weights_alone():
    section = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"type": "float"}}
    assert read_quantization({"quantization_config": section}) is None


@pytest.fixture(scope="module")
def gptq_folders(tmp_path_factory):
    return quantized.write(tmp_path_factory.mktemp("gptq"), "gptq")


def test_the_flag_may_only_name_the_kind_that_a_checkpoint_has(gptq_folders):
    folder, kernels = gptq_folders[0], select_kernels("cpu", "float32", "reference")
    with pytest.raises(SetupError, match=r"already quantized \(gptq int4, groups of 32\)"):
        check_options(ModelOptions(quantization="int8"), select_spec(folder))
    flagged, plain = (Decoder(folder, kernels, ModelOptions(quantization=kind)) for kind in ("int4", None))
    assert flagged.fingerprint == plain.fingerprint
    assert torch.equal(quantized.logits_of(flagged), quantized.logits_of(plain))


def as_compressed(tensors):
    tensors.clear()
    tensors.update({"lm_head.weight_scale": torch.ones(1)})


@pytest.mark.parametrize(
    ("section", "edit", "named"),
    [
        (None, lambda _: None, "qweight is stored as I32: quantized weights need"),
        (AWQ, lambda _: None, r"qweight has shape \(8, 64\)"),
        (GPTQ | {"group_size": 64}, lambda _: None, r"scales has shape \(2, 64\)"),
        ({"quant_method": "fp8"}, lambda _: None, r"no tensor named \*.weight_scale_inv"),
        (compressed(targets=["linear"]), as_compressed, "lm_head is quantized, but is not among the targets"),
        (GPTQ | {"sym": False}, lambda tensors: tensors.pop(f"{UP}.qzeros"), "lacks the tensor .*up_proj.qzeros"),
        (GPTQ, lambda tensors: tensors.pop(f"{UP}.scales"), "up_proj.qweight is stored as I32"),
        (GPTQ, lambda tensors: tensors[f"{UP}.g_idx"].add_(1), "g_idx names groups from 1 to 2, but there are 2"),
        (GPTQ, lambda tensors: tensors[f"{UP}.bias"].add_(1), "no use for, such as .*up_proj.bias"),
        (GPTQ, lambda tensors: tensors.update({f"{UP}.scales": torch.ones(2, 104).int()}), "scales is stored as I32"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_named(gptq_folders, tmp_path, section, edit, named):
    folder = shutil.copytree(gptq_folders[0], tmp_path / "edited")
    tiny.edit_config(folder, quantization_config=section)
    tiny.edit_tensors(folder, edit)
    with pytest.raises(ModelError, match=named):
        Decoder(folder, select_kernels("cpu", "float32", "reference"))
