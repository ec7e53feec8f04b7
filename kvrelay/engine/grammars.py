"""A worker's compiled grammars. A job gets a copy of one, which then follows that job's answer."""

import threading
from dataclasses import dataclass
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.protocol.vocabulary import Vocabulary

KEPT_GRAMMARS = 64
"""This many of the latest grammars stay compiled after their jobs have ended."""
LIMITS = LLParserLimits(verbose_errors=False)
"""These are llguidance's default limits. A verbose error would quote the grammar and the answer."""


@dataclass(frozen=True, eq=False)
class CompiledGrammar:
    tokenizer: LLTokenizer
    matcher: LLMatcher
    """This stays at the start of the grammar. If the grammar did not compile, it is in an error state."""


class Grammars:
    """Any thread may call these methods. `compile` and `set_vocabulary` are too slow for an event loop."""

    def __init__(self) -> None:
        self._vocabulary: Vocabulary | None = None
        self._tokenizer: LLTokenizer | None = None
        self._in_use: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        self._latest: dict[str, CompiledGrammar] = {}
        self._lock = threading.Lock()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        if vocabulary != self._vocabulary:
            tokenizer = vocabulary.load()
            with self._lock:
                self._vocabulary, self._tokenizer = vocabulary, tokenizer
                self._in_use.clear()
                self._latest.clear()

    def find(self, grammar: str) -> CompiledGrammar | None:
        """Return a grammar that is among the latest, or to which anything still holds a reference."""
        with self._lock:
            if compiled := self._in_use.get(grammar):
                self._keep(grammar, compiled)
            return compiled

    def compile(self, grammar: str) -> CompiledGrammar:
        if compiled := self.find(grammar):
            return compiled
        if self._tokenizer is None:
            raise ValueError("the worker has been sent no vocabulary")
        compiled = CompiledGrammar(self._tokenizer, LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS))
        with self._lock:
            self._in_use[grammar] = compiled
            self._keep(grammar, compiled)
        return compiled

    def _keep(self, grammar: str, compiled: CompiledGrammar) -> None:
        self._latest.pop(grammar, None)
        self._latest[grammar] = compiled
        if len(self._latest) > KEPT_GRAMMARS:
            del self._latest[next(iter(self._latest))]
