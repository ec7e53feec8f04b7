"""Tracks holders: the workers that may have contexts' KV cache, in every service that uses one state folder.

A holder is an empty file that its gateways touch. Unlike a database row, a file needs no lock or sync to refresh.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from kvrelay.cache.private import FILE_MODE, make_private_folder

IN_MEMORY = "memory-"
MAX_DISK_ABSENCE_S = 90 * 86_400
"""A disk cache that comes back within this time is told of the deletions that it missed."""
MAX_MEMORY_ABSENCE_S = 3600


class HolderRegistry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def refresh(self, names: Iterable[str]) -> None:
        with contextlib.suppress(OSError):  # On a full disk, contexts can still be read.
            make_private_folder(self._folder)
            for name in names:
                (self._folder / name).touch(FILE_MODE)

    def ages_s(self) -> dict[str, float]:
        """Return the time since each holder was last refreshed, and remove the holders that have been away too long."""
        ages = {}
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                age_s = time.time() - path.stat().st_mtime
                if age_s > (MAX_MEMORY_ABSENCE_S if path.name.startswith(IN_MEMORY) else MAX_DISK_ABSENCE_S):
                    path.unlink()
                else:
                    ages[path.name] = age_s
        return ages
