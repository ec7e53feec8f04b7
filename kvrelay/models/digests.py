"""Computes the hash of a model's weights, which cache keys contain. It is the same for any files and ranks."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
import torch

from kvrelay.cache.private import make_private_folder
from kvrelay.models.reading import CopyReaders, Reading, copy_id
from kvrelay.models.tensor_file import StoredTensor

MAX_HASHING_THREADS = 8
QUEUED_PER_THREAD = 4
"""Hashing may fall only this far behind the load, so that it finds the same bytes still in the page cache."""
SMALLEST_KEPT_BYTES = 256 << 20
"""A smaller checkpoint is hashed in well under a second."""
SETTLED_S = 5.0
"""A file that is written twice within one tick of its file system's clock keeps its times, so a new one is not kept."""
KEPT_CHECKPOINTS = 16

TensorDigests = dict[str, bytes]
"""The SHA-256 of each tensor's bytes, by its stored name."""


class WeightsHash:
    """Hashes this rank's part of the tensors on other threads while the model loads."""

    def __init__(self, files: Sequence[Path], tensors: Sequence[StoredTensor], reading: Reading) -> None:
        copy = copy_id(files)
        self._known = reading.known_versions.get(copy)
        self._readers = CopyReaders(reading, copy, tensors)
        self._file = reading.digest_folder / copy if reading.digest_folder and _is_worth_keeping(files) else None
        self._kept = _read_kept(self._file) if self._file else {}
        threads = min(torch.get_num_threads(), MAX_HASHING_THREADS)
        self._threads = ThreadPoolExecutor(threads, "hashing")
        self._room = threading.Semaphore(threads * QUEUED_PER_THREAD)
        self._hashing: dict[str, Future[bytes]] = {}

    def add(self, tensor: StoredTensor) -> None:
        is_done = self._known or tensor.name in self._kept or tensor.name in self._hashing
        if tensor in self._readers.own_tensors and not is_done:
            self._room.acquire()
            self._hashing[tensor.name] = self._threads.submit(tensor.sha256)
            self._hashing[tensor.name].add_done_callback(lambda _: self._room.release())

    def result(self, used: Mapping[str, tuple[StoredTensor, bytes]]) -> str:
        """`used` has each tensor that was added, by the model's name for it, with more bytes to hash after its own."""
        if self._known:
            return self._known
        self._threads.shutdown()
        own = self._kept | {name: digest.result() for name, digest in self._hashing.items()}
        digests: TensorDigests = {}
        for part in self._readers.gather("the tensors' hashes", msgspec.msgpack.encode(own)):
            digests |= msgspec.msgpack.decode(part, type=TensorDigests)
        # Another rank's part lacks a tensor only if that rank has another config. The caller compares those.
        digests |= {tensor.name: tensor.sha256() for tensor, _ in used.values() if tensor.name not in digests}
        if self._file and digests != self._kept:
            _keep(self._file, digests)
        named = (name.encode() + digests[tensor.name] + suffix for name, (tensor, suffix) in sorted(used.items()))
        return hashlib.sha256(b"".join(named)).hexdigest()


def _is_worth_keeping(files: Sequence[Path]) -> bool:
    statuses = [file.stat() for file in files]
    is_settled = all(time.time() - status.st_ctime > SETTLED_S for status in statuses)
    return is_settled and sum(status.st_size for status in statuses) >= SMALLEST_KEPT_BYTES


def _read_kept(file: Path) -> TensorDigests:
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=TensorDigests)
    except (OSError, msgspec.DecodeError):
        return {}


def _keep(file: Path, digests: TensorDigests) -> None:
    """Several workers may do this at once. If it fails, the next start only takes longer."""
    with contextlib.suppress(OSError):
        make_private_folder(file.parent)
        with NamedTemporaryFile(dir=file.parent, delete=False) as written:
            written.write(msgspec.msgpack.encode(digests))
        Path(written.name).replace(file)
        for old in sorted(file.parent.iterdir(), key=lambda other: other.stat().st_mtime)[:-KEPT_CHECKPOINTS]:
            old.unlink()
