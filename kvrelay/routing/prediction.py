"""Predicts what a route would take, in seconds."""

from typing import NamedTuple

from kvrelay.routing.restore import RestorePlan

COPY_RESERVE_TIMEOUT_S = 1.0


class PrefixCopy(NamedTuple):
    """A cached prefix that a worker copies from another before it prefills the rest of the prompt."""

    source: str
    tokens: int
    plan: RestorePlan
    loading_s: float = 0.0
    """The source spends this part of the plan's time loading the prefix from a lower tier."""

    @property
    def reserve_timeout_s(self) -> float:
        """Both workers must reserve blocks within this time, since each holds its own while it waits for the other."""
        return COPY_RESERVE_TIMEOUT_S + 2 * self.loading_s
