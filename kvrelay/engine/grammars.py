"""A worker's compiled grammars. A job gets a copy of one, which then follows that job's answer.

The engine imports llguidance only once it meets a grammar, because the GPU check must run on machines without it.
"""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from kvrelay.protocol.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT_GRAMMARS = 64
"""This many of the latest grammars stay compiled after their jobs have ended."""


@dataclass(frozen=True, eq=False)
class CompiledGrammar:
    tokenizer: "LLTokenizer"
    matcher: "LLMatcher"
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
        from llguidance import LLMatcher, LLParserLimits

        if compiled := self.find(grammar):
            return compiled
        if self._tokenizer is None:
            raise ValueError("the worker has been sent no vocabulary")
        limits = LLParserLimits(verbose_errors=False)  # A verbose error would quote the grammar and the answer.
        compiled = CompiledGrammar(self._tokenizer, LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        with self._lock:
            self._in_use[grammar] = compiled
            self._keep(grammar, compiled)
        return compiled

    def _keep(self, grammar: str, compiled: CompiledGrammar) -> None:
        self._latest.pop(grammar, None)
        self._latest[grammar] = compiled
        if len(self._latest) > KEPT_GRAMMARS:
            del self._latest[next(iter(self._latest))]
