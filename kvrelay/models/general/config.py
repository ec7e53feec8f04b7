"""Reads a config for the general back end, and refuses by name any model that is not a causal decoder."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.config import refuse_unservable
from kvrelay.models.config_fields import max_rope_positions
from kvrelay.models.config_file import read_config
from kvrelay.models.hub import read_json
from kvrelay.models.quantization.config import CONFIG_KEYS

UNLIMITED_POSITIONS = 131_072
"""The context length of a model whose config sets none, such as a purely recurrent one."""
GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class GeneralSpec:
    config: Any
    vocab_size: int
    max_positions: int
    trusts_code: bool
    why: str
    """The reason why the tuned back end cannot run this model."""


def read_general_spec(folder: Path, trust_code: bool, why: str) -> GeneralSpec:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    raw_config = read_config(folder)
    path = folder / "config.json"
    if key := next((key for key in CONFIG_KEYS if raw_config.get(key)), None):
        raise ModelError(
            f"the config sets {key}, but quantized checkpoints need the tuned back end, and {why}; "
            "the general back end runs only the 16-bit model"
        )
    if trust_code and raw_config != read_json(path):
        raise ModelError(
            "config.json has both rope_scaling and rope_parameters; keep the one that the model's code reads"
        )
    refuse_unservable(raw_config)
    family = str(raw_config.get("model_type"))
    if not trust_code and family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        own_code = "; it has code of its own, which --trust-remote-code would run" if raw_config.get("auto_map") else ""
        raise ModelError(f"config.json has model_type = {family}, for which transformers has no causal model{own_code}")
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    classes = raw_config.get("architectures")
    if classes and not any(name == known or str(name).endswith(GENERATING_CLASSES) for name in classes):
        raise ModelError(f"config.json has architectures = {classes}, and none of them generates text")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True) if trust_code else _build(raw_config)
        if not trust_code:  # Either setting may name a hub repository of kernels, which would be fetched and run.
            config._attn_implementation = config._experts_implementation = None
        text = config.get_text_config(decoder=True)
        return GeneralSpec(config, int(text.vocab_size), _max_positions(text), trust_code, why)
    except Exception as error:  # transformers' validation errors have no common base class.
        raise ModelError(f"{path} is not a valid {family} config: {error}") from error


def _build(raw_config: dict[str, Any]) -> Any:
    """Build the config through a file, because transformers decodes its notation for infinities only from files."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(raw_config))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _max_positions(config: Any) -> int:
    if "rope_type" in (getattr(config, "rope_parameters", None) or {}) and hasattr(config, "max_position_embeddings"):
        return max_rope_positions(config)
    lengths = (getattr(config, key, None) or 0 for key in ("max_position_embeddings", "max_seq_len"))
    return next((int(count) for count in lengths if count > 0), UNLIMITED_POSITIONS)
