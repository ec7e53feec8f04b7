"""What a worker is asked to generate, and what it says back. Plain data that crosses process boundaries."""

from typing import Literal

from msgspec import Struct, field

from kvrelay.results import Codec, RestoreMethod

FinishReason = Literal["stop", "length"]
Activity = Literal["transfer", "projection", "recompute"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    seed: int = 0
    choice: int = 0
    """Which of a request's `n` answers this is. With the seed, it selects the noise."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    """How many of the likeliest tokens to list beside the chosen one's logprob; None for no logprobs."""


class Fork(Struct, frozen=True, omit_defaults=True):
    """Where a prompt parts from one before it, and one to come from it. It can save work, and changes no token."""

    block: int = 0
    tokens: list[int] = field(default_factory=list)
    """That block's in the earlier prompt."""
    next_block: int = 0


class Job(Struct, frozen=True):
    id: str
    prompt: list[int]
    sampling: Sampling
    tenant: str = ""
    restore_method: RestoreMethod = "auto"
    codec: Codec = "exact"
    answered: int = 0
    """How many of the prompt's last tokens are the start of the answer, from a worker that has gone."""
    background: bool = False
    """Every other job goes first."""
    reports_progress: bool = False
    yields: bool = False
    """Later prompts may go first, for a while."""
    version: str = ""
    """Of the weights. It may be left out where there is only one."""
    fork: Fork = Fork()

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - self.answered


class Sampled(Struct, frozen=True, array_like=True):
    token: int
    finish: FinishReason | None = None
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class TimedActivity(Struct, frozen=True, array_like=True):
    """A stretch of a restore. Machines' clocks differ, so it is timed back from the event that carries it."""

    activity: Activity
    began_ago_s: float
    ended_ago_s: float
    tokens: int
    transport: str = ""


class JobEvent(Struct, frozen=True, tag=True, array_like=True):
    job: str


class Reserved(JobEvent, frozen=True):
    """The job has its blocks, and waits for their state."""

    resident: int


class Offered(JobEvent, frozen=True):
    """Peers may now fetch the state of the job's first `tokens` tokens, which they get as it is computed."""

    tokens: int
    ready: int
    """How many need no computing."""
    hidden: int
    """How many can be had as hidden states too."""
    ready_in_s: float


class Fetched(JobEvent, frozen=True):
    """The source is no longer needed. These tokens came from it, and the worker computes any others."""

    kv: int = 0
    hidden: int = 0
    transport: str = ""
    wire_bytes: int = 0
    compressed: bool = False
    problem: str | None = None
    hidden_bytes: int = 0
    """The part of `wire_bytes` that was hidden states."""
    spans: tuple[TimedActivity, ...] = ()
    unfinished: tuple[Activity, ...] = ()
    """What the processor has yet to do. Its spans come with the worker's account, or with `Settled`."""


class Settled(JobEvent, frozen=True):
    """The restored state is in the worker's cache, and the job is over."""

    spans: tuple[TimedActivity, ...] = ()


class Progress(JobEvent, frozen=True):
    """So many of the prompt's tokens are done."""

    tokens: int


class PrefillStats(Struct, frozen=True):
    """What a worker had of a prompt's state, in tokens, and how long its first token took."""

    resident: int = 0
    cached: int = 0
    """The resident tokens that were already there when the job arrived."""
    queue_s: float = 0.0
    restore_s: float = 0.0
    """From being told to resume until it had all the state."""
    compute_s: float = 0.0
    loads: tuple[Fetched, ...] = ()
    """From its own lower tiers, each named as the `transport`. That time is part of `queue_s`."""
    spans: tuple[TimedActivity, ...] = ()


class Token(JobEvent, frozen=True):
    """A worker's first token of a job brings its account."""

    sampled: Sampled
    stats: PrefillStats | None = None


class Failed(JobEvent, frozen=True):
    reason: str
    in_step: bool = False
    """A step failed. The worker or another job may be the cause, so this job may succeed elsewhere."""
