"""Compiles a job's grammar before the engine gets the job, so that no step waits for that."""

import asyncio
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.engine.grammars import CompiledGrammar, JobGrammars
from kvrelay.protocol.job import Job
from kvrelay.protocol.vocabulary import Vocabulary


class GrammarCompiler:
    """Compiles for one gateway. Each tenant has a thread of its own, so its grammars wait only for each other."""

    def __init__(self, grammars: JobGrammars) -> None:
        self._grammars = grammars
        self._vocabulary_thread = ThreadPoolExecutor(1, "vocabulary")
        self._tenant_threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1, "grammars"))
        self._loading: Future[None] | None = None

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._loading = self._vocabulary_thread.submit(self._grammars.set_vocabulary, vocabulary)

    async def compile(self, job: Job, grammar: str) -> CompiledGrammar:
        """Raise ValueError if there is no usable vocabulary."""
        return await asyncio.wrap_future(self._tenant_threads[job.tenant].submit(self._compile, job.id, grammar))

    def close(self) -> None:
        for thread in (self._vocabulary_thread, *self._tenant_threads.values()):
            thread.shutdown(wait=False, cancel_futures=True)

    def _compile(self, job: str, grammar: str) -> CompiledGrammar:
        if self._loading:
            self._loading.result()
        return self._grammars.compile(job, grammar)
