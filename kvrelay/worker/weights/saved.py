"""Keeps the weight update that a service was serving when it ended, because it may be the only copy."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from kvrelay.cache.private import make_private_folder
from kvrelay.protocol.messages import WorkerInfo, short_version

KEPT_PER_MODEL = 3
UPDATE_FOLDER_NAME = re.compile(r"[0-9a-f]{16}-(?P<version>[0-9a-f]{64})")


class SavedUpdates:
    """The checkpoints in `updates/`. Each is named for its service's first version and for its own version."""

    def __init__(self, state: Path) -> None:
        self.folder = state / "updates"

    def of_model(self, first_version: str) -> list[Path]:
        """Return the updates of services that started on `first_version`, latest first."""
        found = []
        for path in self.folder.glob(f"{short_version(first_version)}-*"):
            with contextlib.suppress(FileNotFoundError):
                if UPDATE_FOLDER_NAME.fullmatch(path.name):
                    found.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(found, reverse=True)]

    def by_version(self) -> dict[str, Path]:
        return {
            match["version"]: path
            for path in self.folder.glob("*")
            if (match := UPDATE_FOLDER_NAME.fullmatch(path.name))
        }

    def save(self, first_version: str, version: str, checkpoint: Path) -> None:
        """Move a checkpoint here. It replaces any other copy of that version, which may have been damaged since."""
        make_private_folder(self.folder)
        target = self.folder / f"{short_version(first_version)}-{version}"
        shutil.rmtree(target, ignore_errors=True)
        checkpoint.rename(target)
        os.utime(target)
        for old in self.of_model(first_version)[KEPT_PER_MODEL:]:
            shutil.rmtree(old, ignore_errors=True)


def describe_saved_update(workers: Sequence[WorkerInfo]) -> list[str]:
    """Return the start-up lines that tell a user how to restore the update and the adapters of an earlier service."""
    lines = []
    if worker := next((worker for worker in workers if worker.saved_update), None):
        command = f"kvrelay update-weights {shlex.quote(str(worker.saved_update))}"
        lines.append("This serves the model's own weights. An update was in force when an earlier service ended")
        lines.append(f"To restore the update, run this on {worker.peer.host}: {command}")
    if worker := next((worker for worker in workers if worker.saved_adapters), None):
        lines.append(f"An earlier service ended with LoRA adapters. To restore them, run this on {worker.peer.host}:")
        lines += [shlex.join(["kvrelay", "lora", "load", *adapter]) for adapter in worker.saved_adapters.items()]
    return lines
