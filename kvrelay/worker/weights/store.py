"""The checkpoints and adapters that a worker has received. It keeps them on disk for its peers and its own restart."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec

from kvrelay.cache.private import make_private_folder, open_private, restrict, restrict_state_folder
from kvrelay.protocol.adapters import NO_ADAPTERS, AdapterRelease
from kvrelay.protocol.messages import WeightsRelease
from kvrelay.worker.weights.saved import SavedUpdates
from kvrelay.worker.weights.saved_adapters import SavedAdapters

log = logging.getLogger(__name__)

Release = TypeVar("Release", WeightsRelease, AdapterRelease)

INCOMING = "incoming-"
STORE_FOLDER_NAME = re.compile(r"[0-9a-f]{16}-(prefill|decode)-\d+")
"""Only folders with such a name are cleaned up. Anything else in `weights/` may be the user's."""


class CheckpointStore:
    """One worker's checkpoints during one service, which the secret identifies. Its folder is made on first use.

    When the service ends, the current update moves to `SavedUpdates`, and the adapters to `SavedAdapters`. After a
    crash, the next worker that starts on this state folder moves them.
    """

    def __init__(self, state: Path, secret: bytes, worker: str, first_version: str, first_folder: Path) -> None:
        restrict_state_folder(state)
        service = sha256(b"weights" + secret).hexdigest()[:16]
        self._root = state / "weights" / f"{service}-{worker}"
        self._first_version = first_version
        self._state = state
        self._saved = SavedUpdates(state)
        self._saved_adapters = SavedAdapters(state, first_version)
        self._restored: set[Path] = set()
        """Saved updates and adapters that this service has served. They are deleted once they are replaced."""
        self._lock: int | None = None
        self._clean_up_abandoned(service)
        self.folders = self._saved.by_version() | self._saved_adapters.by_version() | {first_version: first_folder}
        self.saved_update = next(map(str, self._saved.of_model(first_version)), None)
        """The folder of the latest update that an earlier service on this model ended with."""
        self.saved_adapters = self._saved_adapters.latest()
        self.release = WeightsRelease(0, first_version)
        self.adapters = NO_ADAPTERS
        self.current = {first_version}
        """The versions that the two releases name."""
        if self._root.is_dir():
            self._reopen()

    def new_folder(self) -> Path:
        self._open()
        return Path(tempfile.mkdtemp(prefix=INCOMING, dir=self._root))

    def add(self, version: str, incoming: Path) -> None:
        """Move `incoming` into the store. If the store already has the version, the caller must discard `incoming`."""
        for file in incoming.iterdir():
            restrict(file)
        folder = self._root / version
        if folder.exists() and self.folders.get(version) != folder:
            # Those files failed to load. They change places with the new ones, and are discarded instead.
            failed = folder.rename(self.new_folder())
            incoming.rename(folder)
            failed.rename(incoming)
        self.folders[version] = folder if folder.exists() else incoming.rename(folder)

    def remove(self, version: str) -> Path | None:
        """Stop listing a version. If this service owns its files, move them to a folder for the caller to delete."""
        folders = {self.folders.pop(version), *(path for path in self._restored if path.name.endswith(version))}
        trash = None
        for folder in filter(self._owns, folders):
            with contextlib.suppress(OSError):
                trash = trash or self.new_folder()
                folder.rename(trash / folder.name)
        self._restored -= folders
        return trash

    def may_be_only_copy(self, version: str) -> bool:
        is_saved = self.folders[version].parent in (self._saved.folder, self._saved_adapters.folder)
        return is_saved or version in self.current

    def own_versions(self) -> list[str]:
        return [version for version, folder in self.folders.items() if self._owns(folder)]

    def record_release(self, release: WeightsRelease, adapters: AdapterRelease = NO_ADAPTERS) -> None:
        self._set_releases(release, adapters)
        try:
            self._open()
            _replace(self._root / "first", self._first_version.encode())
            _replace(self._root / "release", msgspec.json.encode(release))
            _replace(self._root / "adapters", msgspec.json.encode(adapters))
        except OSError as error:
            log.warning("After a restart, only its peers can tell this worker which weights are current: %s", error)

    def erase(self) -> None:
        """Delete the store as the service ends, but save the current update and adapters."""
        self.folders = {version: folder for version, folder in self.folders.items() if folder.parent != self._root}
        if self._root.is_dir():
            with _locked(self._root.parent, fcntl.LOCK_EX):
                self._save_and_delete(self._root, self.release, self.adapters, self._first_version)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _owns(self, folder: Path) -> bool:
        return folder.parent == self._root or folder in self._restored

    def _set_releases(self, release: WeightsRelease, adapters: AdapterRelease) -> None:
        self.release, self.adapters = release, adapters
        self.current = {release.version, *adapters.versions}
        saved = [*self._saved.of_model(self._first_version), *self._saved_adapters.by_version().values()]
        # An adapter from the settings is not saved again, so it must not take the place of a saved one.
        served = (release.version, *adapters.for_next_service().versions)
        self._restored.update(path for path in saved if path.name.endswith(served))

    def _open(self) -> None:
        if self._lock is None or not self._root.is_dir():
            self.close()
            make_private_folder(self._root)
            self._lock = os.open(self._root, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def _reopen(self) -> None:
        self._open()
        for entry in self._root.iterdir():
            if entry.name.startswith(INCOMING):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.is_dir():
                self.folders[entry.name] = entry
        self._set_releases(_read(self._root / "release", self.release), _read(self._root / "adapters", NO_ADAPTERS))

    def _clean_up_abandoned(self, service: str) -> None:
        # Workers that start together take turns, so that each sees what the others have saved.
        with contextlib.suppress(OSError), _locked(self._root.parent, fcntl.LOCK_EX):
            for other in self._root.parent.iterdir():
                if STORE_FOLDER_NAME.fullmatch(other.name) and not other.name.startswith(service):
                    with contextlib.suppress(OSError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        first_file = other / "first"
                        first_version = first_file.read_text() if first_file.exists() else self._first_version
                        release = _read(other / "release", WeightsRelease(0, first_version))
                        self._save_and_delete(other, release, _read(other / "adapters", NO_ADAPTERS), first_version)

    def _save_and_delete(
        self, root: Path, release: WeightsRelease, adapters: AdapterRelease, first_version: str
    ) -> None:
        """If saving fails, this raises OSError and deletes nothing."""
        if release.version != first_version and (root / release.version).is_dir():
            self._saved.save(first_version, release.version, root / release.version)
        SavedAdapters(self._state, first_version).save(adapters.for_next_service().adapters, root)
        shutil.rmtree(root, ignore_errors=True)


def _read(file: Path, default: Release) -> Release:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=type(default))
    return default


def _replace(file: Path, content: bytes) -> None:
    with open(partial := file.with_suffix(".new"), "wb", opener=open_private) as opened:
        opened.write(content)
    partial.rename(file)


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
