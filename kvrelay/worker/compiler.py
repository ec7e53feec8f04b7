"""Compiles a job's grammar before the engine gets the job, so that no step waits for that."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.engine.grammars import CompiledGrammar, Grammars
from kvrelay.protocol.vocabulary import Vocabulary


class GrammarCompiler:
    """One gateway's vocabulary and grammars go through one thread, in the order of their arrival."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._loading: Future[None] | None = None

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._loading = self._thread.submit(self._grammars.set_vocabulary, vocabulary)

    def find(self, grammar: str) -> CompiledGrammar | None:
        """Return the grammar if it is compiled already, for this gateway's vocabulary."""
        is_loaded = self._loading and self._loading.done() and not self._loading.exception()
        return self._grammars.find(grammar) if is_loaded else None

    async def compile(self, grammar: str) -> CompiledGrammar:
        """Raise ValueError if there is no usable vocabulary."""
        return await asyncio.wrap_future(self._thread.submit(self._compile, grammar))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> CompiledGrammar:
        if self._loading:
            self._loading.result()
        return self._grammars.compile(grammar)
