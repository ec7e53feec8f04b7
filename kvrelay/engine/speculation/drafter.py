"""The scheduler's view of a drafter. Nothing here can change an answer, so a drafter may guess in any way."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvrelay.engine.sequence import Sequence
from kvrelay.engine.step import Draft


class DraftLimits(NamedTuple):
    tokens: int
    """The stream has room for a draft of this many tokens."""
    streams: int
    """This many streams share the step."""
    catch_up_s: float
    """A drafter that is behind may add this much time to the step, for all of its streams together."""
    may_search: bool
    """Whether there is time for work on the host that grows with the stream's length."""


class Proposal(NamedTuple):
    """What a drafter offers for one stream. The scheduler takes as many of its tokens as pay."""

    chances: list[float]
    """Each token has this chance of being accepted, if the tokens before it are."""
    draft: Callable[[int], Draft]
    """The scheduler calls this with the length that it chose."""
    token_s: float = 0.0
    """The drafter itself takes this long for each token."""
    pass_s: float = 0.0
    """The drafter also takes this long for each token of its longest draft in the step."""
    is_ready: bool = True
    """A drafter that is not ready uses the step to catch up, and its tokens come in later steps."""


class Drafter(Protocol):
    """A drafter may name its tokens, or leave them to a `DeviceDrafter`, which writes them when the step runs."""

    name: str

    def propose(self, stream: Sequence, limits: DraftLimits) -> Proposal | None: ...

    def record(self, stream: Sequence, draft: Draft, accepted: int) -> None:
        """A step has verified a draft, which may be another drafter's. The stream has its new tokens."""

    def release(self, sequence: Sequence) -> None:
        """The sequence is about to lose its blocks, because it has ended or is preempted."""

    def purge(self) -> None:
        """A context has been deleted, so forget any text that may have come from it."""


class AcceptanceRate:
    """The share of recent guesses that were right. While they are few, it stays near a broader rate or a constant."""

    def __init__(self, prior: "AcceptanceRate | float", prior_guesses: float, memory_guesses: float) -> None:
        self._prior = prior
        self._prior_guesses = prior_guesses
        self._memory_guesses = memory_guesses
        self._right = self._guesses = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, AcceptanceRate) else self._prior
        return (self._right + self._prior_guesses * prior) / (self._guesses + self._prior_guesses)

    def for_one_stream(self) -> "AcceptanceRate":
        """Return a rate that starts at this one, follows one stream more closely, and passes its guesses on."""
        return AcceptanceRate(self, prior_guesses=4, memory_guesses=32)

    def record(self, is_right: bool) -> None:
        self.fade(1 / self._memory_guesses)
        self._right += is_right
        self._guesses += 1
        if isinstance(self._prior, AcceptanceRate):
            self._prior.record(is_right)

    def fade(self, share: float) -> None:
        """Forget this share of the past guesses."""
        self._right *= 1 - share
        self._guesses *= 1 - share
