"""What a worker is asked to generate, and what it says back. Plain data that crosses process boundaries."""

from typing import Literal

from msgspec import Struct, field

FinishReason = Literal["stop", "length"]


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


class Job(Struct, frozen=True):
    id: str
    prompt: list[int]
    sampling: Sampling
    tenant: str = ""


class Sampled(Struct, frozen=True, array_like=True):
    token: int
    finish: FinishReason | None = None
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class Account(Struct, frozen=True):
    """How a worker came by a prompt's state, in tokens, and how long that took."""

    resident: int = 0
    cached: int = 0
    """The resident tokens that were already there when the job arrived."""
    received: int = 0
    computed: int = 0
    queue_s: float = 0.0
    compute_s: float = 0.0


class JobEvent(Struct, frozen=True, tag=True, array_like=True):
    job: str


class Reserved(JobEvent, frozen=True):
    """The job has its blocks, and waits for their state."""


class Offered(JobEvent, frozen=True):
    """Peers may now fetch the job's state, which they get as it is computed."""


class Restored(JobEvent, frozen=True):
    """Fetching is over. After a `problem`, the worker computes what it still lacks."""

    transport: str = ""
    wire_bytes: int = 0
    waited_s: float = 0.0
    problem: str | None = None


class Token(JobEvent, frozen=True):
    """A worker's first token of a job brings its account."""

    sampled: Sampled
    account: Account | None = None


class Failed(JobEvent, frozen=True):
    reason: str
