"""Receives new weights and adapters, loads them while the worker keeps stepping, and drops the unneeded ones."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import LoadVersion, UnloadVersion
from kvrelay.engine.engine import Engine
from kvrelay.errors import LinkError, ModelError, SetupError
from kvrelay.models.checkpoint import write_index
from kvrelay.models.lora.adapter import read_adapter
from kvrelay.models.lora.files import count_parameters, is_adapter
from kvrelay.models.quantization.footprint import loaded_bytes
from kvrelay.models.update_validation import validate_new_weights
from kvrelay.protocol import messages
from kvrelay.protocol.adapters import AdapterRelease
from kvrelay.protocol.messages import CheckpointChunk, QueryResult, WeightsRelease, WeightVersions, short_version
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.wire import CheckpointManifest
from kvrelay.worker.weights.adapters import drop_adapters, loaded_adapters
from kvrelay.worker.weights.store import CheckpointStore
from kvrelay.worker.weights.upload import append_chunk, without_folder

log = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_LOADED_VERSIONS = 2
"""An update therefore waits until all requests on the version before the current one have ended."""
ROOM_TIMEOUT_S = 1800.0
LINGER_S = 20.0
"""How long a disconnected gateway's versions are kept. This may be the only worker that can resume its requests."""
RELIST_S = 90.0
"""How long files that failed to load stay unlisted. It exceeds a gateway's longest wait between two tries."""


class Staged(NamedTuple):
    """Weights or an adapter that are in this rank's memory. Jobs can use them once `install` has run."""

    version: str
    install: Callable[[], Awaitable[None]]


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
        self.saved_adapters = store.saved_adapters
        self._engine = engine
        self._adapters = loaded_adapters(engine)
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
        store, loaded = self._store, (*self._engine.executor.versions, *self._adapters)
        return WeightVersions(store.release, loaded, tuple(store.folders), store.adapters)

    def is_loaded(self, version: str) -> bool:
        return version in self._engine.executor.versions or version in self._adapters

    def record_releases(self, release: WeightsRelease, adapters: AdapterRelease) -> None:
        """Take each of these that is later than the worker's own."""
        store = self._store
        latest = (release if release.supersedes(store.release) else store.release, max(adapters, store.adapters))
        if latest != (store.release, store.adapters):
            store.record_release(*latest)
            self.on_change()

    def switch_adapters(self, adapters: AdapterRelease) -> bool:
        if is_next := adapters.number > self._store.adapters.number:
            self.record_releases(self._store.release, adapters)
        return is_next

    def retain(self, holder: object, versions: Collection[str]) -> None:
        """Set the versions that `holder` needs. A holder is a gateway's connection, an upload or the store."""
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
        await asyncio.to_thread(append_chunk, upload, self._uploads[upload], chunk)

    async def _load_upload(self, upload: str) -> str:
        folder = self._uploads[upload]
        try:
            if not is_adapter(upload):
                await self._off_loop(partial(write_index, folder))
                await self._off_loop(partial(validate_new_weights, self._engine.model, folder))
            async with self._room_for(upload):
                staged = await (self._read_adapter if is_adapter(upload) else self._read_weights)(folder)
                self._needs[upload] = [staged.version]
                self._store.add(staged.version, folder)
                await self._adopt(staged)
        except ModelError as error:
            raise without_folder(error, upload, folder) from error
        return staged.version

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
        updates = (upload for upload in self._uploads if not is_adapter(upload))
        others = {other for upload in updates for other in self._needs.get(upload, ())} - {version}
        if others - self._store.current and not (version in self._store.current or is_adapter(version)):
            raise SetupError("another update is under way")  # The two could otherwise wait for each other.
        async with self._room_for(version):
            if self.is_loaded(version):
                return
            folder = self._folder_of(version)
            try:
                staged = await (self._read_adapter if is_adapter(version) else self._read_weights)(folder)
                if staged.version != version:
                    raise ModelError(f"the weights in {folder} are not those of version {short_version(version)}")
            except ModelError:
                self._quarantine(version)
                raise
            await self._adopt(staged)

    @asynccontextmanager
    async def _room_for(self, name: str) -> AsyncIterator[None]:
        """`name` is a version's or an upload's. Adapters wait only for the lock."""
        loaded = self._engine.executor.versions
        async with self._room:
            try:
                async with asyncio.timeout(ROOM_TIMEOUT_S):
                    await self._room.wait_for(
                        lambda: len(loaded) < MAX_LOADED_VERSIONS or name in loaded or is_adapter(name)
                    )
            except TimeoutError:
                raise SetupError(f"requests were still running on earlier weights after {ROOM_TIMEOUT_S:g} s") from None
            try:
                yield
            finally:
                self._room.notify_all()
                self._spawn(self._drop_unneeded())

    async def _read_weights(self, folder: Path) -> Staged:
        model = self._engine.model
        if self._spare_bytes:
            size = await self._off_loop(partial(loaded_bytes, folder, model.kernels.dtype, model.quantization))
            self._check_memory(size // (1 + len(self._followers)), "new weights take {} beside the old")
        if model.loads_beside_steps:
            new = await self._off_loop(partial(model.with_weights, folder))
        else:
            new = await self._engine.between_steps(self._compute, partial(model.with_weights, folder))
        return Staged(new.fingerprint.weights, partial(self._engine.add_version, new, self._compute))

    async def _read_adapter(self, folder: Path) -> Staged:
        model = self._engine.model
        parameters = await self._off_loop(partial(count_parameters, folder))
        self._check_memory(parameters * model.kernels.dtype.itemsize, "the adapter takes {}", self._engine.step_bytes)
        version, adapter = await self._off_loop(partial(read_adapter, folder, model))

        async def install() -> None:
            self._adapters[version] = adapter

        return Staged(version, install)

    def _check_memory(self, needed: int, what_it_takes: str, kept_free: int = 0) -> None:
        if self._spare_bytes and needed > (spare := self._spare_bytes() - kept_free):
            raise SetupError(
                f"{what_it_takes.format(f'{needed >> 20} MiB')}, and it has {max(spare, 0) >> 20} MiB to spare; "
                f"{'unload an adapter, or ' if self._adapters else ''}serve with a lower --pool-tokens"
            )

    async def _adopt(self, staged: Staged) -> None:
        version = staged.version
        if self.is_loaded(version):
            return
        try:
            if self._followers:
                await self._load_on_followers(version)
            await staged.install()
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
        spare_weights = loaded if len(loaded) > 1 else ()
        if not all(map(self._is_needed, (*spare_weights, *self._adapters))):
            self._spawn(self._drop_unneeded())

    async def _drop_unneeded(self) -> None:
        async with self._room:
            for version in self._engine.drop_versions(self._is_needed) + drop_adapters(self._engine, self._is_needed):
                self._followers.broadcast(UnloadVersion(version))
            for version in self._store.own_versions():
                if not (self._is_needed(version) or self.is_loaded(version)):
                    self._remove_files(version)
            self._room.notify_all()
            self.on_change()

    def _is_needed(self, version: str) -> bool:
        return version in self._store.current or any(version in needed for needed in self._needs.values())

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
