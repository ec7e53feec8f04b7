"""The interface through which a gateway reaches the process that supervises the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.protocol.messages import WorkerInfo

Result = TypeVar("Result")


@dataclass(frozen=True)
class Roster:
    """The workers that have started."""

    workers: tuple[WorkerInfo, ...]
    missing: dict[str, str]
    """A sentence about each worker, gateway or host that should be up and is not, by its name."""


class Directory(Protocol):
    """The supervisor of the workers. Its methods may block, and may raise UnavailableError."""

    def roster(self) -> Roster: ...

    def stop(self) -> None:
        """End every worker."""

    def contexts(self, call: Callable[[ContextStore], Result]) -> Result:
        """Run `call` on the cluster's single ContextStore, in whichever process has it."""
