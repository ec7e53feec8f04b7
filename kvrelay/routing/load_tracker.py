"""The load on a worker: the jobs that this gateway has placed there, and what the worker reports of the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.results import Role
from kvrelay.routing.costs import ComputeCosts
from kvrelay.routing.prefixes import PromptSet
from kvrelay.routing.views import WorkerLoad, WorkerView
from kvrelay.routing.work import Sparsity

Clock = Callable[[], float]

FIRST_GUESS_OUTPUT_TOKENS = 256


class Backlog:
    """The predicted work that is queued for one resource, which serves jobs in order."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._jobs: dict[str, float] = {}
        self._first_began_at = 0.0

    def add(self, job: str, seconds: float) -> None:
        if seconds:
            if not self._jobs:
                self._first_began_at = self._clock()
            self._jobs[job] = self._jobs.get(job, 0.0) + seconds

    def remove(self, job: str) -> None:
        if job in self._jobs:
            if job == next(iter(self._jobs)):
                self._first_began_at = self._clock()
            del self._jobs[job]

    @property
    def seconds(self) -> float:
        """The work that is left. A job that overruns its prediction does not shorten those behind it."""
        if not self._jobs:
            return 0.0
        first_s = next(iter(self._jobs.values()))
        return sum(self._jobs.values()) - min(self._clock() - self._first_began_at, first_s)


@dataclass(slots=True)
class _Entry:
    tokens: int
    keys: list[bytes]
    decodes: bool
    streaming: bool


class LoadTracker:
    """Tracks one worker's load. A job counts from `assign` until `forget`."""

    def __init__(self, clock: Clock, pool_tokens: int, block_tokens: int = BLOCK_TOKENS) -> None:
        self.reported = WorkerLoad()
        self.prompts = Backlog(clock)
        self.yielding_prompts = Backlog(clock)
        """These prompts let others go first, so they delay only another prompt that yields."""
        self.sending, self.receiving = Backlog(clock), Backlog(clock)
        self.answer_tokens = 0
        """The worker's decoding jobs have generated this many tokens. The code that receives them updates this."""
        self._entries: dict[str, _Entry] = {}
        self._prompt_blocks = PromptSet()
        self._block_tokens = block_tokens
        self._free_tokens = pool_tokens
        self._streams = self._decoding = self._context_tokens = 0

    @property
    def free_slots(self) -> int:
        return self.reported.slots - self.reported.other_jobs - len(self._entries)

    def assign(self, job: str, tokens: int, keys: list[bytes], *, computes: bool, decodes: bool) -> None:
        # A job that prefills and decodes here will be streaming before any later prompt starts.
        self._entries[job] = entry = _Entry(tokens, keys, decodes, streaming=decodes and computes)
        self._prompt_blocks.add(keys)
        self._count(entry, 1)

    def expect(self, job: str, seconds: float, yields: bool) -> None:
        """Add a job's predicted computing to the worker's backlog."""
        (self.yielding_prompts if yields else self.prompts).add(job, seconds)

    def begin(self, job: str) -> None:
        """Record that this worker has produced its first token for the job."""
        entry = self._entries[job]
        if entry.decodes and not entry.streaming:
            entry.streaming = True
            self._streams += 1
        self.prompts.remove(job)
        self.yielding_prompts.remove(job)

    def forget(self, job: str) -> None:
        for backlog in (self.prompts, self.yielding_prompts, self.sending, self.receiving):
            backlog.remove(job)
        if entry := self._entries.pop(job, None):
            self._prompt_blocks.remove(entry.keys)
            self._count(entry, -1)

    def view(self, worker: str, role: Role, costs: ComputeCosts, keys: list[bytes], yields: bool = False) -> WorkerView:
        """Return the worker as a new prompt with these block keys would find it."""
        reported = self.reported
        backlog_s = self.prompts.seconds + (self.yielding_prompts.seconds if yields else 0.0)
        shared_tokens = self._prompt_blocks.shared_blocks * self._block_tokens + reported.other_shared_tokens
        free_tokens = self._free_tokens - self.answer_tokens - reported.other_tokens + shared_tokens
        return WorkerView(
            id=worker,
            role=role,
            compute=costs,
            backlog_s=backlog_s + reported.other_backlog_s,
            streams=self._streams + reported.other_streams,
            decoding=self._decoding + reported.other_streams,
            context_tokens=self._context_tokens + self.answer_tokens + reported.other_context_tokens,
            free_tokens=free_tokens + self._prompt_blocks.overlap(keys) * self._block_tokens,
            free_slots=self.free_slots,
            shared_tokens=shared_tokens,
            first_end_steps=reported.first_end_steps,
            behind_window_tokens=self._behind_window_tokens(costs.sparsity) + reported.other_behind_window_tokens,
        )

    def _behind_window_tokens(self, sparsity: Sparsity) -> float:
        """The tracker has only the answers' total length, so it takes them to be equally long."""
        if not (sparsity.windowed_share and self._decoding):
            return 0.0
        answer = self.answer_tokens / self._decoding
        return sum(sparsity.behind_window(entry.tokens + answer) for entry in self._entries.values() if entry.decodes)

    def _count(self, entry: _Entry, sign: int) -> None:
        self._free_tokens -= sign * entry.tokens
        if entry.decodes:
            self._decoding += sign
            self._context_tokens += sign * entry.tokens
        if entry.streaming:
            self._streams += sign


class LinkLoad(NamedTuple):
    """The transfers that one from `source` to `receiver` queues behind: all from the first, and all to the second."""

    source: LoadTracker
    receiver: LoadTracker

    @property
    def backlog_s(self) -> float:
        return max(self.source.sending.seconds, self.receiver.receiving.seconds)

    def add(self, job: str, seconds: float) -> None:
        self.source.sending.add(job, seconds)
        self.receiver.receiving.add(job, seconds)

    def remove(self, job: str) -> None:
        self.source.sending.remove(job)
        self.receiver.receiving.remove(job)


class AnswerLengths:
    """Predicts an answer's length by a moving average, since most answers end well before `max_tokens`."""

    def __init__(self) -> None:
        self._mean: float = FIRST_GUESS_OUTPUT_TOKENS

    @property
    def expected(self) -> int:
        return round(self._mean) + 1

    def note(self, output_tokens: int) -> None:
        self._mean += (output_tokens - self._mean) / 8
