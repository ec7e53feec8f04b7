"""A worker's files of the weights that it was given, for its peers and for its own restart."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import tempfile
from hashlib import sha256
from pathlib import Path

import msgspec

from kvrelay.cache.private import restrict_state_folder
from kvrelay.cluster.messages import Release

log = logging.getLogger(__name__)

INCOMING = "incoming-"
SHELF = re.compile(r"[0-9a-f]{16}-(prefill|decode)-\d+")
"""Anything else beside it may be the user's."""


class Shelf:
    """It lasts as long as the service, which its secret tells from any other. It makes no folder until it needs one."""

    def __init__(self, state: Path, secret: bytes, worker: str, first_version: str, first_folder: Path) -> None:
        restrict_state_folder(state)
        service = sha256(b"weights" + secret).hexdigest()[:16]
        self._root = state / "weights" / f"{service}-{worker}"
        self._lock: int | None = None
        self.folders = {first_version: first_folder}
        self.release = Release(0, first_version)
        for other in self._root.parent.glob("*"):
            if SHELF.fullmatch(other.name) and not other.name.startswith(service):
                _remove_if_abandoned(other)
        if self._root.is_dir():
            self._reopen()

    def new_folder(self) -> Path:
        self._open()
        return Path(tempfile.mkdtemp(prefix=INCOMING, dir=self._root))

    def add(self, version: str, incoming: Path) -> Path:
        """Unless it has that version already, in which case the folder is left to its maker to discard."""
        folder = self._root / version
        self.folders[version] = folder if folder.exists() else incoming.rename(folder)
        return folder

    def take_off(self, version: str) -> Path | None:
        """The folder to delete, if it is the shelf's own."""
        if (folder := self.folders.pop(version)).parent == self._root:
            with contextlib.suppress(OSError):
                return folder.rename(self.new_folder())
        return None

    def own_versions(self) -> list[str]:
        return [version for version, folder in self.folders.items() if folder.parent == self._root]

    def note(self, release: Release) -> None:
        self.release = release
        try:
            self._open()
            (self._root / "release.new").write_bytes(msgspec.json.encode(release))
            (self._root / "release.new").rename(self._root / "release")
        except OSError as error:
            log.warning("After a restart, only its peers can tell this worker which weights are current: %s", error)

    def erase(self) -> None:
        self.folders = {version: folder for version, folder in self.folders.items() if folder.parent != self._root}
        shutil.rmtree(self._root, ignore_errors=True)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _open(self) -> None:
        self._root.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self._lock is None or not self._root.is_dir():
            self.close()
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(self._root, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def _reopen(self) -> None:
        self._open()
        for entry in self._root.iterdir():
            if entry.name.startswith(INCOMING):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.is_dir():
                self.folders[entry.name] = entry
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self.release = msgspec.json.decode((self._root / "release").read_bytes(), type=Release)


def _remove_if_abandoned(root: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(root, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(root)
