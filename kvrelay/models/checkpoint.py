"""Reads a Hugging Face checkpoint's tensors."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.models.hub import SHARD_INDEX, weight_files

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WRAPPERS = (
    r"_orig_mod\.",  # torch.compile
    r"_checkpoint_wrapped_module\.",  # activation checkpointing
    r"_fsdp_wrapped_module\.",
    r"^(?:module\.)+",  # DistributedDataParallel
    r"^pretrained_model\.",  # TRL
)
"""What trainers add to the names of a model's tensors. The patterns are removed in this order."""


class Checkpoint:
    """The tensors of a folder, named without `prefix`, which some checkpoints of a family have and some lack."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._types: dict[str, str] = {}
        self._digests: dict[str, bytes] = {}
        for file in weight_files(folder):
            with _open(file) as tensors:
                types = {name: tensors.get_slice(name).get_dtype() for name in tensors.offset_keys()}
            self._types |= types
            for stored_name in types:
                self._add(_unwrapped(stored_name).removeprefix(prefix), file, stored_name)

    def _add(self, name: str, file: Path, stored_name: str) -> None:
        if (earlier := self._places.get(name)) and not torch.equal(_tensor(*earlier), _tensor(file, stored_name)):
            raise ModelError(
                f"the checkpoint has two values for one tensor: {earlier[1]} in {earlier[0].name}, "
                f"and {stored_name} in {file.name}"
            )
        self._places[name] = (file, stored_name)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._places:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        file, stored_name = self._places[name]
        self._check_type(stored_name)
        tensor = _tensor(file, stored_name)
        if tensor.shape != shape:
            raise ModelError(f"{stored_name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest()
        return tensor

    def floats_other_than(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, (file, stored_name) in self._places.items():
            if FLOAT_TYPES.get(self._types[stored_name], dtype) != dtype:
                yield name, _tensor(file, stored_name)

    def refuse_quantized(self) -> None:
        """For a checkpoint that something else is to read, and would cast without a word."""
        for stored_name in self._types:
            if stored_name.endswith("weight"):
                self._check_type(stored_name)

    def _check_type(self, stored_name: str) -> None:
        if (kind := self._types[stored_name]) not in FLOAT_TYPES:
            raise ModelError(f"{stored_name} is stored as {kind}: quantized checkpoints are not supported")

    def unread(self) -> list[str]:
        return sorted(self._places.keys() - self._digests.keys())

    def digest(self) -> str:
        """A hash of every tensor read so far, however the checkpoint was sharded."""
        named = b"".join(name.encode() + digest for name, digest in sorted(self._digests.items()))
        return hashlib.sha256(named).hexdigest()


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"file-{number}.safetensors"


def write_index(folder: Path) -> None:
    """Make a checkpoint of a folder of shards."""
    places: dict[str, str] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with _open(file) as tensors:
            for name in tensors.offset_keys():
                if places.setdefault(name, file.name) != file.name:
                    raise ModelError(f"the checkpoint has the tensor {name} twice")
    if not places:
        raise ModelError("the checkpoint has no tensors")
    (folder / SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def count_values(folder: Path) -> int:
    count = 0
    for file in weight_files(folder):
        with _open(file) as tensors:
            count += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys())
    return count


def not_finite(folder: Path) -> Iterator[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    for file in weight_files(folder):
        with _open(file) as tensors:
            for name in tensors.offset_keys():
                if tensors.get_slice(name).get_dtype() in FLOAT_TYPES:
                    tensor = tensors.get_tensor(name)
                    if tensor.numel() and not all(map(math.isfinite, torch.aminmax(tensor))):
                        yield name


def _unwrapped(name: str) -> str:
    for wrapper in WRAPPERS:
        name = re.sub(wrapper, "", name)
    return name


def _tensor(file: Path, stored_name: str) -> Tensor:
    # The file is mapped anew for each tensor, so that what has been read does not stay resident.
    with _open(file) as tensors:
        tensor: Tensor = tensors.get_tensor(stored_name)
    return tensor


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {file}: {error}") from error
