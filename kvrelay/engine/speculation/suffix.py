"""Suffix drafting: find where a stream's last tokens have occurred before, and draft what followed them there.

Tokens are kept as the characters of a string, so that `str.rfind` does the search and no index has to be built.
Every guess is compared with the token that came, drafted or not, so acceptance is measured at no cost to a step.
"""

import sys
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import cycle, islice
from typing import NamedTuple

from kvrelay.engine.sequence import Sequence, State
from kvrelay.engine.speculation.drafter import AcceptanceRate, DraftLimits, Proposal
from kvrelay.engine.step import Draft

MATCH_CLASSES = (1, 2, 3, 4, 6, 8, 12, 16)
"""Acceptance is measured apart for the matches from each of these lengths on. A search stops at the last."""
HISTORY_TOKENS = 65_536
MAX_SALTS = 16
"""A tenant has a history for each of this many cache salts. Using no salt counts as one."""
ANSWER_END = chr(sys.maxunicode)
"""This character is no token. It ends each answer in a history."""


class _History:
    """The latest answers of one tenant with one cache salt. Sharing them any further would leak them through timing."""

    def __init__(self) -> None:
        self.text = ""
        self.rates = [AcceptanceRate(n / (n + 4), prior_guesses=8, memory_guesses=256) for n in MATCH_CLASSES]


class _Match(NamedTuple):
    """The stream's last `length` tokens also end at `end` in `source`, which is None for the stream's own text."""

    source: str | None
    end: int
    length: int


class _Matcher:
    """Follows one stream's match from token to token, and searches anew only when the stream departs from it."""

    def __init__(self, history: _History) -> None:
        self._history = history
        self._rates = [rate.for_one_stream() for rate in history.rates]
        self._text = ""
        self._match: _Match | None = None
        self._has_searched = False

    def extend(self, tokens: Iterable[int]) -> None:
        new, match = _as_text(tokens), self._match
        self._text += new
        for token in new:
            if not match:
                break
            guess = (match.source or self._text)[match.end]
            if guess != ANSWER_END:
                self._rate(match.length).record(guess == token)
            match = _Match(match.source, match.end + 1, match.length + 1) if guess == token else None
        self._match = match
        self._has_searched &= not new

    def search_if_lost(self) -> None:
        if not (self._match or self._has_searched):
            self._match, self._has_searched = self._search(), True

    @property
    def length(self) -> int:
        return len(self._text)

    def propose(self, limit: int) -> Proposal | None:
        if not (match := self._match):
            return None
        if match.source:
            guesses = match.source[match.end : match.end + limit].partition(ANSWER_END)[0]
        else:  # A match that runs into the text's end is a loop, which is expected to go on.
            guesses = "".join(islice(cycle(self._text[match.end : match.end + limit]), limit))
        if not guesses:
            return None
        chances = [self._rate(match.length + index).value for index in range(len(guesses))]
        return Proposal(chances, lambda length: Draft(length, tuple(map(ord, guesses[:length]))))

    def _rate(self, match_length: int) -> AcceptanceRate:
        return self._rates[bisect_right(MATCH_CLASSES, match_length) - 1]

    def _search(self) -> _Match | None:
        """Return the latest of the longest matches, in one pass over each text. The stream's own text wins a tie."""
        suffix, best, length = self._text[-MATCH_CLASSES[-1] :], None, 1
        for source in (None, self._history.text):
            text = self._text if source is None else source
            end = len(text) - 1  # A match needs a token after it.
            while length <= len(suffix) and (start := text.rfind(suffix[-length:], 0, end)) >= 0:
                end = start + length
                best = _Match(source, end, length)
                length += 1
        return best


class SuffixDrafter:
    """Drafts from the stream's own tokens, which include its named context, and from its history of answers."""

    name = "suffix"

    def __init__(self) -> None:
        self._histories: defaultdict[str, OrderedDict[str | None, _History]] = defaultdict(OrderedDict)
        self._matchers: dict[Sequence, _Matcher] = {}

    def propose(self, stream: Sequence, limits: DraftLimits) -> Proposal | None:
        if (matcher := self._matchers.get(stream)) is None:
            if not limits.may_search:
                return None
            matcher = self._matchers[stream] = _Matcher(self._history_of(stream))
        matcher.extend(stream.tokens_from(matcher.length))
        if limits.may_search:
            matcher.search_if_lost()
        return matcher.propose(limits.tokens)

    def record(self, stream: Sequence, draft: Draft, accepted: int) -> None:
        """A matcher reads the outcome from the stream's tokens, when it next proposes."""

    def release(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        start, end = sequence.allocation.prompt_length - sequence.job.answered, sequence.tokens.length
        if sequence.state is State.DONE and sequence.allocation.shareable and end - start > 1:
            history = self._history_of(sequence)
            history.text = (history.text + _as_text(sequence.tokens.slice(start, end)) + ANSWER_END)[-HISTORY_TOKENS:]

    def purge(self) -> None:
        """Nothing records which answers quote which context, so all of them go."""
        self._histories.clear()
        self._matchers.clear()

    def _history_of(self, sequence: Sequence) -> _History:
        job = sequence.job
        histories, salt = self._histories[job.tenant], job.cache_salt.salt if job.cache_salt else None
        history = histories[salt] = histories.get(salt) or _History()
        histories.move_to_end(salt)
        if len(histories) > MAX_SALTS:
            histories.popitem(last=False)
        return history


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
