"""A gateway's LoRA adapters: it checks their names and configs, and loads those of `--lora-modules`."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path

from kvrelay.errors import (
    KvrelayError,
    ModelError,
    SetupError,
    UnavailableError,
    UnknownModelError,
    invalid,
)
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.weights.adapters import load_adapter, unload_adapter
from kvrelay.gateway.weights.update import Distributed
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.hub import locate_adapter
from kvrelay.models.lora.base_model import check_base_model
from kvrelay.models.lora.config import LoraConfig, parse_lora_config
from kvrelay.models.lora.files import adapter_files, read_config_text
from kvrelay.models.spec import ModelSpec
from kvrelay.protocol.adapters import MAX_ADAPTERS, AdapterRelease, NamedAdapter
from kvrelay.protocol.messages import CheckpointChunk, short_version
from kvrelay.results import LoraAdapter
from kvrelay.settings import Settings, check_adapter_name

log = logging.getLogger(__name__)

CHUNK_BYTES = 2 << 20
RETRY_S = 5.0
LONGEST_RETRY_S = 300.0
"""Each try may upload the whole adapter, so the wait doubles up to this."""
NAMES_IN_AN_ERROR = 10


class LoraAdapters:
    def __init__(
        self, settings: Settings, spec: ModelSpec | GeneralSpec, gateway: Gateway, store: StoreClient | None
    ) -> None:
        """A detached service has a `store`."""
        self._settings = settings
        self._spec = spec
        self._gateway = gateway
        self._store = store
        self._problems: dict[str, str] = {}
        """Why each adapter of the settings last failed to load."""

    @property
    def loaded(self) -> tuple[LoraAdapter, ...]:
        return tuple(map(_described, self._gateway.registry.adapters.adapters))

    def missing(self) -> list[str]:
        """Return a sentence about each adapter of the settings that is not loaded yet."""
        return [f"the adapter {name} is not loaded{self._problems.get(name, ' yet')}" for name in self._unsettled()]

    def version_of(self, model: str | None) -> str:
        """Return the version of the adapter that a request's `model` names, which is empty for the base model."""
        if not model or model == self._settings.served_name:
            return ""
        if model in self._unsettled():
            raise UnavailableError(f"the adapter {model} is not loaded yet; `kvrelay status` says more")
        if adapter := self._gateway.registry.adapters.find(model):
            return adapter.version
        names = [self._settings.served_name, *(adapter.name for adapter in self.loaded)]
        listed = ", ".join(names[:NAMES_IN_AN_ERROR]) + (" and more" if names[NAMES_IN_AN_ERROR:] else "")
        raise UnknownModelError(f"model: this server has {listed}, not {model[:200]}", "model")

    async def load(
        self, name: str, first: CheckpointChunk, others: AsyncIterator[CheckpointChunk], from_settings: bool = False
    ) -> LoraAdapter:
        """Load an upload, whose first chunk has the config. It replaces any adapter of this name."""
        try:
            check_adapter_name(name, self._settings)
        except ValueError as error:
            raise invalid("name", str(error)) from None
        _check_room(self._gateway.registry.adapters, name)
        try:
            config = _checked_config(first.config or "", self._settings, self._spec)
        except ModelError as error:
            raise invalid("adapter", str(error)) from None

        def named(upload: Distributed) -> NamedAdapter:
            return NamedAdapter(name, upload.version, config.largest_rank, upload.size_bytes, from_settings)

        def change(upload: Distributed, release: AdapterRelease) -> AdapterRelease:
            if from_settings and name in release.settled:
                return release  # Another gateway or an operator came first.
            _check_room(release, name)
            return release.changed(name, named(upload), settles=name in self._settings.lora_modules)

        return _described(named(await load_adapter(self._gateway, _chained(first, others), change, self._store)))

    async def unload(self, name: str) -> None:
        def change(release: AdapterRelease) -> AdapterRelease:
            if not (release.find(name) or name in self._unsettled()):
                raise UnknownModelError(f"name: no adapter is named {name[:200]!r}", "name")
            return release.changed(name, None, settles=name in self._settings.lora_modules)

        await unload_adapter(self._gateway, change, self._store)

    async def load_from_settings(self) -> None:
        """Load the adapters of `--lora-modules`, or raise SetupError."""
        for name in self._unsettled():
            try:
                await self._load_named(name)
            except KvrelayError as error:
                raise SetupError(f"--lora-modules {name}: {error}") from error

    async def keep_loading_from_settings(self) -> None:
        """A detached service's workers come later, and only one of its gateways may have the folders."""
        registry, retry_s = self._gateway.registry, RETRY_S
        while self._unsettled():
            await registry.wait_until(lambda: registry.available)
            for name in self._unsettled():
                try:
                    await self._load_named(name)
                except KvrelayError as error:
                    if self._problems.get(name) != (problem := f": {error}"):
                        log.warning("The adapter %s was not loaded: %s", name, error)
                    self._problems[name] = problem
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)

    def _unsettled(self) -> list[str]:
        return [name for name in self._settings.lora_modules if name not in self._gateway.registry.adapters.settled]

    async def _load_named(self, name: str) -> None:
        folder = await asyncio.to_thread(locate_adapter, self._settings.lora_modules[name])
        async with aclosing(_read_chunks(folder)) as chunks:
            await self.load(name, await anext(chunks), chunks, from_settings=True)


def check_lora_modules(settings: Settings, spec: ModelSpec | GeneralSpec) -> None:
    """Refuse what can be refused of `--lora-modules` before the model is loaded."""
    for name, path in settings.lora_modules.items():
        try:
            config, _ = adapter_files(locate_adapter(path))
            _checked_config(read_config_text(config), settings, spec)
        except ModelError as error:
            raise SetupError(f"--lora-modules {name}: {error}") from error


def obstacle_to_adapters(settings: Settings, spec: ModelSpec | GeneralSpec) -> str | None:
    """Return why this service can apply no adapter, or None if it can."""
    if not isinstance(spec, ModelSpec):
        return f"LoRA adapters need the tuned back end, and {spec.why}"
    if settings.pool_form != "kv":
        return f"LoRA adapters are not supported with --pool-form {settings.pool_form}"
    return None


def _checked_config(text: str, settings: Settings, spec: ModelSpec | GeneralSpec) -> LoraConfig:
    if obstacle := obstacle_to_adapters(settings, spec):
        raise ModelError(obstacle)
    config = parse_lora_config(text)
    check_base_model(config, settings.model)
    return config


def _check_room(release: AdapterRelease, name: str) -> None:
    if len(release.adapters) >= MAX_ADAPTERS and not release.find(name):
        raise invalid("name", f"the limit of {MAX_ADAPTERS} adapters is reached; unload one first")


def _described(adapter: NamedAdapter) -> LoraAdapter:
    version = short_version(adapter.version)
    return LoraAdapter(name=adapter.name, version=version, rank=adapter.rank, size_bytes=adapter.size_bytes)


async def _chained(first: CheckpointChunk, others: AsyncIterator[CheckpointChunk]) -> AsyncIterator[CheckpointChunk]:
    yield first
    async for chunk in others:
        if chunk.config is not None:
            raise invalid("config", "belongs in the first message only")
        yield chunk


async def _read_chunks(folder: Path) -> AsyncGenerator[CheckpointChunk, None]:
    config, tensors = adapter_files(folder)
    yield CheckpointChunk(config=read_config_text(config))
    try:
        with tensors.open("rb") as file:
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield CheckpointChunk(data=data)
    except OSError as error:
        raise ModelError(f"cannot read {tensors}: {error.strerror}") from error
    yield CheckpointChunk(last=True)
