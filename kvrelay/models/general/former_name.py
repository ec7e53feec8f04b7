"""Computes the cache name that a tuned model had in release 718e64b, which ran it on the general back end.

That name hashes the state_dict of transformers' module. This file reads the same bytes from the checkpoint a piece at
a time, so it needs no memory for a second copy of the model.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from kvrelay.cache.pages import LayerState
from kvrelay.errors import ModelError
from kvrelay.models.checkpoint import Checkpoint
from kvrelay.models.families.family import MULTIMODAL_PREFIXES
from kvrelay.models.general.config import read_general_spec
from kvrelay.models.model import Fingerprint, Model
from kvrelay.models.options import DEFAULT_OPTIONS
from kvrelay.models.serialization import general_config_hash
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_file import StoredTensor

FORMERLY_GENERAL = ("gemma3_text", "gpt_oss", "mixtral", "qwen3_moe")
"""Qwen3-Next and Qwen3.5 are not listed, because that release refused a disk cache for recurrent state."""
RENAMED = {"vision_model.": "", "block_sparse_moe.": "mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj."}
RENAMED |= {".w3.": ".up_proj."}
"""Published checkpoints and transformers' modules differ in these parts of a tensor's name."""
EXPERT_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""transformers stacks these modules of each expert into one tensor."""


def was_general(model: Model) -> bool:
    """Return whether that release could have stored blocks for this model. It had no quantization."""
    if not (isinstance(model.spec, ModelSpec) and model.spec.family in FORMERLY_GENERAL):
        return False
    return not model.quantization and replace(model.options, enable_expert_parallel=False) == DEFAULT_OPTIONS


def former_cache_name(folder: Path, spec: ModelSpec, dtype: torch.dtype) -> str:
    """This reads the whole checkpoint. It raises ModelError for one that the general back end could not load."""
    import transformers

    config = read_general_spec(folder, trust_code=False, why="").config
    keys_and_values = [LayerState(1, 1, spec.kv_heads * spec.head_dim, dtype)] * (2 * len(spec.layers))
    return Fingerprint(
        dtype=str(dtype).removeprefix("torch."),
        config=general_config_hash(transformers.__version__, config.to_dict(), keys_and_values, []),
        weights=_state_dict_hash(folder, config, dtype),
    ).cache_name


def _state_dict_hash(folder: Path, config: Any, dtype: torch.dtype) -> str:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    except Exception as error:  # transformers' errors have no common base class.
        raise ModelError(f"transformers cannot build the model of {folder}: {error!r}") from error
    stored = {_plain(name): tensor for name, tensor in Checkpoint(folder, prefix="").tensors.items()}
    kept_in_float32 = (module._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    digest = sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        loaded_dtype = torch.float32 if any(part in name for part in kept_in_float32) else dtype
        for source in _sources(_plain(name), tensor.shape, stored):
            for piece in source.pieces():
                digest.update(piece.view(source.dtype).to(loaded_dtype).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(name: str) -> str:
    """Return the name that a tensor has in common between a checkpoint and a module."""
    name = name.removeprefix(next(filter(name.startswith, MULTIMODAL_PREFIXES), ""))
    for published, plain in RENAMED.items():
        name = name.replace(published, plain)
    return name


def _sources(name: str, shape: torch.Size, stored: Mapping[str, StoredTensor]) -> list[StoredTensor]:
    """Return the stored tensors whose values, one after another, are those of a module's tensor."""
    parent, _, leaf = name.rpartition(".")
    names = [name]
    if name not in stored and name == "lm_head.weight":
        names = ["embed_tokens.weight"]
    elif name not in stored and leaf in EXPERT_MODULES:
        names = [f"{parent}.{expert}.{module}.weight" for expert in range(shape[0]) for module in EXPERT_MODULES[leaf]]
    if missing := [name for name in names if name not in stored]:
        raise ModelError(f"the checkpoint lacks the tensor {missing[0]}")
    return [stored[name] for name in names]
