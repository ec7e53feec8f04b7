"""Incremental detokenization: turns one choice's tokens into chunks of text, and matches stop strings."""

import codecs
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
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
    """A request's stop strings, and whether its answers drop their leading space. All of its choices share it."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), chat: bool = False) -> None:
        self.strips_first_space = chat and tokenizer.adds_word_start_space
        spellings = tokenizer.special_spellings
        # A stop that is exactly one special token is a stop token, which the worker finds.
        mixed = [text for text in stop if spellings.search(text) and not spellings.fullmatch(text)]
        named = {spelling for text in mixed for spelling in spellings.findall(text)}
        if len(named) > len(PLACEHOLDERS):
            raise invalid("stop", f"has {len(named)} different special tokens, and the limit is {len(PLACEHOLDERS)}")
        by_spelling = dict(zip(named, map(chr, PLACEHOLDERS), strict=False))
        self.placeholders = {
            token: by_spelling[text] for token, text in tokenizer.special_tokens.items() if text in named
        }
        stops = set(stop)
        # SentencePiece may start the word after a special token with a space.
        for space in ("", " ") if tokenizer.adds_word_start_space else ("",):
            for text in mixed:
                first, *rest = spellings.split(text)
                pairs = zip(rest[::2], rest[1::2], strict=True)
                stops.add(first + "".join(by_spelling[name] + (after and space + after) for name, after in pairs))
        self.stops = sorted(stops)
        self._longest_stop = max(map(len, stops), default=0)

    def first_stop(self, text: str, searched: int) -> int | None:
        """Return where the first stop starts. The first `searched` characters are known to hold no whole one."""
        starts = (text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.stops)
        return min((at for at in starts if at >= 0), default=None)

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

    def __init__(self, index: int, tokenizer: Tokenizer, rules: TextRules) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._rules = rules
        self._utf8 = Utf8Decoder(errors="replace")
        self._opens_chat = rules.strips_first_space
        self._held_space = b" " if tokenizer.adds_word_end_space else b""
        self._held = ""
        self._tokens: deque[HeldToken] = deque()
        self._released = 0
        self._placeholders_seen = 0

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
            if rules.stops and (at := rules.first_stop(self._held, searched)) is not None:
                return self._release(at, "stop", every_token=False), taken
            if sampled.finish:
                return self._release(len(self._held), sampled.finish, every_token=True), taken
        if not rules.stops:
            return self._release(len(self._held), None, every_token=True), len(samples)
        safe = rules.safe_length(self._held)
        return self._release(safe, None, every_token=False) if safe else None, len(samples)

    def _is_plain(self, last: Sampled) -> bool:
        """Return whether the tokens up to `last` need no more than their bytes joined, as most tokens do."""
        edits_spaces = self._opens_chat or self._tokenizer.adds_word_end_space
        return not (self._rules.stops or edits_spaces or last.finish) and last.logprob is None

    def _plain_chunk(self, samples: Sequence[Sampled]) -> Chunk:
        token_bytes, special = self._tokenizer.token_bytes, self._tokenizer.special_tokens
        tokens = tuple([sampled.token for sampled in samples])
        data = b"".join([token_bytes[token] for token in tokens if token not in special])
        return Chunk(index=self._index, text=self._utf8.decode(data), token_ids=tokens)

    def _append(self, sampled: Sampled) -> None:
        token = sampled.token
        opens_chat = self._opens_chat
        placeholder = self._rules.placeholders.get(token, "")
        hidden = sampled.finish == "stop" or token in self._tokenizer.special_tokens
        data = b"" if hidden else self._next_bytes(token)
        if data and self._utf8.getstate()[0] and not 0x80 <= data[0] < 0xC0:
            self._end_character()  # The unfinished character is broken, so this token starts after its U+FFFD.
        if placeholder or (sampled.finish and not data):
            self._end_character()
        position = self._released + len(self._held)
        self._tokens.append(HeldToken(sampled, position, position - self._placeholders_seen, opens_chat))
        self._held += self._utf8.decode(data, final=bool(sampled.finish)) + placeholder
        self._placeholders_seen += len(placeholder)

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
