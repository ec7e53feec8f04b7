"""The `Directory` of a gateway that runs without Ray. It lists no workers, because the caller connects them."""

from collections.abc import Callable
from pathlib import Path

from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Result, Roster


class BareDirectory:
    def __init__(self, state_dir: Path) -> None:
        self._store = ContextStore(state_dir)

    def roster(self) -> Roster:
        return Roster((), {})

    def stop(self) -> None:
        pass

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        return call(self._store)
