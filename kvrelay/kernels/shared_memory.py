"""Host memory that the processes of one user can share. It needs Linux.

The memory is a memfd, so it is not limited by the size of /dev/shm, and it is freed when its last user exits, however
that happens. Another process opens it through /proc, which the kernel allows only to the same user.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import socket
import sys
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from kvrelay.kernels.libc import libc
from kvrelay.kernels.memory import HUGE_PAGE_BYTES

CAN_SHARE = sys.platform == "linux" and hasattr(libc, "memfd_create")
LOCK_WAIT_S, LOCK_POLL_S = 10.0, 0.002
MAP_FIXED, MAP_NORESERVE, MADV_COLLAPSE, MFD_CLOEXEC = 0x10, 0x4000, 25, 1

Access = Literal["read", "write", "copy-on-write"]


class SharedMemory:
    """A mapped memfd. It stays mapped while this object or any view of `bytes` lives."""

    def __init__(self, name: str, descriptor: int, access: Access) -> None:
        """Writes to a `copy-on-write` mapping reach no other process. A `read` mapping keeps no descriptor."""
        self.name = name
        size = os.fstat(descriptor).st_size
        with contextlib.ExitStack() as cleanup:
            if access != "read":
                self.descriptor = os.dup(descriptor)
                cleanup.callback(os.close, self.descriptor)
            reserved = _map(0, size + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            cleanup.callback(libc.munmap, reserved, size + HUGE_PAGE_BYTES)
            flags = MAP_FIXED | (mmap.MAP_PRIVATE | MAP_NORESERVE if access == "copy-on-write" else mmap.MAP_SHARED)
            protection = mmap.PROT_READ if access == "read" else mmap.PROT_READ | mmap.PROT_WRITE
            aligned = reserved + -reserved % HUGE_PAGE_BYTES  # Only an aligned mapping gets huge pages.
            self._address = _map(aligned, size, protection, flags, descriptor)
            buffer = (ctypes.c_char * size).from_address(self._address)
            weakref.finalize(buffer, cleanup.pop_all().close).atexit = False
        libc.madvise(self._address, size, mmap.MADV_HUGEPAGE)
        libc.madvise(self._address, size, mmap.MADV_DONTDUMP)  # A core dump would fill in every unused page.
        self.bytes: Tensor = torch.frombuffer(buffer, dtype=torch.uint8)

    @classmethod
    def create(cls, name: str, size: int, access: Access = "write") -> Self:
        """Make `size` zeroed bytes. The system commits their memory when it is first written."""
        # Many builds of Python lack os.memfd_create, because they were made with an old C library.
        if (descriptor := libc.memfd_create(name.encode(), MFD_CLOEXEC)) == -1:
            raise OSError(ctypes.get_errno(), f"cannot create shared memory: {os.strerror(ctypes.get_errno())}")
        with open(descriptor, "r+b", buffering=0) as file:  # noqa: PTH123
            os.fchmod(descriptor, 0o600)
            file.truncate(size)
            return cls(name, descriptor, access)

    @classmethod
    def open(cls, name: str, pid: int, descriptor: int, access: Access) -> Self:
        """Map memory that another process has open. Raise OSError unless it has this name and is this user's."""
        path = Path(f"/proc/{pid}/fd/{descriptor}")
        if not _is_named(path, name):
            raise OSError(f"{path} is another file, so the process is in another container or has ended")
        with path.open("r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or not _is_named(Path(f"/proc/self/fd/{file.fileno()}"), name):
                raise OSError(f"{path} belongs to another user")
            return cls(name, file.fileno(), access)

    @classmethod
    def find_or_create(cls, name: str, size: int, access: Access) -> Self:
        """Map the memory of this name that other processes have and this one has not, or else make it."""
        with host_lock(name):
            own = {inode for _, _, inode in _holders(name, str(os.getpid()))}
            for pid, descriptor, inode in _holders(name, "[0-9]*"):
                with contextlib.suppress(OSError):
                    if inode not in own:
                        return cls.open(name, pid, descriptor, access)
            return cls.create(name, size, access)

    def commit(self, start: int, end: int) -> None:
        """Give a range that nobody has written its memory now, in huge pages where Linux can."""
        for offset in range(start + -start % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            os.pwrite(self.descriptor, b"\0", offset)  # Linux makes no huge page from a range that is all holes.
        first = start - start % HUGE_PAGE_BYTES
        last = min(end + -end % HUGE_PAGE_BYTES, len(self.bytes))
        # From Linux 6.1 on, this works even though huge pages for shared memory are off by default.
        libc.madvise(self._address + first, last - first, MADV_COLLAPSE)

    def write(self, start: int, content: Tensor) -> None:
        """Write bytes for every process to see, whatever the mapping's access."""
        view = content.numpy().data
        while view:
            written = os.pwrite(self.descriptor, view, start)
            view, start = view[written:], start + written


@contextlib.contextmanager
def host_lock(name: str) -> Iterator[None]:
    """Hold a lock among this host's processes, or raise TimeoutError. A process that dies gives the lock up."""
    deadline = time.monotonic() + LOCK_WAIT_S
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process has held the lock {name} for {LOCK_WAIT_S:g} s") from None
                time.sleep(LOCK_POLL_S)
        yield


def charged_bytes(resident: int) -> int:
    """Return the memory that this process answers for, given its resident size.

    Shared memory counts in equal parts against the processes that have it open, so a peer's pool counts for nothing.
    """
    if mapped := re.search(r"RssShmem:\s*(\d+) kB", Path("/proc/self/status").read_text()):
        resident -= int(mapped[1]) << 10
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if name := re.fullmatch(r"/memfd:(kvrelay-\S+) \(deleted\)", str(path.readlink())):
                status = path.stat()
                holders = sum(inode == status.st_ino for _, _, inode in _holders(name[1], "[0-9]*"))
                resident += status.st_blocks * 512 // max(holders, 1)
    return resident


def _holders(name: str, pids: str) -> Iterator[tuple[int, int, int]]:
    """Yield the process, descriptor and inode of each open memfd of this name."""
    for process in Path("/proc").glob(pids):
        with contextlib.suppress(OSError):  # The process may end meanwhile, or be another user's.
            for path in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if _is_named(path, name):
                        yield int(process.name), int(path.name), path.stat().st_ino


def _is_named(path: Path, name: str) -> bool:
    return str(path.readlink()) == f"/memfd:{name} (deleted)"


def _map(address: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped
