"""Decides how many tokens each stream drafts, from the step's price and the chances of acceptance.

A stream's speed is its expected tokens over the step's time. The rule maximizes the geometric mean of the streams'
speeds, so one stream's draft must gain it more than the longer step costs all of them together.
"""

from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate
from math import inf, log, log1p
from operator import mul
from typing import NamedTuple


class DraftOption(NamedTuple):
    chances: Sequence[float]
    """Each token has this chance of being accepted, if the tokens before it are."""
    token_s: float
    """Each token adds this to the step."""
    pass_s: float = 0.0
    """Options with the same value share their passes, so only the longest of them pays this for each token."""

    def expected_tokens(self) -> list[float]:
        """Return the tokens that the step is expected to give with a draft of each length, from 0 on."""
        return list(accumulate(accumulate(self.chances, mul), initial=1.0))

    def shared_token_s(self, streams: int) -> float:
        """Return a token's price if every stream drafts as much as this one."""
        return self.token_s + self.pass_s / streams


class StepPrice(NamedTuple):
    streams: int
    seconds: float
    """The step takes this long with no drafts."""
    spare_s: float
    """Drafts may add this much time."""
    spare_rows: int
    least_gain: float
    """No stream drafts unless the mean speed would rise by this share."""
    fixed_s: float = 0.0
    """A step with any drafts takes this much longer."""
    experts_s: Callable[[int], float] = lambda rows: 0.0
    """This many more rows add this time, for the experts that they touch. Each row adds less than the one before."""

    def could_pay(self, token_s: float) -> bool:
        """Return whether a draft token at this price would pay if it were certain to be accepted."""
        if self.spare_rows <= 0 or token_s + self.experts_s(1) > self.spare_s:
            return False
        least_s = token_s + self.experts_s(self.spare_rows) / self.spare_rows
        return self.streams * log1p(least_s / self.seconds) < log(2)

    def best_speed_up(self, option: DraftOption) -> float:
        """Return the most that the streams would gain, as a factor, if all of them had this option."""
        token_s = option.shared_token_s(self.streams)

        def slowdown(rows: int) -> float:
            return 1 + (rows * token_s + self.experts_s(rows)) / self.seconds

        return max(tokens / slowdown(length * self.streams) for length, tokens in enumerate(option.expected_tokens()))


def choose_lengths(options: Sequence[DraftOption], step: StepPrice) -> list[int]:
    """Return the length of each option's draft."""
    expected = [option.expected_tokens() for option in options]

    def gain(lengths: list[int]) -> float:
        """Return the logarithm of the mean speed-up."""
        added_s = step.fixed_s + sum(option.token_s * length for option, length in zip(options, lengths, strict=True))
        added_s += sum(pass_s * max(lengths[index] for index in group) for pass_s, group in groups.items())
        added_s += step.experts_s(sum(lengths))
        tokens = sum(log(by_length[length]) for by_length, length in zip(expected, lengths, strict=True))
        return tokens / step.streams - log1p(added_s / step.seconds) if added_s <= step.spare_s else -inf

    groups: dict[float, set[int]] = {}
    for index, option in enumerate(options):
        groups.setdefault(option.pass_s, set()).add(index)
    # A long draft may pay for its experts although its first token does not, so each scale of drafts is tried.
    most_rows = min(step.spare_rows, sum(len(option.chances) for option in options))
    row_prices_s = {step.experts_s(rows) / rows for rows in (1, most_rows // 4, most_rows) if rows > 0} or {0.0}
    lengths = max((_greedy_lengths(options, expected, step, row_s) for row_s in row_prices_s), key=gain)
    # The greedy choice assumes that all streams share each pass. If few do, their group may gain from shorter drafts.
    for _, group in sorted(groups.items(), reverse=True):
        limits = range(max(lengths[index] for index in group) + 1)
        limited = [[min(n, limit) if index in group else n for index, n in enumerate(lengths)] for limit in limits]
        lengths = max(limited, key=gain)
    return lengths if gain(lengths) > log1p(step.least_gain) else [0] * len(options)


def _greedy_lengths(
    options: Sequence[DraftOption], expected: list[list[float]], step: StepPrice, row_experts_s: float
) -> list[int]:
    """Add tokens in the order of their gain for each second, as long as each gains more than it costs."""
    prices_s = [option.shared_token_s(step.streams) + row_experts_s for option in options]
    lengths, added_s, added_rows = [0] * len(options), 0.0, 0

    def next_gain(index: int) -> float:
        return log(expected[index][lengths[index] + 1] / expected[index][lengths[index]])

    candidates = [(-next_gain(index) / price_s, index) for index, price_s in enumerate(prices_s)]
    heapify(candidates)
    while candidates and added_rows < step.spare_rows:
        _, index = heappop(candidates)
        price_s = prices_s[index]
        if next_gain(index) <= step.streams * log1p(price_s / (step.seconds + added_s)):
            continue
        if added_s + price_s <= step.spare_s:
            lengths[index] += 1
            added_s += price_s
            added_rows += 1
            if lengths[index] < len(options[index].chances):
                heappush(candidates, (-next_gain(index) / price_s, index))
    return lengths
