"""The amounts of work that the cost model prices, and how they depend on a model's kinds of layer."""

from typing import NamedTuple


class StepWork(NamedTuple):
    """The amounts of work in one step, in the order of their prices in `ComputeCosts`."""

    steps: float = 0
    tokens: float = 0
    pairs: float = 0
    streams: float = 0
    context: float = 0
    projected: float = 0
    experts: float = 0

    def on_cores(self, factor: float) -> "StepWork":
        """Return the work that takes as long on a worker's own cores as this does on `factor` times as many.

        Prices are for a worker's own cores, because borrowed ones may be taken back at any time. More cores divide the
        arithmetic. Reading the weights and the experts is bound by memory, which they share.
        """
        if factor == 1:
            return self
        return StepWork._make(amount / factor for amount in self)._replace(steps=self.steps, experts=self.experts)


class Sparsity(NamedTuple):
    """What a step leaves unread: the tokens behind a window, and the experts that no row is routed to.

    A recurrent layer's work is the same for every token, so it is part of a token's price. Power retention counts as
    windowed, because reading its state costs about as much as attending to the tokens before its first fold.
    """

    window_tokens: int = 0
    windowed_share: float = 0.0
    """This share of the attention layers attends to at most `window_tokens` tokens."""
    active_expert_share: float = 1.0
    """A token is routed to this share of the experts. It is 1 for a dense model."""

    def behind_window(self, position: float) -> float:
        return position - self.window_tokens if position > self.window_tokens else 0

    def context(self, position: float) -> float:
        """Return the tokens that a query at this position attends to, as a mean over the attention layers."""
        return position - self.windowed_share * self.behind_window(position) if self.windowed_share else position

    def pairs(self, start: float, end: float) -> float:
        """Return the sum of `context` over these positions."""
        causal = (end * end - start * start) / 2
        if not self.windowed_share:
            return causal
        return causal - self.windowed_share * (self.behind_window(end) ** 2 - self.behind_window(start) ** 2) / 2

    def experts(self, rows: float) -> float:
        """Return the share of the experts that these rows are expected to touch, besides those of the first row.

        Rows are taken to choose their experts evenly and independently.
        """
        missed = 1 - self.active_expert_share
        return missed - float(missed**rows) if missed and rows > 1 else 0.0


DENSE = Sparsity()
