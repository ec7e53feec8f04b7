"""The names of a service's LoRA adapters. Workers keep them, as they keep the release of the weights."""

from msgspec import Struct

MAX_ADAPTERS = 256


class NamedAdapter(Struct, frozen=True, order=True, array_like=True):
    name: str
    version: str
    rank: int
    size_bytes: int
    from_settings: bool = False
    """Whether `--lora-modules` gave it. A later service takes such adapters from its own settings."""


class AdapterRelease(Struct, frozen=True, order=True, array_like=True):
    """The adapters that new requests can name. `number` counts the changes, and the greater release is the later."""

    number: int = 0
    settled: tuple[str, ...] = ()
    """These names of `--lora-modules` have been loaded or unloaded, so a gateway that restarts leaves them alone."""
    adapters: tuple[NamedAdapter, ...] = ()

    @property
    def versions(self) -> set[str]:
        return {adapter.version for adapter in self.adapters}

    def find(self, name: str) -> NamedAdapter | None:
        return next((adapter for adapter in self.adapters if adapter.name == name), None)

    def changed(self, name: str, adapter: NamedAdapter | None, settles: bool) -> "AdapterRelease":
        """Return the next release, in which `name` is this adapter, or none."""
        others = [other for other in self.adapters if other.name != name]
        settled = sorted({*self.settled, name}) if settles else self.settled
        return AdapterRelease(self.number + 1, tuple(settled), tuple(sorted([*others, adapter] if adapter else others)))

    def for_next_service(self) -> "AdapterRelease":
        return AdapterRelease(self.number, (), tuple(adapter for adapter in self.adapters if not adapter.from_settings))


NO_ADAPTERS = AdapterRelease()
