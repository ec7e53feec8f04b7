"""Divides between a worker's ranks the work that needs a whole checkpoint: hashing it, and checking its precision."""

import hashlib
import heapq
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.errors import ModelError
from kvrelay.models.tensor_file import StoredTensor

SAMPLES_PER_FILE = 8

ProgressWatcher = Callable[[int, int], None]
"""A function that gets the bytes of the checkpoint that a load has passed, and their total."""


@dataclass(frozen=True)
class Reading:
    """The default is that of a worker with one rank, which reports to nobody and stores nothing."""

    rank: int = 0
    gather: Callable[[str, bytes], list[bytes]] = lambda topic, own: [own]
    """Given a topic and this rank's answer, it returns every rank's. All ranks must call it in one order."""
    on_progress: ProgressWatcher | None = None
    digest_folder: Path | None = None
    """The hashes of a large checkpoint's tensors are kept here, so that a later start need not compute them."""
    known_versions: Mapping[str, str] = field(default_factory=dict)
    """These are the weights' hashes that another rank has computed, by the `copy_id` of the files."""


DEFAULT_READING = Reading()


class CopyReaders:
    """The ranks that read the same copy of a checkpoint as this one does, on one host or a network file system.

    Only these ranks divide their work. Every copy is therefore hashed in full, and one that differs is noticed.
    """

    def __init__(self, reading: Reading, copy: str, tensors: Sequence[StoredTensor]) -> None:
        self._reading = reading
        copies = reading.gather("the checkpoint's files", copy.encode())
        self._ranks = [rank for rank, other in enumerate(copies) if other == copy.encode()]
        self.own_tensors = _balanced(tensors, len(self._ranks))[self._ranks.index(reading.rank)]

    def gather(self, topic: str, own: bytes) -> list[bytes]:
        answers = self._reading.gather(topic, own)
        return [answers[rank] for rank in self._ranks]


def copy_id(files: Sequence[Path]) -> str:
    """Return a name for these very files, which changes if they are written to or copied. It is no hash of the weights.

    A few pages are sampled too, because the files of two read-only images can have equal inodes and times.
    """
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb", buffering=0) as opened:
                status = os.fstat(opened.fileno())
                digest.update(repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
                for offset in range(0, status.st_size, max(status.st_size // SAMPLES_PER_FILE, 1 << 20)):
                    digest.update(os.pread(opened.fileno(), mmap.PAGESIZE, offset))
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error}") from error
    return digest.hexdigest()


def _balanced(tensors: Sequence[StoredTensor], count: int) -> list[set[StoredTensor]]:
    """Divide the tensors into `count` sets of about one size."""
    parts: list[set[StoredTensor]] = [set() for _ in range(count)]
    sizes = [(0, index) for index in range(count)]
    for tensor in sorted(tensors, key=lambda tensor: (-tensor.nbytes, tensor.name)):
        size, index = sizes[0]
        parts[index].add(tensor)
        heapq.heapreplace(sizes, (size + tensor.nbytes, index))
    return parts
