"""Reads parts of the tensors in safetensors files, and no other bytes.

The files are read and not mapped. A mapping would read ahead into other ranks' slices, would count them as this
process's memory, and would kill the process if a network file system failed.
"""

import hashlib
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.errors import ModelError

Piece = TypeVar("Piece")

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOAT_TYPES | {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "BOOL": torch.bool}
PIECE_BYTES = 2 << 20
"""A thread reads about this much at a time."""
CAN_ADVISE = hasattr(os, "posix_fadvise")


@dataclass(frozen=True)
class StoredTensor:
    """The place of a tensor in its file."""

    file: Path
    name: str
    kind: str
    """This is safetensors' name for its type."""
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def dtype(self) -> torch.dtype:
        if self.kind not in DTYPES:
            raise ModelError(f"{self.name} is stored as {self.kind}, which kvrelay cannot read")
        return DTYPES[self.kind]

    def viewed(self, *shape: int) -> "StoredTensor":
        assert math.prod(shape) == math.prod(self.shape)
        return replace(self, shape=shape)

    def unbind(self) -> list["StoredTensor"]:
        """Split the tensor along its first dimension, without reading it."""
        size = self.nbytes // self.shape[0]
        offsets = range(self.offset, self.offset + self.nbytes, size)
        return [replace(self, shape=self.shape[1:], offset=offset, nbytes=size) for offset in offsets]

    def read(self, threads: Executor | None = None) -> Tensor:
        content = torch.empty(self.nbytes, dtype=torch.uint8)
        _run(threads, self._read_into, _pieces(self.offset, content))
        return content.view(self.dtype).view(self.shape)

    def read_part(self, rows: range, columns: range, threads: Executor | None = None) -> Tensor:
        """Return some adjacent rows and columns of a matrix."""
        itemsize = self.dtype.itemsize
        row_bytes, width = self.shape[1] * itemsize, len(columns) * itemsize
        first = self.offset + rows.start * row_bytes
        if width == row_bytes:
            return replace(self, shape=(len(rows), len(columns)), offset=first, nbytes=len(rows) * width).read(threads)
        content, skipped = torch.empty(len(rows), width, dtype=torch.uint8), columns.start * itemsize

        def read_rows(indices: range) -> None:
            offset, target = first + indices.start * row_bytes, content[indices.start : indices.stop]
            if row_bytes - width >= mmap.PAGESIZE:
                self._read_strided(offset + skipped, row_bytes, target)
            else:  # The system reads whole pages, so a call for each row would save nothing.
                whole = torch.empty(len(target), row_bytes, dtype=torch.uint8)
                self._read_into((offset, whole.view(-1)))
                target.numpy()[:] = whole.numpy()[:, skipped : skipped + width]

        step = max(1, PIECE_BYTES // row_bytes)
        _run(threads, read_rows, [range(row, min(row + step, len(rows))) for row in range(0, len(rows), step)])
        return content.view(self.dtype)

    def pieces(self) -> Iterator[Tensor]:
        """Yield the tensor's bytes in order. Each piece overwrites the one before it."""
        buffer = torch.empty(min(PIECE_BYTES, self.nbytes), dtype=torch.uint8)
        for start in range(0, self.nbytes, PIECE_BYTES):
            piece = buffer[: self.nbytes - start]
            self._read_into((self.offset + start, piece))
            yield piece

    def sha256(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece.numpy().data)
        return digest.digest()

    def _read_into(self, piece: tuple[int, Tensor]) -> None:
        offset, target = piece
        with self._opened() as descriptor:
            _read_fully(descriptor, target.numpy().data, offset)

    def _read_strided(self, offset: int, stride: int, rows: Tensor) -> None:
        offsets, width = range(offset, offset + len(rows) * stride, stride), rows.shape[1]
        with self._opened() as descriptor:
            # With this advice the rows are fetched at once, where each read alone would wait for a round trip.
            for start in offsets if CAN_ADVISE else ():
                os.posix_fadvise(descriptor, start, width, os.POSIX_FADV_WILLNEED)
            for start, row in zip(offsets, rows.numpy(), strict=True):
                _read_fully(descriptor, row.data, start)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with self.file.open("rb", buffering=0) as file:
                if CAN_ADVISE:  # This turns read-ahead off.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                yield file.fileno()
        except OSError as error:
            raise ModelError(f"cannot read {self.name} from {self.file}: {error}") from error


def stored_tensors(files: Sequence[Path]) -> Iterator[StoredTensor]:
    """Yield the files' tensors in the order in which they are stored. Only the headers are read."""
    for file in files:
        try:
            with safe_open(file, framework="numpy") as checked, file.open("rb") as opened:
                names = checked.offset_keys()  # safetensors checks the header, but does not tell a tensor's offset.
                header_bytes = int.from_bytes(opened.read(8), "little")
                header = json.loads(opened.read(header_bytes))
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error}") from error
        except SafetensorError as error:
            raise ModelError(
                f"cannot read {file}: {error}; it may be an incomplete download, or a Git LFS pointer"
            ) from error
        for name in names:
            entry = header[name]
            start, end = entry["data_offsets"]
            yield StoredTensor(file, name, entry["dtype"], tuple(entry["shape"]), 8 + header_bytes + start, end - start)


def _pieces(offset: int, target: Tensor) -> list[tuple[int, Tensor]]:
    return [(offset + start, target[start : start + PIECE_BYTES]) for start in range(0, len(target), PIECE_BYTES)]


def _run(threads: Executor | None, read: Callable[[Piece], None], pieces: Sequence[Piece]) -> None:
    list(threads.map(read, pieces) if threads and len(pieces) > 1 else map(read, pieces))


def _read_fully(descriptor: int, target: memoryview, offset: int) -> None:
    done = 0
    while done < len(target):
        if not (count := os.preadv(descriptor, [target[done:]], offset + done)):
            raise OSError("the file has become shorter")
        done += count
