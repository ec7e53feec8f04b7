"""Reads config.json into a ModelSpec, and refuses by name any setting that the tuned decoder does not implement.

transformers is imported on use. It takes seconds, and a worker that is handed its spec does not need it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.errors import ModelError
from kvrelay.models.config_fields import NotTunedError, not_one_of
from kvrelay.models.config_file import read_config
from kvrelay.models.families import FAMILIES
from kvrelay.models.families.family import Family
from kvrelay.models.hub import read_json
from kvrelay.models.quantization.config import read_quantization
from kvrelay.models.spec import ModelSpec

UNSERVABLE_WHEN_SET = {
    "add_cross_attention": "cross-attention layers",
    "is_encoder_decoder": "encoder-decoder models",
    "use_bidirectional_attention": "models that attend to later tokens",
}
UNTUNED_WHEN_SET = {
    "rope_interleaved": "interleaved RoPE",
    "attn_logit_softcapping": "capped attention scores",
    "final_logit_softcapping": "capped logits",
    "attention_chunk_size": "chunked attention masks",
    "dual_chunk_attention_config": "chunked attention masks",
    "clip_qkv": "clipped queries, keys and values",
    "no_rope_layers": "layers without RoPE",
    "logits_scaling": "scaled logits",
    "logit_scale": "scaled logits",
    "attention_multiplier": "rescaled attention scores",
    "embedding_multiplier": "scaled embeddings",
    "residual_multiplier": "scaled residuals",
    "per_layer_config": "layers with configs of their own",
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    raw_config = read_config(folder)
    try:
        refuse_unservable(raw_config)
        quantization = read_quantization(raw_config) or read_quantization(_text_section(raw_config))
        family = _tuned_family(raw_config)
        spec = family.spec(family.parse(raw_config))
        if quantization and quantization.method == "mxfp4" and not spec.experts:
            raise ModelError(f"quant_method mxfp4 is supported only for experts, and this {spec.family} model has none")
        return replace(spec, quantization=quantization)
    except ModelError:
        raise
    except Exception as error:  # transformers' validation errors have no common base class.
        raise ModelError(f"{path} is not a valid {raw_config['model_type']} config: {error}") from error


def read_end_tokens(folder: Path) -> frozenset[int]:
    """Return the EOS token ids. As in transformers, generation_config.json takes precedence over config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        settings = read_json(path) if path.exists() else {}
        for section in (settings, _text_section(settings)):
            if (ids := section.get("eos_token_id")) is not None:
                return _token_ids(ids, path)
    return frozenset()


def refuse_unservable(raw_config: dict[str, Any]) -> None:
    for key, feature in UNSERVABLE_WHEN_SET.items():
        if raw_config.get(key) or _text_section(raw_config).get(key) is True:
            raise ModelError(f"config.json sets {key}, and {feature} are not supported")
    if raw_config.get("is_causal") is False:
        raise ModelError("config.json has is_causal = False, and models that attend to later tokens are not supported")


def _tuned_family(raw_config: dict[str, Any]) -> Family:
    model_type = str(raw_config.get("model_type"))
    if model_type not in FAMILIES:
        raise not_one_of("model_type", model_type, FAMILIES)
    family, text = FAMILIES[model_type], _text_section(raw_config)
    for key, feature in UNTUNED_WHEN_SET.items():
        if raw_config.get(key) or text.get(key):
            raise NotTunedError(f"config.json sets {key}, and the tuned decoder has no {feature}")
    architectures = raw_config.get("architectures") or family.architectures
    if {*map(str.lower, architectures)}.isdisjoint(map(str.lower, family.architectures)):
        raise not_one_of("architectures", architectures, family.architectures)
    return family


def _text_section(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a multimodal config has for its language model. Other configs have none."""
    section = raw_config.get("text_config")
    return section if isinstance(section, dict) else {}


def _token_ids(ids: object, path: Path) -> frozenset[int]:
    try:
        listed = msgspec.convert(ids if isinstance(ids, list) else [ids], list[int | None], strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} has eos_token_id = {ids}, which should be token ids") from error
    return frozenset(token for token in listed if token is not None)
