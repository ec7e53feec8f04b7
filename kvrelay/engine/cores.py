"""What the engine needs of a worker that lends and borrows CPU cores."""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol


class Cores(Protocol):
    def busy(self) -> AbstractContextManager[None]:
        """Keep other workers off this worker's cores for the body. Any thread may call this."""

    def adjust(self) -> float:
        """Move the calling thread's steps to the cores that are free now. Return them as a multiple of its own."""


class OwnCores:
    """The cores of a worker that neither lends nor borrows."""

    def busy(self) -> AbstractContextManager[None]:
        return nullcontext()

    def adjust(self) -> float:
        return 1.0


OWN_CORES = OwnCores()
