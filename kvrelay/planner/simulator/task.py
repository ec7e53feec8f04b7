"""One request on one simulated worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.cache.pool import BlockTable
from kvrelay.planner.simulator.clock import Action


class Restorer(Protocol):
    def take_work(self, budget: int) -> tuple[int, int, int]:
        """For the step that is about to start: the positions to compute from and to, and the tokens to project."""

    def finish_work(self) -> None: ...


def _nothing() -> None:
    pass


@dataclass(eq=False, slots=True)
class Task:
    keys: list[bytes]
    prompt_tokens: int
    room_tokens: int
    """What it takes of the pool. An answer's room is taken at the start, so nothing is ever preempted."""
    computes: bool = False
    """Otherwise it only holds memory, to be filled or to be read."""
    loads: bool = True
    """Whether it gets what the lower tiers have of its prompt."""
    patience: int = 0
    """How many more tokens of other prompts may be computed before its own."""

    on_ready: Action = _nothing
    """It has its memory, and whatever was cached."""
    on_step: Action = _nothing
    """A step has begun on its prompt."""
    on_token: Action = _nothing
    """Its first on this worker."""
    on_end: Callable[[], object] = _nothing

    lease: BlockTable = field(default_factory=BlockTable)
    restorer: Restorer | None = None
    order: int = 0
    cached: int = 0
    computed: int = 0
    promised: int = 0
    """The tokens that are computed, or in the step that ends at `promised_at`."""
    promised_at: float = 0.0
    steps: int = 0
    """Of decoding."""
    released: bool = False
