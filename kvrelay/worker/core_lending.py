"""Lends an idle worker's cores to the busy workers on its host.

Each core has a byte on a board in shared memory, which only its owner writes. Before each step, and between the layers
of a prefill, a busy worker reads the board and runs on its own cores and its share of the idle ones. An owner never
waits or asks for its cores: it marks them busy, and the borrower leaves at its next look.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from kvrelay.kernels.shared_memory import SharedMemory
from kvrelay.kernels.threads import use_threads
from kvrelay.worker.cores import pin
from kvrelay.worker.resources import ResourceShare

MAX_CORES = 8192
NO_OWNER, IDLE, BUSY, FIRST_BUSY = range(4)
"""A busy worker marks its first core FIRST_BUSY, so that the board also tells how many workers are busy."""


def borrowed_cores(board: bytes, first_core: int) -> list[int]:
    """Return the idle cores that the busy owner of `first_core` may use. They are dealt to the busy workers in turn."""
    idle = [core for core, state in enumerate(board.rstrip(b"\0")) if state == IDLE]
    return idle[board.count(FIRST_BUSY, 0, first_core) :: max(1, board.count(FIRST_BUSY))]


class CoreLender:
    """This is the `Cores` of engine/cores.py. A worker counts as busy from its start until `finish_start`."""

    def __init__(self, board: memoryview, share: ResourceShare) -> None:
        self._board = board
        self._share = share
        self._seen_board = b""
        self._borrowed: Sequence[int] = []
        self._lock = threading.Lock()
        self._tasks = 0
        self._count_tasks(1)

    @classmethod
    def on_host(cls, group: str, share: ResourceShare) -> Self:
        """The workers that give the same `group` lend to each other."""
        return cls(SharedMemory.find_or_create(f"kvrelay-cores-{group}", MAX_CORES, "write").bytes.numpy().data, share)

    def finish_start(self) -> None:
        self._count_tasks(-1)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._count_tasks(1)
        try:
            yield
        finally:
            self._count_tasks(-1)

    def adjust(self) -> float:
        own = self._share.cores
        if (board := self._board.tobytes()) != self._seen_board:
            self._seen_board = board
            if (borrowed := borrowed_cores(board, own[0])) != self._borrowed:
                self._borrowed = borrowed
                if self._share.pinned:
                    pin([*own, *borrowed])
                use_threads(len(own) + len(borrowed))
        return 1 + len(self._borrowed) / len(own)

    def _count_tasks(self, change: int) -> None:
        with self._lock:
            self._tasks += change
            first, *others = self._share.cores
            self._board[first] = FIRST_BUSY if self._tasks else IDLE
            for core in others:
                self._board[core] = BUSY if self._tasks else IDLE
