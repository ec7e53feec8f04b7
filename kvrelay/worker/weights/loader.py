"""Receives new versions of the weights, loads them while the worker keeps stepping, and drops the unneeded ones."""

import asyncio
import logging
import shutil
import time
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import LoadVersion, UnloadVersion
from kvrelay.engine.engine import Engine
from kvrelay.errors import LinkError, ModelError, SetupError
from kvrelay.models.checkpoint import shard_path, write_index
from kvrelay.models.model import Model
from kvrelay.models.quantization.footprint import loaded_bytes
from kvrelay.models.update_validation import validate_new_weights
from kvrelay.protocol import messages
from kvrelay.protocol.messages import CheckpointChunk, QueryResult, WeightsRelease, WeightVersions, short_version
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.wire import CheckpointManifest
from kvrelay.worker.weights.store import CheckpointStore

log = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_LOADED_VERSIONS = 2
"""An update therefore waits until all requests on the version before the current one have ended."""
ROOM_TIMEOUT_S = 1800.0
LINGER_S = 20.0
"""How long a disconnected gateway's versions are kept. This may be the only worker that can resume its requests."""
RELIST_S = 90.0
"""How long files that failed to load stay unlisted. It exceeds a gateway's longest wait between two tries."""


class WeightLoader:
    def __init__(
        self,
        engine: Engine,
        store: CheckpointStore,
        checkpoint_transfer: CheckpointTransfer,
        followers: Followers,
        compute: ThreadPoolExecutor,
        loading: ThreadPoolExecutor,
        spare_bytes: Callable[[], int] | None,
    ) -> None:
        """`spare_bytes` returns the memory that another version may take."""
        self.on_change: Callable[[], None] = lambda: None
        self.saved_update = store.saved_update
        self._engine = engine
        self._store = store
        self._checkpoint_transfer = checkpoint_transfer
        self._followers = followers
        self._compute = compute
        self._loading = loading
        self._spare_bytes = spare_bytes
        self._needs: dict[object, Collection[str]] = {}
        self._uploads: dict[str, Path] = {}
        self._fetching = asyncio.Lock()
        self._room = asyncio.Condition()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._needs[store] = store.own_versions()
        self.expire_later(store)
        engine.on_job_freed = self._retry_dropping

    @property
    def weight_versions(self) -> WeightVersions:
        return WeightVersions(self._store.release, tuple(self._engine.executor.versions), tuple(self._store.folders))

    def retain(self, holder: object, versions: Collection[str], release: WeightsRelease | None = None) -> None:
        """Set the versions that `holder` needs. A holder is a gateway's connection, an upload or the store."""
        if release and release.supersedes(self._store.release):
            self._store.record_release(release)
            self.on_change()
        self._needs = {who: needed for who, needed in (self._needs | {holder: versions}).items() if needed}
        self._spawn(self._drop_unneeded())

    def expire_later(self, holder: object) -> None:
        """Release the versions that `holder` retains, after LINGER_S."""

        async def expire() -> None:
            await asyncio.sleep(LINGER_S)
            self.retain(holder, ())

        self._spawn(expire())

    def forget_upload(self, upload: str) -> None:
        self._discard(self._uploads.pop(upload, None))
        self.retain(upload, ())

    async def handle(self, command: messages.WeightsQuery) -> QueryResult:
        query = command.query
        try:
            match command:
                case messages.PutWeights(_, upload, chunk):
                    await self._append_chunk(upload, chunk)
                case messages.LoadUpload(_, upload):
                    return QueryResult(query, version=await self._load_upload(upload))
                case messages.LendWeights(_, version):
                    return QueryResult(query, manifest=self._lend(version))
                case messages.FetchWeights(_, manifest):
                    return QueryResult(query, transfer=await self._fetch(manifest))
                case messages.LoadWeights(_, version):
                    await self._load_stored(version)
                case messages.EraseWeights():
                    await asyncio.to_thread(self._store.erase)
                    self.on_change()
        except ModelError as error:
            return QueryResult(query, problem=str(error), refused=True)
        except (SetupError, LinkError, OSError) as error:
            return QueryResult(query, problem=str(error))
        except Exception as error:  # The old weights keep serving, and the gateway is waiting for a reply.
            log.exception("Could not take in new weights")
            return QueryResult(query, problem=repr(error))
        return QueryResult(query)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._checkpoint_transfer.close()
        self._store.close()
        self._loading.shutdown(wait=False)

    async def _append_chunk(self, upload: str, chunk: CheckpointChunk) -> None:
        if upload not in self._uploads:
            self._uploads[upload] = self._store.new_folder()
        await asyncio.to_thread(_append, self._uploads[upload], chunk)

    async def _load_upload(self, upload: str) -> str:
        folder = self._uploads[upload]
        try:
            await self._off_loop(partial(write_index, folder))
            await self._off_loop(partial(validate_new_weights, self._engine.model, folder))
            async with self._room_for(None):
                model = await self._read(folder)
                version = model.fingerprint.weights
                self._needs[upload] = [version]
                self._store.add(version, folder)
                await self._adopt(model)
        except ModelError as error:  # The folder is internal, so its path is left out of the message.
            message = str(error).replace(f"{folder}/", "").replace(f" in {folder}", "")
            raise ModelError(message.replace(str(folder), "the checkpoint")) from error
        return version

    def _lend(self, version: str) -> CheckpointManifest:
        try:
            return self._checkpoint_transfer.publish(version, self._folder_of(version))
        except (ModelError, OSError):
            self._quarantine(version)
            raise

    async def _fetch(self, manifest: CheckpointManifest) -> messages.WeightTransferStats | None:
        async with self._fetching:
            if manifest.name in self._store.folders:
                return None
            folder = self._store.new_folder()
            began_at = time.monotonic()
            try:
                transport = await self._checkpoint_transfer.fetch(manifest, folder)
                self._store.add(manifest.name, folder)
            finally:
                self._discard(folder)
            self.on_change()
            self._spawn(self._drop_unneeded())
            return messages.WeightTransferStats(transport, sum(manifest.sizes) / (time.monotonic() - began_at))

    async def _load_stored(self, version: str) -> None:
        others = {other for upload in self._uploads for other in self._needs.get(upload, ())} - {version}
        if others - {self._store.release.version} and version != self._store.release.version:
            raise SetupError("another update is under way")  # The two could otherwise wait for each other.
        async with self._room_for(version):
            if version in self._engine.executor.versions:
                return
            folder = self._folder_of(version)
            try:
                if (model := await self._read(folder)).fingerprint.weights != version:
                    raise ModelError(f"the weights in {folder} are not those of version {short_version(version)}")
            except ModelError:
                self._quarantine(version)
                raise
            await self._adopt(model)

    @asynccontextmanager
    async def _room_for(self, version: str | None) -> AsyncIterator[None]:
        loaded = self._engine.executor.versions
        async with self._room:
            try:
                async with asyncio.timeout(ROOM_TIMEOUT_S):
                    await self._room.wait_for(lambda: len(loaded) < MAX_LOADED_VERSIONS or version in loaded)
            except TimeoutError:
                raise SetupError(f"requests were still running on earlier weights after {ROOM_TIMEOUT_S:g} s") from None
            try:
                yield
            finally:
                self._room.notify_all()
                self._spawn(self._drop_unneeded())

    async def _read(self, folder: Path) -> Model:
        model = self._engine.model
        if self._spare_bytes:
            size = await self._off_loop(partial(loaded_bytes, folder, model.kernels.dtype, model.quantization))
            needed = size // (1 + len(self._followers))
            spare = self._spare_bytes()
            if needed > spare:
                raise SetupError(
                    f"new weights take {needed >> 20} MiB beside the old, and it has {max(spare, 0) >> 20} MiB "
                    "to spare; serve with a lower --pool-tokens"
                )
        if model.loads_beside_steps:
            return await self._off_loop(partial(model.with_weights, folder))
        return await self._engine.between_steps(self._compute, partial(model.with_weights, folder))

    async def _adopt(self, model: Model) -> None:
        version = model.fingerprint.weights
        if version in self._engine.executor.versions:
            return
        try:
            if self._followers:
                await self._load_on_followers(version)
            await self._engine.add_version(model, self._compute)
        except BaseException:
            self._followers.broadcast(UnloadVersion(version))
            raise
        self.on_change()

    async def _load_on_followers(self, version: str) -> None:
        query = LoadVersion(self._followers.new_query(), version, str(self._folder_of(version)), self._lend(version))
        for rank, reply in enumerate(await asyncio.wrap_future(self._followers.call(query)), 1):
            if reply.problem:
                raise SetupError(f"rank {rank} did not load them: {reply.problem}")

    def _retry_dropping(self) -> None:
        """A job may outlive its request, and so keep weights that no gateway needs: in a step, or for a residual."""
        loaded = self._engine.executor.versions
        if len(loaded) > 1 and not all(map(self._is_needed, loaded)):
            self._spawn(self._drop_unneeded())

    async def _drop_unneeded(self) -> None:
        async with self._room:
            loaded = self._engine.executor.versions
            for version in self._engine.drop_versions(self._is_needed):
                self._followers.broadcast(UnloadVersion(version))
            for version in self._store.own_versions():
                if not (self._is_needed(version) or version in loaded):
                    self._remove_files(version)
            self._room.notify_all()
            self.on_change()

    def _is_needed(self, version: str) -> bool:
        return version == self._store.release.version or any(version in needed for needed in self._needs.values())

    def _folder_of(self, version: str) -> Path:
        if version not in self._store.folders:
            raise SetupError(f"it no longer has the files of version {short_version(version)}")
        return self._store.folders[version]

    def _quarantine(self, version: str) -> None:
        """Stop listing files that could not be read, so that they are fetched from a peer.

        The error may be transient, and the current version or a saved one may have no other copy. Those files stay on
        disk, and are listed again unless a peer's copy has replaced them.
        """
        if version not in self._store.folders:
            return
        if not self._store.may_be_only_copy(version):
            self._remove_files(version)
            return
        self._checkpoint_transfer.withdraw(version)
        folder = self._store.folders.pop(version)
        self.on_change()

        async def list_again() -> None:
            await asyncio.sleep(RELIST_S)
            if folder.exists():
                self._store.folders.setdefault(version, folder)
                await self._drop_unneeded()

        self._spawn(list_again())

    def _remove_files(self, version: str) -> None:
        self._checkpoint_transfer.withdraw(version)
        self._discard(self._store.remove(version))
        self.on_change()

    def _discard(self, folder: Path | None) -> None:
        if folder:
            self._spawn(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))

    async def _off_loop(self, action: Callable[[], Result]) -> Result:
        with self._engine.cores.busy():
            return await asyncio.wrap_future(self._loading.submit(action))

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _append(folder: Path, chunk: CheckpointChunk) -> None:
    if chunk.crc32 is not None and zlib.crc32(chunk.data) != chunk.crc32:
        raise ModelError(f"a piece of file {chunk.file} did not arrive as it was sent")
    if chunk.config is not None:
        (folder / "config.json").write_text(chunk.config, "utf-8")
    if chunk.data:
        with shard_path(folder, chunk.file).open("ab") as file:
            file.write(chunk.data)
