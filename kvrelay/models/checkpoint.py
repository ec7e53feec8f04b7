"""Reads a Hugging Face checkpoint's tensors."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.models.hub import SHARD_INDEX, weight_files
from kvrelay.models.quantization.layout import Weight

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FP8_NAN_BITS = {"F8_E4M3": 0x7F, "F8_E8M0": 0xFF}
"""A byte of these types is a NaN if it has all of these bits. Neither type has infinities."""
PACKED_SUFFIXES = ("qweight", "weight_packed")
WRAPPER_PREFIXES = (
    r"_orig_mod\.",  # torch.compile
    r"_checkpoint_wrapped_module\.",  # activation checkpointing
    r"_fsdp_wrapped_module\.",
    r"^(?:module\.)+",  # DistributedDataParallel
    r"^pretrained_model\.",  # TRL
)
"""The prefixes that trainers' wrappers add to tensor names. They are removed in this order."""


class Tensors(Protocol):
    """A source of tensors: a Checkpoint, or the GPU check's random weights."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def unread(self) -> list[str]: ...

    def digest(self) -> str: ...

    def has_module(self, module: str) -> bool:
        return f"{module}.weight" in self

    def weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight:
        """Return a module's weight as [outputs, inputs]. If `transposed`, it is stored as [inputs, outputs]."""
        name = f"{module}.weight"
        return self.read(name, (inputs, outputs)).T if transposed else self.read(name, (outputs, inputs))

    def stacked_weights(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Iterable[Weight]:
        """Return the weights of `count` experts that are stored as one tensor."""
        if transposed:
            return self.read(name, (count, inputs, outputs)).mT.unbind()
        return self.read(name, (count, outputs, inputs)).unbind()


class Checkpoint(Tensors):
    """A folder's tensors. Names are given without a `prefix`, since a family's checkpoints differ in that."""

    def __init__(self, folder: Path, prefix: str | tuple[str, ...]) -> None:
        """Of several prefixes, a name loses the first that it starts with."""
        prefixes = (prefix,) if isinstance(prefix, str) else prefix
        self._folder = folder
        self._locations: dict[str, tuple[Path, str]] = {}
        self._types: dict[str, str] = {}
        self._digests: dict[str, bytes] = {}
        for file, tensors, stored_name in _stored(weight_files(folder)):
            self._types[stored_name] = tensors.get_slice(stored_name).get_dtype()
            name = unwrapped(stored_name)
            self._add(name.removeprefix(next(filter(name.startswith, prefixes), "")), file, stored_name)

    def _add(self, name: str, file: Path, stored_name: str) -> None:
        earlier = self._locations.get(name)
        if earlier and not torch.equal(_tensor(*earlier), _tensor(file, stored_name)):
            raise ModelError(
                f"the checkpoint has two values for one tensor: {earlier[1]} in {earlier[0].name}, "
                f"and {stored_name} in {file.name}"
            )
        self._locations[name] = (file, stored_name)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        for candidate in (name, *(name.removesuffix("weight") + suffix for suffix in PACKED_SUFFIXES)):
            if candidate in self:
                self._check_type(self._locations[candidate][1])
        tensor = self._of_shape(name, shape)
        self._digests[name] = _sha256(tensor)
        return tensor

    def read_typed(self, name: str, types: Collection[str], shape: tuple[int, ...]) -> Tensor:
        """Read a tensor of a quantized module. Its type and shape say what its bytes mean, so they are hashed."""
        tensor = self._of_shape(name, shape)
        stored_name = self._locations[name][1]
        if (kind := self._types[stored_name]) not in types:
            raise ModelError(f"{stored_name} is stored as {kind}, but config.json implies {' or '.join(types)}")
        self._digests[name] = _sha256(tensor) + f"{kind}{shape}".encode()
        return tensor

    def peek(self, name: str) -> Tensor:
        """Return a view of a tensor in its file, which is neither checked nor counted as read."""
        if name not in self._locations:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return _tensor(*self._locations[name])

    def full_name(self, name: str) -> str:
        """Return a tensor's name with the prefix that it is stored with."""
        return unwrapped(self._locations[name][1])

    def _of_shape(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := self.peek(name)).shape != shape:
            stored_name = self._locations[name][1]
            raise ModelError(f"{stored_name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor

    def floats_other_than(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, (file, stored_name) in self._locations.items():
            if FLOAT_TYPES.get(self._types[stored_name], dtype) != dtype:
                yield name, _tensor(file, stored_name)

    def refuse_quantized(self) -> None:
        """Raise if any weight is quantized. transformers would silently cast it to a float."""
        for stored_name in self._types:
            if stored_name.endswith(("weight", *PACKED_SUFFIXES)):
                self._check_type(stored_name)

    def _check_type(self, stored_name: str) -> None:
        if (kind := self._types[stored_name]) not in FLOAT_TYPES:
            raise ModelError(
                f"{stored_name} is stored as {kind}: quantized weights need the scales and the quantization_config "
                "of a supported format, and the model's config does not describe these"
            )

    def unread(self) -> list[str]:
        return sorted(self._locations.keys() - self._digests.keys())

    def digest(self) -> str:
        """Return a hash of every tensor read so far. It does not depend on how the checkpoint is sharded."""
        named = b"".join(name.encode() + digest for name, digest in sorted(self._digests.items()))
        return hashlib.sha256(named).hexdigest()


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"file-{number}.safetensors"


def write_index(folder: Path) -> None:
    """Write the index file that makes a folder of safetensors shards a loadable checkpoint."""
    weight_map: dict[str, str] = {}
    for file, _, name in _stored(sorted(folder.glob("*.safetensors"))):
        if weight_map.setdefault(name, file.name) != file.name:
            raise ModelError(f"the checkpoint has the tensor {name} twice")
    if not weight_map:
        raise ModelError("the checkpoint has no tensors")
    (folder / SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def not_finite(folder: Path) -> Iterator[str]:
    """Yield the name of each tensor that holds a NaN or an infinity."""
    for _, tensors, name in _stored(weight_files(folder)):
        kind = tensors.get_slice(name).get_dtype()
        if kind in FP8_NAN_BITS:
            content = tensors.get_tensor(name).reshape(-1).view(torch.uint8)
            if content.numel() and (content & FP8_NAN_BITS[kind]).max() == FP8_NAN_BITS[kind]:
                yield name
        elif kind in FLOAT_TYPES:
            tensor = tensors.get_tensor(name)
            if tensor.numel() and not all(map(math.isfinite, torch.aminmax(tensor))):
                yield name


def _stored(files: list[Path]) -> Iterator[tuple[Path, Any, str]]:
    """Yield each tensor's file, that file's open reader, and the tensor's stored name."""
    for file in files:
        with _open(file) as tensors:
            for name in tensors.offset_keys():
                yield file, tensors, name


def _sha256(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest()


def unwrapped(name: str) -> str:
    for wrapper in WRAPPER_PREFIXES:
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
