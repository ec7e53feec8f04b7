"""Reads a Hugging Face checkpoint's tensors."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.threads import use_threads
from kvrelay.models.digests import WeightsHash
from kvrelay.models.hub import SHARD_INDEX, weight_files
from kvrelay.models.quantization.layout import Weight
from kvrelay.models.reading import DEFAULT_READING, Reading
from kvrelay.models.stored_weight import StoredWeight
from kvrelay.models.tensor_file import FLOAT_TYPES, StoredTensor, stored_tensors

READING_THREADS = 8
"""These threads mostly wait for the disk or the network, so their number does not follow the cores."""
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

    def weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight | StoredWeight:
        """Return a module's weight as [outputs, inputs]. If `transposed`, it is stored as [inputs, outputs]."""
        name = f"{module}.weight"
        return self.read(name, (inputs, outputs)).T if transposed else self.read(name, (outputs, inputs))

    def stacked_weights(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Iterable[Weight | StoredWeight]:
        """Return the weights of `count` experts that are stored as one tensor."""
        if transposed:
            return self.read(name, (count, inputs, outputs)).mT.unbind()
        return self.read(name, (count, outputs, inputs)).unbind()


class Checkpoint(Tensors):
    """A folder's tensors. Names are given without a `prefix`, since a family's checkpoints differ in that.

    Asking for a weight reads none of it. It counts as used, and the weights' hash covers it.
    """

    def __init__(self, folder: Path, prefix: str | tuple[str, ...], reading: Reading = DEFAULT_READING) -> None:
        """Of several prefixes, a name loses the first that it starts with. This waits for the other ranks."""
        prefixes = (prefix,) if isinstance(prefix, str) else prefix
        self.files = weight_files(folder)
        self.tensors: dict[str, StoredTensor] = {}
        self._folder = folder
        self._reading = reading
        self._stamps = _stamps(self.files)
        self._threads = ThreadPoolExecutor(READING_THREADS, "reading")
        self._used: dict[str, tuple[StoredTensor, bytes]] = {}
        for tensor in stored_tensors(self.files):
            name = unwrapped(tensor.name)
            self._add(name.removeprefix(next(filter(name.startswith, prefixes), "")), tensor)
        self._used_bytes, self._total_bytes = 0, sum(tensor.nbytes for tensor in self.tensors.values())
        self._hash = WeightsHash(self.files, list(self.tensors.values()), reading)

    def _add(self, name: str, tensor: StoredTensor) -> None:
        earlier = self.tensors.get(name)
        if earlier and not _have_equal_values(earlier, tensor):
            raise ModelError(
                f"the checkpoint has two values for one tensor: {earlier.name} in {earlier.file.name}, "
                f"and {tensor.name} in {tensor.file.name}"
            )
        self.tensors[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._use_floats(name, shape).read(self._threads)

    def weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Weight | StoredWeight:
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        return self._unread_weight(self._use_floats(f"{module}.weight", shape), transposed)

    def stacked_weights(
        self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> Iterable[Weight | StoredWeight]:
        stacked = self._use_floats(name, (count, inputs, outputs) if transposed else (count, outputs, inputs))
        return [self._unread_weight(expert, transposed) for expert in stacked.unbind()]

    def use_typed(self, name: str, types: Collection[str], shape: tuple[int, ...]) -> StoredTensor:
        """Use a tensor of a quantized module. Its type and shape say what its bytes mean, so they are hashed."""
        tensor = self._of_shape(name, shape)
        if tensor.kind not in types:
            raise ModelError(f"{tensor.name} is stored as {tensor.kind}, but config.json implies {' or '.join(types)}")
        return self._use(name, tensor, f"{tensor.kind}{shape}".encode())

    def part_reader(self, matrix: StoredTensor) -> Callable[[range, range], Tensor]:
        return partial(matrix.read_part, threads=self._threads)

    def stored(self, name: str) -> StoredTensor:
        """Return a tensor that is neither checked nor counted as used."""
        if name not in self.tensors:
            raise ModelError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return self.tensors[name]

    def refuse_quantized(self) -> None:
        """Raise if any weight is quantized. transformers would silently cast it to a float."""
        for tensor in self.tensors.values():
            if tensor.name.endswith(("weight", *PACKED_SUFFIXES)):
                _check_is_float(tensor)

    def unread(self) -> list[str]:
        return sorted(self.tensors.keys() - self._used.keys())

    def digest(self) -> str:
        """Return a hash of every tensor used. It does not depend on how the checkpoint is sharded."""
        digest = self._hash.result(self._used)
        if _stamps(self.files) != self._stamps:
            raise ModelError(f"the checkpoint in {self._folder} changed while it was read")
        return digest

    def _unread_weight(self, matrix: StoredTensor, transposed: bool) -> StoredWeight:
        read, (rows, columns) = self.part_reader(matrix), map(range, matrix.shape)
        if transposed:
            return StoredWeight(lambda outputs, inputs: read(inputs, outputs).T, columns, rows)
        return StoredWeight(read, rows, columns)

    def _use_floats(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        for candidate in (name, *(name.removesuffix("weight") + suffix for suffix in PACKED_SUFFIXES)):
            if candidate in self:
                _check_is_float(self.tensors[candidate])
        return self._use(name, self._of_shape(name, shape))

    def _use(self, name: str, tensor: StoredTensor, also_hashed: bytes = b"") -> StoredTensor:
        if name not in self._used:
            if self._reading.on_progress:
                self._reading.on_progress(self._used_bytes, self._total_bytes)
            self._used_bytes += tensor.nbytes
            self._hash.add(tensor)
        self._used[name] = (tensor, also_hashed)
        return tensor

    def _of_shape(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := self.stored(name)).shape != shape:
            raise ModelError(f"{tensor.name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"file-{number}.safetensors"


def write_index(folder: Path) -> None:
    """Write the index file that makes a folder of safetensors shards a loadable checkpoint."""
    weight_map: dict[str, str] = {}
    for tensor in stored_tensors(sorted(folder.glob("*.safetensors"))):
        if weight_map.setdefault(tensor.name, tensor.file.name) != tensor.file.name:
            raise ModelError(f"the checkpoint has the tensor {tensor.name} twice")
    if not weight_map:
        raise ModelError("the checkpoint has no tensors")
    (folder / SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def not_finite(folder: Path) -> Iterator[str]:
    """Yield the name of each tensor that holds a NaN or an infinity."""
    tensors = list(stored_tensors(weight_files(folder)))
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=use_threads, initargs=(1,)) as threads:
        verdicts = list(threads.map(_is_finite, tensors))
    return (tensor.name for tensor, is_finite in zip(tensors, verdicts, strict=True) if not is_finite)


def unwrapped(name: str) -> str:
    for wrapper in WRAPPER_PREFIXES:
        name = re.sub(wrapper, "", name)
    return name


def _have_equal_values(first: StoredTensor, second: StoredTensor) -> bool:
    are_comparable = first.kind == second.kind or {first.kind, second.kind} <= FLOAT_TYPES.keys()
    return are_comparable and torch.equal(first.read(), second.read())


def _is_finite(tensor: StoredTensor) -> bool:
    if bits := FP8_NAN_BITS.get(tensor.kind):
        return all((piece & bits).max() != bits for piece in tensor.pieces())
    pieces = tensor.pieces() if tensor.kind in FLOAT_TYPES else ()
    return all(math.isfinite(extreme) for piece in pieces for extreme in torch.aminmax(piece.view(tensor.dtype)))


def _check_is_float(tensor: StoredTensor) -> None:
    if tensor.kind not in FLOAT_TYPES:
        raise ModelError(
            f"{tensor.name} is stored as {tensor.kind}: quantized weights need the scales and the quantization_config "
            "of a supported format, and the model's config does not describe these"
        )


def _stamps(files: list[Path]) -> list[tuple[int, int, int]]:
    try:
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
