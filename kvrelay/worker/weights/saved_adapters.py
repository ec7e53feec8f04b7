"""Keeps the LoRA adapters that a service had when it ended, as saved.py keeps its weight update."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvrelay.cache.private import make_private_folder, open_private
from kvrelay.models.lora.files import VERSION_PREFIX
from kvrelay.protocol.adapters import NamedAdapter
from kvrelay.protocol.messages import short_version

KEPT_SERVICES = 3


class SavedAdapters:
    """One model's folder in `adapters/`. It has peft's folder for each version, and a list of the names they had."""

    def __init__(self, state: Path, first_version: str) -> None:
        self.folder = state / "adapters" / short_version(first_version)
        self._names = self.folder / "names.json"

    def by_version(self) -> dict[str, Path]:
        return {path.name: path for path in self.folder.glob(f"{VERSION_PREFIX}*")}

    def latest(self) -> dict[str, str]:
        """Return the folders, by name, of the last service that ended with any adapters."""
        folders, adapters = self.by_version(), next(iter(self._of_services()), [])
        return {adapter.name: str(folders[adapter.version]) for adapter in adapters if adapter.version in folders}

    def save(self, adapters: Sequence[NamedAdapter], store: Path) -> None:
        """Move the adapters' folders here from a worker's store. Those of all but the latest services are deleted."""
        if not adapters:
            return
        for folder in (self.folder.parent, self.folder):
            make_private_folder(folder)
        for adapter in adapters:
            if (source := store / adapter.version).is_dir():
                shutil.rmtree(self.folder / adapter.version, ignore_errors=True)
                source.rename(self.folder / adapter.version)
        # Each worker on this host saves the same list, which must count as one service.
        kept = [list(adapters), *(other for other in self._of_services() if other != list(adapters))][:KEPT_SERVICES]
        with open(self._names, "wb", opener=open_private) as file:
            file.write(msgspec.json.encode(kept))
        for version, folder in self.by_version().items():
            if not any(adapter.version == version for service in kept for adapter in service):
                shutil.rmtree(folder, ignore_errors=True)

    def _of_services(self) -> list[list[NamedAdapter]]:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._names.read_bytes(), type=list[list[NamedAdapter]])
        return []
