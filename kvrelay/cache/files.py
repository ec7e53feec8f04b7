"""The disk cache's files, one for each block or snapshot. docs/caching.md describes the format."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kvrelay.cache.keys import StoredForm
from kvrelay.cache.private import make_private_folder, open_private, restrict
from kvrelay.errors import SetupError
from kvrelay.kernels.libc import libc
from kvrelay.kernels.memory import HUGE_PAGE_BYTES, huge_page_bytes

BlockBytes = NDArray[np.uint8]

MAGIC = b"KVRELAYB"
VERSIONS: dict[StoredForm, int] = {"kv": 1, "hidden": 1, "full": 2, "window": 2, "snapshot": 2}
"""A file has the version of the format that introduced its form. Its header numbers the forms in this order."""
FORMS = tuple(VERSIONS)
HEADER = struct.Struct("<8sHH32sQI8x")
NAME = re.compile(rf"([0-9a-f]{{64}})-([0-9a-f]{{64}})\.({'|'.join(FORMS)})")
DISK_BLOCK_BYTES = 4096
RESERVE_BYTES, RESERVE_SHARE = 1 << 30, 1 / 8
"""The cache leaves the smaller of these free on its disk, for contexts and for other programs."""


class BlockLabel(NamedTuple):
    """Identifies a block in a tier. `parent` is the previous block, or the one whose end state this is."""

    key: bytes
    parent: bytes
    form: StoredForm


def size_on_disk(content_bytes: int) -> int:
    return -(-(HEADER.size + content_bytes) // DISK_BLOCK_BYTES) * DISK_BLOCK_BYTES


def aligned_bytes(size: int) -> BlockBytes:
    """Return memory for direct reads. They need it aligned, and on huge pages a disk fills it in far fewer parts."""
    return huge_page_bytes(size + -size % HUGE_PAGE_BYTES).numpy()


class BlockFiles:
    """One worker's cache folder, which it locks. Every method blocks, and `read` and `write` may raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            make_private_folder(folder)
            self._lock = open(folder / "lock", "w", opener=open_private)  # noqa: SIM115
        except OSError as error:
            raise SetupError(f"cannot keep a disk cache in {folder}: {error.strerror}; change --state-dir") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            raise SetupError(f"another worker is using {folder}; give each server its own --state-dir") from error
        restrict(folder)
        restrict(folder / "lock")
        self._direct_flag = getattr(os, "O_DIRECT", 0)

    def close(self) -> None:
        self._lock.close()

    def scan(self) -> Iterator[tuple[float, BlockLabel, int]]:
        """Yield each block's last use, label and size without reading it. Delete any half-written file."""
        _remove(self.folder / "partial")
        for path in self.folder.glob("??/*"):
            restrict(path)
            if match := NAME.fullmatch(path.name):
                label = BlockLabel(bytes.fromhex(match[1]), bytes.fromhex(match[2]), cast(StoredForm, match[3]))
                with contextlib.suppress(OSError):
                    status = path.stat()
                    yield status.st_mtime, label, status.st_size - HEADER.size

    def spare_bytes(self) -> int:
        """Return the disk's free space beyond the reserve. It is negative if the cache should give some back."""
        usage = shutil.disk_usage(self.folder)
        return usage.free - min(RESERVE_BYTES, int(usage.total * RESERVE_SHARE))

    def write(self, label: BlockLabel, content: BlockBytes) -> None:
        """Write a block without fsync. After a power cut, the checksum shows which files are incomplete."""
        path = self._path(label)
        partial = self.folder / "partial"
        try:
            make_private_folder(path.parent)
            if self.spare_bytes() < size_on_disk(len(content)):
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            with open(partial, "wb", opener=open_private) as file:
                file.write(_header(label, content))
                file.write(content.data)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def is_cold(self, label: BlockLabel) -> bool:
        """Return whether the page cache lacks the file's first page. Asking with a read would start to fetch it."""
        with self._path(label).open("rb", buffering=0) as file:
            address, resident = libc.mmap(0, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0), ctypes.c_ubyte()
        libc.mincore(address, 1, ctypes.byref(resident))
        libc.munmap(address, 1)
        return not resident.value & 1

    def read(self, label: BlockLabel, size: int, buffer: BlockBytes, direct: bool = False) -> BlockBytes:
        """Return the block as a view of `buffer`, which has `size_on_disk(size)` bytes and starts at a page.

        A `direct` read bypasses the page cache. From a fast disk it is several times as quick as one that fills it.
        """
        flag = self._direct_flag if direct else 0
        try:
            descriptor = os.open(self._name(label), os.O_RDONLY | flag)
            try:
                count = os.readv(descriptor, [buffer.data])
            finally:
                os.close(descriptor)
        except OSError as error:
            if not (flag and error.errno == errno.EINVAL):
                raise
            self._direct_flag = 0  # The file system has no direct reads, or none at this alignment.
            return self.read(label, size, buffer)
        content = buffer[HEADER.size : HEADER.size + size]
        if count != HEADER.size + size or buffer[: HEADER.size].tobytes() != _header(label, content):
            raise OSError(f"{self._path(label)} is damaged, or of another version")
        return content

    def is_intact(self, label: BlockLabel) -> bool:
        try:
            size = max(0, self._path(label).stat().st_size - HEADER.size)
            self.read(label, size, np.empty(size_on_disk(size), np.uint8))
        except OSError:
            return False
        return True

    def touch(self, label: BlockLabel) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(label))

    def delete(self, label: BlockLabel) -> None:
        _remove(self._path(label))

    def _path(self, label: BlockLabel) -> Path:
        return Path(self._name(label))

    def _name(self, label: BlockLabel) -> str:
        key = label.key.hex()
        return f"{self.folder}/{key[:2]}/{key}-{label.parent.hex()}.{label.form}"


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _header(label: BlockLabel, content: BlockBytes) -> bytes:
    from zlib_ng.zlib_ng import crc32  # The standard library's is slower than a fast disk.

    version, form = VERSIONS[label.form], FORMS.index(label.form)
    return HEADER.pack(MAGIC, version, form, label.key, len(content), crc32(content.data))
