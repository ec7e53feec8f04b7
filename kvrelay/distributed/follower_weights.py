"""The versions of the weights and the LoRA adapters that a follower has loaded, each as this rank's shard."""

import asyncio
import tempfile
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.distributed.messages import LoadVersion
from kvrelay.errors import ModelError
from kvrelay.models.decoder import Decoder
from kvrelay.models.lora.adapter import read_adapter
from kvrelay.models.lora.files import is_adapter
from kvrelay.models.reading import Reading
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer

Action = Callable[[], object]


class FollowerWeights:
    def __init__(self, checkpoint_transfer: CheckpointTransfer, between_steps: Callable[[Action], object]) -> None:
        self.versions: dict[str, Decoder] = {}
        """Once steps have begun, only the compute thread changes this."""
        self._checkpoint_transfer = checkpoint_transfer
        self._between_steps = between_steps
        self._loading = ThreadPoolExecutor(1, "loading")
        self._wanted: set[str] = set()

    def load(self, command: LoadVersion) -> Coroutine[Any, Any, None]:
        """This is no coroutine itself, so that an `unload` that follows at once still cancels the load."""
        self._wanted.add(command.version)
        return self._load(command)

    def unload(self, version: str) -> None:
        self._wanted.discard(version)
        loaded = self._latest.adapters if is_adapter(version) else self.versions
        self._between_steps(partial(loaded.pop, version, None))

    def close(self) -> None:
        self._loading.shutdown(wait=False)

    @property
    def _latest(self) -> Decoder:
        return [*self.versions.values()][-1]

    async def _load(self, command: LoadVersion) -> None:
        async def read(folder: Path) -> Action | None:
            return await asyncio.wrap_future(self._loading.submit(self._read, command, folder))

        install = await read(Path(command.folder)) if Path(command.folder).is_dir() else None
        if install is None:
            with tempfile.TemporaryDirectory(prefix="kvrelay-weights-", ignore_cleanup_errors=True) as folder:
                await self._checkpoint_transfer.fetch(command.manifest, Path(folder))
                install = await read(Path(folder))
        if install is None:
            raise ModelError("the weights did not arrive as they were sent")
        if command.version in self._wanted:
            self._between_steps(install)

    def _read(self, command: LoadVersion, folder: Path) -> Action | None:
        """Return the action that puts the folder's weights in service, or None if they are another version."""
        model = self._latest
        if is_adapter(command.version):
            version, adapter = read_adapter(folder, model)
            return partial(model.adapters.update, {version: adapter}) if version == command.version else None
        updated = model.with_weights(folder, reading=Reading(known_versions={command.copy_id: command.version}))
        if updated.fingerprint.weights != command.version:
            return None
        return partial(self.versions.update, {command.version: updated})
