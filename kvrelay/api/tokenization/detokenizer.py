"""Incremental detokenization: turns one choice's tokens into chunks of text, and matches stop strings."""

import codecs
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import invalid
from kvrelay.protocol.job import Sampled
from kvrelay.results import Chunk, Logprob

PLACEHOLDERS = range(0xD800, 0xE000)
"""Surrogates stand for special tokens while stop strings are matched. Neither an answer nor a stop can hold one."""
PLACEHOLDER = re.compile("[\ud800-\udfff]")
Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextRules:
    """A request's stop strings, and what its answers' text leaves out. All choices of a prompt share it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        chat: bool = False,
        *,
        shown_tokens: Set[int] = frozenset(),
        includes_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`shown_tokens` are the special tokens to spell out. No stop string ends the first `min_tokens` tokens."""
        self.includes_stop = includes_stop
        self.min_tokens = min_tokens
        special = tokenizer.special_tokens
        self.hidden_tokens = special.keys() - shown_tokens if shown_tokens else special.keys()
        self.strips_first_space = chat and tokenizer.adds_word_start_space
        spellings = tokenizer.special_spellings
        # A stop that is exactly one special token is a stop token, which the worker finds.
        mixed = [text for text in stop if spellings.search(text) and not spellings.fullmatch(text)]
        named = {spelling for text in mixed for spelling in spellings.findall(text)}
        if len(named) > len(PLACEHOLDERS):
            raise invalid("stop", f"has {len(named)} different special tokens, and the limit is {len(PLACEHOLDERS)}")
        by_spelling = dict(zip(named, map(chr, PLACEHOLDERS), strict=False))
        by_spelling |= {special[token]: special[token] for token in shown_tokens if token in special}
        self.placeholders = {
            token: by_spelling[text] for token, text in special.items() if text in named and token not in shown_tokens
        }
        self.given_stops = {text: text for text in stop}
        """This maps each form in which a stop string is matched to the string that the caller gave."""
        # SentencePiece may start the word after a special token with a space.
        for space in ("", " ") if tokenizer.adds_word_start_space else ("",):
            for text in mixed:
                first, *rest = spellings.split(text)
                pairs = zip(rest[::2], rest[1::2], strict=True)
                matched = first + "".join(by_spelling[name] + (after and space + after) for name, after in pairs)
                self.given_stops[matched] = text
        self.stops = sorted(self.given_stops)
        self._longest_stop = max(map(len, self.stops), default=0)

    def first_stop(self, text: str, searched: int) -> tuple[int, str] | None:
        """Return the start and the text of the first stop that ends after the first `searched` characters."""
        starts = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self.stops)
        return min((found for found in starts if found[0] >= 0), default=None)

    def safe_length(self, text: str) -> int:
        """Return how much of the text can be sent: all but the longest suffix that could start a stop string."""
        for at in range(max(0, len(text) - self._longest_stop), len(text)):
            index = bisect_left(self.stops, ending := text[at:])
            if index < len(self.stops) and self.stops[index].startswith(ending):
                return at
        return len(text)


class HeldToken(NamedTuple):
    sampled: Sampled
    position: int
    """The token's offset in the text that stop strings are matched against, which includes placeholders."""
    text_offset: int
    """The token's offset in the choice's text."""
    opens_chat: bool
    """Whether the token's leading space is dropped, because it starts a chat answer."""


