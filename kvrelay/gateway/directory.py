"""What a gateway needs of the process that supervises the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.protocol.messages import WorkerInfo

P = ParamSpec("P")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Roster:
    workers: tuple[WorkerInfo, ...]
    missing: dict[str, str]
    """A sentence for each worker, gateway or host that should be there and is not."""


class Directory(Protocol):
    """Whatever keeps the workers up. Calls may block, and raise UnavailableError."""

    def roster(self) -> Roster: ...

    def stop(self) -> None:
        """End every worker."""

    def contexts(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """Call a method of the cluster's one store, wherever that is."""
