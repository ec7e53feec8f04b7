"""Reads config.json as plain data, and reconciles RoPE settings that appear in more than one place.

transformers writes `rope_parameters`, while model cards tell users to add the older `rope_scaling` or `rope_theta`.
Given both, transformers silently drops one.
"""

from pathlib import Path
from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.hub import read_json, refuse_adapter, tensor_names
from kvrelay.models.quantization.config import CONFIG_KEYS

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
LEGACY_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
"""The top-level keys of older configs, each with its name inside `rope_parameters`."""
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
QUANTIZED_TENSORS = (".qweight", ".weight_scale")


def read_config(folder: Path) -> dict[str, Any]:
    """Return the config with `rope_scaling` merged into `rope_parameters`. Values that contradict are refused."""
    return _reconcile_rope(read_whole_config(folder))


def read_whole_config(folder: Path) -> dict[str, Any]:
    """Return config.json, with the `quantization_config` that an older tool has put in a file beside it.

    Such a file is often left beside weights that were dequantized or merged, so it counts only if they are quantized.
    """
    if not (folder / "config.json").exists():
        refuse_adapter(folder)
    config = read_json(folder / "config.json")
    for name, method in QUANTIZATION_FILES.items():
        if (folder / name).exists() and not any(map(config.get, CONFIG_KEYS)) and _has_quantized_tensors(folder):
            config["quantization_config"] = {"quant_method": method} | read_json(folder / name)
    return config


def _has_quantized_tensors(folder: Path) -> bool:
    return any(name.endswith(QUANTIZED_TENSORS) for name in tensor_names(folder))


def _reconcile_rope(raw_config: dict[str, Any]) -> dict[str, Any]:
    config = dict(raw_config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _reconcile_rope(config["text_config"])
    parameters, scaling = _section(config, "rope_parameters"), _section(config, "rope_scaling")
    if parameters and scaling and parameters != scaling:
        config["rope_parameters"] = parameters = _merged(parameters, scaling)
        del config["rope_scaling"]
    name = "rope_parameters" if parameters else "rope_scaling"
    rope = parameters or scaling
    for legacy_key, key in LEGACY_KEYS.items():
        _check_agreement(legacy_key, config.get(legacy_key), f"{name}.{key}", rope.get(key))
    # Some families use `type` for something other than the scaling, such as mrope, so it may differ from `rope_type`.
    if rope.get("type") in ROPE_TYPES and rope.get("rope_type") in ROPE_TYPES:
        _check_agreement(f"{name}.type", rope["type"], f"{name}.rope_type", rope["rope_type"])
    return config


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise ModelError(f"config.json has {name} = {section}, where it should have an object")
    return section


def _merged(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    if any(isinstance(value, dict) for value in parameters.values()):
        # transformers applies the scaling to the full-attention layers, so one that repeats theirs changes nothing.
        if scaling.items() <= _section(parameters, "full_attention").items():
            return parameters
        raise ModelError(
            "config.json has both rope_scaling, and rope_parameters for each type of layer; "
            "move the scaling into the layer types that it is meant for"
        )
    if _rope_type(parameters) in (None, "default"):
        parameters = {key: value for key, value in parameters.items() if key not in ("rope_type", "type")}
    _check_agreement("rope_scaling.rope_type", _rope_type(scaling), "rope_parameters.rope_type", _rope_type(parameters))
    for key, value in scaling.items():
        _check_agreement(f"rope_scaling.{key}", value, f"rope_parameters.{key}", parameters.get(key))
    return parameters | {key: value for key, value in scaling.items() if value is not None}


def _rope_type(section: dict[str, Any]) -> object:
    return section.get("rope_type", section.get("type"))


def _check_agreement(name: str, value: object, other_name: str, other: object) -> None:
    if value is not None and other is not None and value != other:
        raise ModelError(
            f"config.json has both {name} = {value} and {other_name} = {other}; keep the one that is meant"
        )
