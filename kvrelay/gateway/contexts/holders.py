"""The workers that may hold contexts' KV cache, across every service that uses one state folder.

Each is an empty file that its gateways touch. Unlike a row, that needs no lock and no sync to refresh.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from kvrelay.cache.private import FILE_MODE, make_private_folder

IN_MEMORY = "memory-"
DISK_ABSENCE_S = 90 * 86_400
"""A disk cache that comes back within this time is told of the deletions that it missed."""
MEMORY_ABSENCE_S = 3600


def holder_name(worker: str, boot_id: str, has_disk_cache: bool) -> str:
    """A disk cache outlasts its process, and one worker at a time locks it, so it goes by the worker's name."""
    return worker if has_disk_cache else f"{IN_MEMORY}{boot_id}"


class HolderRegistry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def refresh(self, names: Iterable[str]) -> None:
        with contextlib.suppress(OSError):  # On a full disk, contexts can still be read.
            make_private_folder(self._folder)
            for name in names:
                (self._folder / name).touch(FILE_MODE)

    def absences_s(self) -> dict[str, float]:
        """Return the time since each holder was last refreshed. Those that have gone for good are removed."""
        absences = {}
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                absence_s = time.time() - path.stat().st_mtime
                if absence_s > (MEMORY_ABSENCE_S if path.name.startswith(IN_MEMORY) else DISK_ABSENCE_S):
                    path.unlink()
                else:
                    absences[path.name] = absence_s
        return absences
