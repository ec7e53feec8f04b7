"""The compiled grammars of a worker's jobs.

No two jobs share one. Copies of an llguidance matcher share its lexer, so one answer that exhausted the lexer's
limits would fail every other answer that has the same grammar.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from kvrelay.protocol.vocabulary import Vocabulary, new_matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


@dataclass(frozen=True, eq=False)
class CompiledGrammar:
    tokenizer: "LLTokenizer"
    matcher: "LLMatcher"
    """This stays at the start of the grammar. If the grammar did not compile, it is in an error state."""


class JobGrammars:
    """Any thread may call these methods. They are too slow for an event loop."""

    def __init__(self) -> None:
        self._vocabulary: Vocabulary | None = None
        self._tokenizer: LLTokenizer | None = None
        self._compiled: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        if vocabulary != self._vocabulary:
            self._tokenizer, self._vocabulary = vocabulary.load(), vocabulary

    def compile(self, job: str, grammar: str) -> CompiledGrammar:
        """Return a job's grammar. It is not compiled again while anything holds a reference to the result."""
        if compiled := self._compiled.get(job):
            return compiled
        if (tokenizer := self._tokenizer) is None:
            raise ValueError("the worker has been sent no vocabulary")
        compiled = self._compiled[job] = CompiledGrammar(tokenizer, new_matcher(tokenizer, grammar))
        return compiled
