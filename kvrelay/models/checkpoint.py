"""Finds a Hugging Face checkpoint's files and reads them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import ModelError

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
DESCRIPTION_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}


def locate(model: str, *, weights: bool = True) -> Path:
    """The folder that `model` names, downloaded from the hub unless it is a folder already."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    folder = _download(model, DESCRIPTION_FILES)
    if weights:
        _download(model, _shard_names(folder) or [SINGLE_FILE], revision=folder.name)
    return folder


def _download(model: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except HFValidationError as error:
        raise ModelError(f"{model} is not a folder, nor a model's name on the hub") from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{model} is not a folder, and the hub has no such model open to you; a gated one needs HF_TOKEN"
        ) from error
    except (LocalEntryNotFoundError, OSError) as error:
        raise ModelError(f"{model} is not a folder, and downloading it failed: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    """The tensors of a folder, named without `prefix`, which some checkpoints of a family have and some lack."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._digests: dict[str, bytes] = {}
        for file in _weight_files(folder):
            with _open(file) as tensors:
                self._places |= {name.removeprefix(prefix): (file, name) for name in tensors.offset_keys()}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._places:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        file, stored_name = self._places[name]
        # The file is mapped anew for each tensor, so that what has been read does not stay resident.
        with _open(file) as tensors:
            if (kind := tensors.get_slice(stored_name).get_dtype()) not in FLOAT_TYPES:
                raise ModelError(f"{stored_name} is stored as {kind}: quantized checkpoints are not supported")
            tensor: Tensor = tensors.get_tensor(stored_name)
        if tensor.shape != shape:
            raise ModelError(f"{stored_name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest()
        return tensor

    def unread(self) -> list[str]:
        return sorted(self._places.keys() - self._digests.keys())

    def digest(self) -> str:
        """A hash of every tensor read so far, however the checkpoint was sharded."""
        named = b"".join(name.encode() + digest for name, digest in sorted(self._digests.items()))
        return hashlib.sha256(named).hexdigest()


def _shard_names(folder: Path) -> list[str]:
    index = read_json(folder / SHARD_INDEX) if (folder / SHARD_INDEX).exists() else {}
    return sorted(set(index.get("weight_map", {}).values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if shards := _shard_names(folder):
        return [folder / name for name in shards]
    raise ModelError(
        f"{folder} has no {SINGLE_FILE} or {SHARD_INDEX}. Only safetensors are read; transformers' "
        "save_pretrained converts other formats"
    )


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error
