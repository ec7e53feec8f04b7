"""Decides how many tokens each stream drafts, from the step's price and the chances of acceptance.

A stream's speed is its expected tokens over the step's time. The rule maximizes the geometric mean of the streams'
speeds, so one stream's draft must gain it more than the longer step costs all of them together.
"""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate
from math import log, log1p
from operator import mul
from typing import NamedTuple


class DraftOption(NamedTuple):
    chances: Sequence[float]
    """For each token, this is the chance that it is accepted if those before it are."""
    token_s: float
    """Each token adds this to the step, for drafting and verifying it."""

    def best_speed(self, share_s: float) -> float:
        """Return the most tokens a second that this gives a stream whose share of the step is `share_s`."""
        expected = accumulate(accumulate(self.chances, mul), initial=1.0)
        return max(tokens / (share_s + length * self.token_s) for length, tokens in enumerate(expected))


class StepPrice(NamedTuple):
    streams: int
    seconds: float
    """The step takes this long with no drafts."""
    spare_s: float
    """Drafts may add this much time."""
    spare_rows: int
    least_gain: float
    """No stream drafts unless the mean speed would rise by this share."""

    def could_pay(self, token_s: float) -> bool:
        """Return whether a draft token at this price would pay if it were certain to be accepted."""
        return token_s <= self.spare_s and self.streams * log1p(token_s / self.seconds) < log(2)


def choose_lengths(options: Sequence[DraftOption], step: StepPrice) -> list[int]:
    """Return the length of each option's draft. Tokens are added in the order of their gain for each second."""
    lengths = [0] * len(options)
    expected = [1.0] * len(options)
    added_s, added_rows = 0.0, 0

    def candidate(index: int, chance: float) -> tuple[float, int, float]:
        """`chance` is that of the token and of all before it. The best candidate sorts first."""
        return -log1p(chance / expected[index]) / options[index].token_s, index, chance

    candidates = [candidate(index, option.chances[0]) for index, option in enumerate(options)]
    heapify(candidates)
    while candidates and added_rows < step.spare_rows:
        _, index, chance = heappop(candidates)
        chances, token_s = options[index]
        loss = step.streams * log1p(token_s / (step.seconds + added_s))
        if log1p(chance / expected[index]) <= loss or added_s + token_s > step.spare_s:
            continue
        lengths[index] += 1
        expected[index] += chance
        added_s += token_s
        added_rows += 1
        if lengths[index] < len(chances):
            heappush(candidates, candidate(index, chance * chances[lengths[index]]))
    gain = sum(map(log, expected)) / step.streams - log1p(added_s / step.seconds)
    return lengths if gain > log1p(step.least_gain) else [0] * len(options)
