"""What a worker is asked to generate, and the events that it sends back about each job."""

from typing import Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from kvrelay.cache.keys import CacheNamespace
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment, saved_slots
from kvrelay.results import Codec, RestoreMethod

FinishReason = Literal["stop", "length"]
Activity = Literal["transfer", "projection", "recompute", "prefill"]

LOGPROBS_PER_EVENT = 256
"""One event has the logprobs of at most this many prompt tokens."""


class Sampling(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    seed: int = 0
    choice: int = 0
    """This is the index of the answer among a request's `n`. With the seed, it selects the noise."""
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
    """This many top logprobs are listed beside the chosen token's. None turns logprobs off."""
    processed_logprobs: bool = False
    """Whether logprobs describe the distribution that was sampled, and not the model's own."""
    min_tokens: int = 0
    """No stop token is sampled until the answer has this many tokens."""
    grammar: str | None = None
    """The answer must match this llguidance grammar."""

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def needs_history(self) -> bool:
        """Whether the sampler's state is built from the sequence's earlier tokens."""
        return self.has_penalty or self.grammar is not None


class Fork(Struct, frozen=True, omit_defaults=True):
    """A hint about where related prompts part from this one. It can save work, and changes no token."""

    block: int = 0
    """This prompt parts from an earlier one inside this block."""
    tokens: list[int] = field(default_factory=list)
    """The earlier prompt has these tokens in that block."""
    next_block: int = 0
    """A later prompt will part from this one inside this block."""


class CacheSalt(Struct, frozen=True, array_like=True):
    """Only prompts with the same salt share the KV cache from `first_block` on."""

    salt: str
    first_block: int = 0
    """The blocks before this one belong to a named context, whose KV cache all of its tenant's requests share."""


class KeepWarm(Struct, frozen=True, array_like=True):
    """The KV cache of a prompt's first `tokens` tokens is evicted after any other, for `seconds`."""

    tokens: int
    seconds: float


class LayerRange(Struct, frozen=True, array_like=True):
    first_layer: int
    end_layer: int


class Job(Struct, frozen=True):
    """One answer of a request, as one worker sees it. A worker takes no two jobs with the same id at once."""

    id: str
    prompt: list[int]
    sampling: Sampling
    tenant: str = ""
    restore_method: RestoreMethod = "auto"
    codec: Codec = "exact"
    answered: int = 0
    """This many of the prompt's last tokens are the start of the answer, from a worker that has been lost."""
    background: bool = False
    """Every other job goes before a background job."""
    reports_progress: bool = False
    yields: bool = False
    """Later prompts may be prefilled before this one, up to a limit."""
    version: str = ""
    """This names the version of the weights. Empty means the version that the worker loaded last."""
    fork: Fork = Fork()
    stage: LayerRange | None = None
    """A reservation with this is a stage of a pipelined prefill, and computes these layers of its prompt."""
    priority: int = 0
    """Among one tenant's jobs, a lower number goes first."""
    cache_salt: CacheSalt | None = None
    keep_warm: KeepWarm | None = None
    prompt_logprobs: int | None = None
    """Each prompt token after the first gets its logprob, and this many top logprobs. None turns that off."""
    recipe: Recipe | None = None
    """The job runs on this compacted context. `prompt` then starts with a placeholder for each of the recipe's slots,
    in place of the recipe's tokens. Every count of the job's tokens, in a worker and in the router, is one of slots.
    """
    adapter: str = ""
    """This is the digest of the job's LoRA adapter, if it has one."""

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.recipe.segments if self.recipe else ()

    @property
    def saved_slots(self) -> int:
        return saved_slots(self.segments)

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length as its caller counts it."""
        return len(self.prompt) + self.saved_slots

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_tokens - self.answered

    @property
    def scores_prompt(self) -> bool:
        """Whether the worker that prefills must compute every position, since no cache holds logits."""
        return self.prompt_logprobs is not None

    def outranks(self, other: "Job") -> bool:
        """Return whether `priority` puts this job first. It compares no two tenants, nor a background job to others."""
        return self.priority < other.priority and self.tenant == other.tenant and self.background == other.background

    def compacted(self, recipe: Recipe) -> "Job":
        """Return this job in slots. Its prompt must start with the recipe's tokens, and go on beyond them."""
        saved, warm = saved_slots(recipe.segments), self.keep_warm
        return replace(
            self,
            prompt=[0] * recipe.slots + self.prompt[len(recipe.tokens) :],
            recipe=recipe,
            codec="exact",  # A segment's blocks also hold integers, which a lossy codec would change.
            keep_warm=warm and KeepWarm(max(recipe.slots, warm.tokens - saved), warm.seconds),
        )

    def residual(self) -> "Job":
        """Return the job that fetches the residual of this one's progressive restore, into this one's blocks."""
        return replace(self, id=residual_id(self.id), prompt=[], sampling=Sampling(1), restore_method="kv", answered=0)

    def cache_namespace(self, model: str) -> CacheNamespace:
        salt, first_block = (self.cache_salt.salt, self.cache_salt.first_block) if self.cache_salt else (None, 0)
        digests = self.recipe.digests() if self.recipe else {}
        return CacheNamespace(model, self.tenant, salt, first_block, digests, self.adapter)


def residual_id(job: str) -> str:
    return f"{job}-residual"


class Sampled(Struct, frozen=True, array_like=True, gc=False):
    token: int
    finish: FinishReason | None = None
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class TimedActivity(Struct, frozen=True, array_like=True):
    """An interval of a restore. Machines' clocks differ, so it is timed back from the event that carries it."""

    activity: Activity
    began_ago_s: float
    ended_ago_s: float
    tokens: int
    transport: str = ""


class JobEvent(Struct, frozen=True, tag=True, array_like=True):
    job: str


class Reserved(JobEvent, frozen=True):
    """The job has its blocks, and waits for their KV cache. The prefix cache supplied `resident` tokens."""

    resident: int


class Offered(JobEvent, frozen=True):
    """Peers may now fetch the KV cache of the job's first `tokens` tokens, which they get as it is computed."""

    tokens: int
    ready: int
    """This many tokens need no computing."""
    hidden: int
    """This many tokens can be fetched as hidden states too."""
    ready_in_s: float


class Fetched(JobEvent, frozen=True):
    """A restore no longer needs its source. These tokens came from it, and the worker computes any others."""

    kv: int = 0
    hidden: int = 0
    transport: str = ""
    wire_bytes: int = 0
    compressed: bool = False
    problem: str | None = None
    hidden_bytes: int = 0
    """This much of `wire_bytes` was hidden states."""
    spans: tuple[TimedActivity, ...] = ()
    unfinished: tuple[Activity, ...] = ()
    """The worker has yet to finish these. Their times come later, in `PrefillStats` or `Settled`."""
    lossy: bool = False
    """Whether the job's tokens from this worker see a codec's loss, until `BecameExact`."""
    residual_follows: bool = False
    """Whether the worker has started `Job.residual`, which reads the same offer. The source must then keep it."""


class BecameExact(JobEvent, frozen=True):
    """The job's later tokens see no lossy KV cache."""


class Settled(JobEvent, frozen=True):
    """A copied prefix is in the worker's prefix cache, and the job is over."""

    spans: tuple[TimedActivity, ...] = ()


class Progress(JobEvent, frozen=True):
    """This many of the prompt's tokens have been prefilled."""

    tokens: int
    packed_logprobs: bytes = b""
    """These are the prompt logprobs that the last of those positions gave.

    They stay packed while the message is decoded, so that a gateway can unpack one event at a time.
    """

    @classmethod
    def with_logprobs(cls, job: str, start: int, logprobs: tuple[Sampled, ...]) -> list["Progress"]:
        """Return the events that carry the logprobs from the positions `start` on."""
        parts = {i: logprobs[i : i + LOGPROBS_PER_EVENT] for i in range(0, len(logprobs), LOGPROBS_PER_EVENT)}
        return [cls(job, start + offset + len(part), msgpack.encode(part)) for offset, part in parts.items()]

    def logprobs_from(self, position: int) -> list[Sampled]:
        """Unpack the logprobs, leaving out those that positions before this one gave."""
        logprobs = msgpack.decode(self.packed_logprobs, type=list[Sampled])
        start = self.tokens - len(logprobs)
        assert start <= position
        return logprobs[position - start :]


class PrefillStats(Struct, frozen=True):
    """How much of a prompt's KV cache a worker had, in tokens, and where the time to its first token went."""

    resident: int = 0
    """The pool had these tokens when the job was admitted."""
    cached: int = 0
    """This many of the resident tokens were there already when the job arrived."""
    queue_s: float = 0.0
    restore_s: float = 0.0
    """This is the time from the order to resume until the restore was complete."""
    compute_s: float = 0.0
    loads: tuple[Fetched, ...] = ()
    """The loads came from the worker's own tiers, each named as the `transport`. Their time is part of `queue_s`."""
    spans: tuple[TimedActivity, ...] = ()
    compacted_tokens: int = 0
    """The worker built segments for this many of the context's tokens."""
    segment_losses: tuple[float, ...] = ()
    """A job that reports progress gets the loss of each segment of its compacted context."""


class Token(JobEvent, frozen=True, gc=False):
    """A job's first token on each worker comes with `stats`."""

    sampled: Sampled
    stats: PrefillStats | None = None
    drafted: int = 0
    accepted: int = 0
    """The first token of a step with a draft has that draft's counts."""


class Failed(JobEvent, frozen=True):
    reason: str
    retriable: bool = False
    """The worker or another job may be the cause, as when a step fails, so this job may succeed elsewhere."""
    is_grammar_error: bool = False
    """The job's grammar cannot be enforced, which the caller must mend."""
