"""Finds a model's files, in a folder or on the Hugging Face hub. This module does not import torch."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from safetensors import SafetensorError, safe_open

from kvrelay.errors import ModelError

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
METADATA_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


def resolve_commit(model: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names on the hub at this moment, or None if `model` is a folder."""
    if not Path(model).expanduser().is_dir():
        return _download(model, ["config.json"], revision).name
    if revision:
        raise ModelError(f"revision is {revision}, but {model} is a folder; only a model on the hub has revisions")
    return None


def locate(model: str, revision: str | None = None, *, weights: bool = True, code: bool = False) -> Path:
    """Return the model's folder, downloading it from the hub unless `model` is a local folder."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    folder = _download(model, [*METADATA_FILES, "*.py"] if code else METADATA_FILES, revision)
    if weights:
        _download(model, [SINGLE_FILE, *shard_names(folder)], revision=folder.name)
    return folder


def locate_adapter(adapter: str) -> Path:
    """Return a LoRA adapter's folder, downloading it from the hub unless `adapter` is a local folder."""
    try:
        path = Path(adapter).expanduser()
        is_file, is_folder = path.is_file(), path.is_dir()
    except (OSError, RuntimeError) as error:  # The second is for the home of a user who does not exist.
        raise ModelError(f"cannot read {adapter}: {error}") from error
    if is_file:
        raise ModelError(f"{adapter} is a file; name the folder that has {ADAPTER_CONFIG_FILE}")
    return path.resolve() if is_folder else _download(adapter, ["*.json", ADAPTER_FILE])


def refuse_adapter(folder: Path) -> None:
    """Explain why a folder lacks a model's files, if it is because the folder holds an adapter."""
    if (folder / ADAPTER_CONFIG_FILE).exists():
        raise ModelError(
            f"{folder} is an adapter and not a whole model; serve its base model, and add the adapter with "
            "--lora-modules NAME=PATH or `kvrelay lora load`"
        )


def locate_config(model: str) -> Path:
    """Return the path of the model's config.json, downloading only that file. `model` may also be the file itself."""
    path = Path(model).expanduser()
    if path.is_file():
        return path
    return (path if path.is_dir() else _download(model, ["config.json"])) / "config.json"


def _download(model: str, patterns: list[str], revision: str | None = None) -> Path:
    # Only chat templates are taken from subfolders. A tokenizer keeps its `tool_use` template in one.
    in_subfolders = [f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=in_subfolders
            )
        )
    except HFValidationError as error:
        raise ModelError(f"{model} is not a folder, nor a name on the hub") from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{model} is not a folder, and the hub has no such model open to you; a gated one needs HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise ModelError(f"{model} has no branch, tag or commit {revision} on the hub") from error
    except Exception as error:  # The hub's client passes on its HTTP library's errors, such as a proxy's refusal.
        raise ModelError(
            f"{model} is not a folder, and downloading it failed ({type(error).__name__}: {error}); check the network "
            "and any https_proxy, or set HF_HUB_OFFLINE=1 to use a copy that was downloaded earlier"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_contradictions)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key with two values. json would keep the last, and silently undo a user's edit higher in the file."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"it sets {key} twice, to {json.dumps(content[key])} and {json.dumps(value)}; keep one")
        content[key] = value
    return content


def shard_names(folder: Path) -> list[str]:
    index = read_json(folder / SHARD_INDEX) if (folder / SHARD_INDEX).exists() else {}
    try:
        return sorted(set(msgspec.convert(index.get("weight_map", {}), dict[str, str]).values()))
    except msgspec.ValidationError as error:
        raise ModelError(f"weight_map in {folder / SHARD_INDEX} must map tensors to files: {error}") from error


def tensor_names(folder: Path) -> list[str]:
    """Return the names that the single file or else the index lists. Without either, there are none."""
    single, index = folder / SINGLE_FILE, folder / SHARD_INDEX
    if not single.exists():
        return list(read_json(index)["weight_map"]) if shard_names(folder) else []
    try:
        with safe_open(single, framework="numpy") as tensors:
            return list(tensors.keys())
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {single}: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """Return the checkpoint's files. A folder that holds two checkpoints is refused.

    `save_pretrained` leaves an old single file beside new shards, and an old index beside a new single file.
    """
    single = folder / SINGLE_FILE
    shards = [folder / name for name in shard_names(folder)]
    if not single.exists() and not shards:
        refuse_adapter(folder)
        raise ModelError(
            f"{folder} has no {SINGLE_FILE} or {SHARD_INDEX}. Only safetensors are read; transformers' "
            "save_pretrained converts other formats"
        )
    if (folder / ADAPTER_FILE).exists():
        raise ModelError(
            f"{folder} has both {SINGLE_FILE if single.exists() else SHARD_INDEX} and {ADAPTER_FILE}; "
            "move the adapter's files to a folder of their own, which --lora-modules takes"
        )
    if not single.exists() or single in shards:
        return shards
    if any(shard.exists() for shard in shards):
        raise ModelError(
            f"{folder} has two checkpoints: {SINGLE_FILE}, and {SHARD_INDEX} with its shards; "
            "remove the one that is not meant"
        )
    return [single]