class Detokenizer:
    """Emits whole characters. It holds back text that may start a stop string, along with that text's tokens."""

    def __init__(self, index: int, tokenizer: Tokenizer, rules: TextRules, text_offset: int = 0) -> None:
        """`text_offset` is the length of the text that the choice has before its first token."""
        self._index = index
        self._tokenizer = tokenizer
        self._rules = rules
        self._utf8 = Utf8Decoder(errors="replace")
        self._opens_chat = rules.strips_first_space
        self._held_space = b" " if tokenizer.adds_word_end_space else b""
        self._held = ""
        self._tokens: deque[HeldToken] = deque()
        self._released = 0
        self._offset_shift = text_offset
        """This turns a position in the matched text, which has placeholders, into one in the choice's text."""
        self._token_count = 0

    def push_all(self, samples: Sequence[Sampled]) -> tuple[Chunk | None, int]:
        """Return the chunk that can now be sent, and how many samples were used. Those after a stop string are not.

        Do not call this again after a chunk with a finish reason.
        """
        rules = self._rules
        if self._is_plain(samples[-1]):
            return self._plain_chunk(samples), len(samples)
        for taken, sampled in enumerate(samples, 1):
            searched = len(self._held)
            self._append(sampled)
            may_stop = rules.stops and self._token_count > rules.min_tokens
            if may_stop and (found := rules.first_stop(self._held, searched)):
                at, stop = found
                end = at + len(stop) if rules.includes_stop else at
                return replace(
                    self._release(end, "stop", every_token=False), stop_string=rules.given_stops[stop]
                ), taken
            if sampled.finish:
                chunk = self._release(len(self._held), sampled.finish, every_token=True)
                # The worker finds a stop string that is one special token.
                spelling = self._tokenizer.special_tokens.get(sampled.token, "")
                return replace(chunk, stop_string=rules.given_stops.get(spelling)), taken
        if not rules.stops:
            return self._release(len(self._held), None, every_token=True), len(samples)
        safe = rules.safe_length(self._held)
        return self._release(safe, None, every_token=False) if safe else None, len(samples)

    def _is_plain(self, last: Sampled) -> bool:
        """Return whether the tokens up to `last` need no more than their bytes joined, as most tokens do."""
        edits_spaces = self._opens_chat or self._tokenizer.adds_word_end_space
        return not (self._rules.stops or edits_spaces or last.finish) and last.logprob is None

    def _plain_chunk(self, samples: Sequence[Sampled]) -> Chunk:
        token_bytes, hidden = self._tokenizer.token_bytes, self._rules.hidden_tokens
        tokens = tuple([sampled.token for sampled in samples])
        data = b"".join([token_bytes[token] for token in tokens if token not in hidden])
        return Chunk(index=self._index, text=self._utf8.decode(data), token_ids=tokens)

    def _append(self, sampled: Sampled) -> None:
        token = sampled.token
        opens_chat = self._opens_chat
        placeholder = self._rules.placeholders.get(token, "")
        self._token_count += 1
        hidden = (sampled.finish == "stop" and not self._rules.includes_stop) or token in self._rules.hidden_tokens
        data = b"" if hidden else self._next_bytes(token)
        if data and self._utf8.getstate()[0] and not 0x80 <= data[0] < 0xC0:
            self._end_character()  # The unfinished character is broken, so this token starts after its U+FFFD.
        if placeholder or (sampled.finish and not data):
            self._end_character()
        position = self._released + len(self._held)
        self._tokens.append(HeldToken(sampled, position, position + self._offset_shift, opens_chat))
        self._held += self._utf8.decode(data, final=bool(sampled.finish)) + placeholder
        self._offset_shift -= len(placeholder)

    def _next_bytes(self, token: int) -> bytes:
        data = self._tokenizer.token_bytes[token]
        if self._opens_chat:
            data = data.removeprefix(b" ")
            self._opens_chat = False
        if self._tokenizer.adds_word_end_space:
            trailing_space = b" " if data.endswith(b" ") else b""
            data = self._held_space + data.removesuffix(b" ")
            self._held_space = trailing_space
        return data

    def _end_character(self) -> None:
        self._held += self._utf8.decode(b"", final=True)

    def _release(self, characters: int, finish: str | None, every_token: bool) -> Chunk:
        text, self._held = self._held[:characters], self._held[characters:]
        self._released += characters
        tokens = []
        while self._tokens and (every_token or self._tokens[0].position < self._released):
            tokens.append(self._tokens.popleft())
        return Chunk(
            index=self._index,
            text=PLACEHOLDER.sub("", text) if self._rules.placeholders else text,
            token_ids=tuple([held.sampled.token for held in tokens]),
            logprobs=tuple([self._logprobs(held) for held in tokens if held.sampled.logprob is not None]),
            finish_reason=finish,
        )

    def _logprobs(self, held: HeldToken) -> Logprob:
        def describe(token: int, logprob: float, top: tuple[Logprob, ...] = (), text_offset: int = 0) -> Logprob:
            data = self._tokenizer.token_bytes[token]
            data = data.removeprefix(b" ") if held.opens_chat else data
            text = data.decode(errors="replace")
            return Logprob(
                token_id=token, text=text, logprob=logprob, top=top, token_bytes=data, text_offset=text_offset
            )

        sampled = held.sampled
        assert sampled.logprob is not None
        top = tuple([describe(token, logprob) for token, logprob in sampled.likeliest])
        return describe(sampled.token, sampled.logprob, top, held.text_offset)
