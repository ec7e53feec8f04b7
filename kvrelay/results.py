"""The types of a server's responses. gRPC, HTTP and the Python clients share these names and meanings."""

from dataclasses import dataclass
from typing import Literal, get_args

from kvrelay.errors import KvrelayError

Route = Literal["local", "remote", "stay"]
RouteOption = Literal["auto", Route]
RestoreMethod = Literal["auto", "kv", "hidden", "recompute"]
ContextKind = Literal["text", "system", "messages", "tokens", "unknown"]
"""`system` is a lone system message. `unknown` is text or tokens, from a release that did not record which."""
Codec = Literal["exact", "int8", "fp8", "progressive"]
Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)
Backend = Literal["tuned", "general"]
TierName = Literal["host", "disk"]
Requirement = Literal["ucx", "rdma"]
PoolForm = Literal["kv", "hidden", "hidden-fp8"]
Quantization = Literal["int8", "int4", "fp8"]
KVCacheDtype = Literal["auto", "fp8"]


@dataclass(frozen=True, kw_only=True)
class TokenSources:
    """Prompt tokens by how the decode worker got their KV cache. The four add up to the prompt's length."""

    resident: int = 0
    kv: int = 0
    hidden: int = 0
    computed: int = 0


@dataclass(frozen=True, kw_only=True)
class TierTokens:
    """Prompt tokens whose KV cache the prefilling worker loaded from its own host and disk tiers."""

    host: int = 0
    disk: int = 0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """A request's phases, in milliseconds. `restore` is the wait for KV cache that did not overlap the prefill."""

    queue: float = 0.0
    prefill: float = 0.0
    restore: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The milliseconds that the router predicted when it placed the request."""

    queue: float = 0.0
    prefill: float = 0.0
    restore: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """The draft tokens that were verified for all of a request's choices. Each accepted one saved a decode step."""

    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, kw_only=True)
class Report:
    """What the cluster did for a request, and why. A worker or transport that took no part is None."""

    route: str
    reason: str
    prefill_worker: str | None = None
    decode_worker: str | None = None
    transport: str | None = None
    wire_bytes: int = 0
    tokens: TokenSources
    ms: Timings
    predicted_ms: Prediction
    request_id: str = ""
    recoveries: int = 0
    """How often the answer moved to other workers. The fields above then describe its last placement."""
    loaded: TierTokens = TierTokens()
    weights_version: str = ""
    """The one version that every token of every choice came from."""
    prefill_workers: tuple[str, ...] = ()
    """The workers that computed the prompt, in the order of their layers. The last is `prefill_worker`."""
    speculation: Speculation = Speculation()
    exact_from_token: int | None = None
    """From this index of the answer on, no token saw a codec's loss. It is None if the last token did."""
    adapter: str | None = None
    """The name of the LoRA adapter that answered. It is None for the base model."""
    adapter_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that were prefix cache hits: their KV cache existed before the request arrived."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that was reasoning."""


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token_id: int
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, likeliest first."""
    token_bytes: bytes = b""
    """The token's exact bytes, which may be only part of a character."""
    text_offset: int = 0
    """Where the token starts in the text of its choice, in characters. It is 0 in `top`."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model made. In a stream, the parts with one `index` join up to give the call."""

    index: int = 0
    id: str = ""
    name: str = ""
    """Only a call's first part has this and `id`."""
    arguments: str = ""
    """A JSON object, as text."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One of a request's `n` answers."""

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: str | None = None
    """One of `stop`, `length` and `tool_calls`."""
    stop_string: str | None = None
    """The stop string that ended the choice, if one did."""
    reasoning: str = ""
    """What a reasoning model wrote before its answer. It is not part of `text`."""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_token_ids: tuple[int, ...] = ()
    """The prompt's tokens, if the request set `return_token_ids`, `echo` or `prompt_logprobs`."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """One for each prompt token after the first, which nothing predicts."""


@dataclass(frozen=True, kw_only=True)
class Chunk(Choice):
    """The next part of a choice. Its last chunk has `finish_reason`. The stream's last has `usage` and `report`."""

    usage: Usage | None = None
    report: Report | None = None


@dataclass(frozen=True, kw_only=True)
class Completion:
    choices: tuple[Choice, ...]
    usage: Usage
    report: Report

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text


@dataclass(frozen=True, kw_only=True)
class MarginNote:
    """The model's note on a question after segment `index` of a document. `usage` and `report` cover this note."""

    index: int
    segment_count: int
    tokens_read: int
    document_tokens: int
    text: str
    token_ids: tuple[int, ...]
    relevant: bool
    """Whether the model judged the note relevant. Only relevant notes go into the prompt of the final answer."""
    usage: Usage
    report: Report


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """The answer to a batch's prompt number `index`, or why there is none."""

    index: int
    completion: Completion | None = None
    error: KvrelayError | None = None


@dataclass(frozen=True, kw_only=True)
class Context:
    """Stored tokens that a request can put before its prompt. Times are seconds since 1970."""

    id: str
    name: str = ""
    tokens: int
    created_at: int
    expires_at: int
    tenant: str = ""
    other_tokenizer: bool = False
    """The context was made with another tokenizer than this server's, so requests here cannot use it."""
    version: int = 1
    """Each change of the content adds one."""
    kind: ContextKind = "unknown"
    sha256: str = ""
    """This is the hash of the text, or else of the messages or tokens as JSON with sorted keys and no spaces."""
    state_bytes: int = 0
    """One copy of the context's KV cache takes this much in the pool of one of this server's workers."""
    compact: float | None = None
    loss: float | None = None
    """This is the KL divergence that compacting was measured to cause, in nats. It is None if nothing is compacted."""


@dataclass(frozen=True, kw_only=True)
class ContextUsage:
    """What one tenant keeps in named contexts."""

    tenant: str
    contexts: int = 0
    tokens: int = 0
    charged_tokens: int = 0
    """The tokens that count against the quota. Contexts made with another tokenizer do not count."""
    quota_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class TierStatus:
    name: str
    tokens: int = 0
    bytes: int = 0
    capacity_bytes: int = 0
    bytes_per_s: float = 0.0
    """The read rate, as measured by recent loads."""
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A worker's measured seconds for each part of a step, and its chunked prefill size. See `ComputeCosts`."""

    step_s: float
    token_s: float
    pair_s: float
    stream_s: float
    context_s: float
    project_s: float
    chunk_tokens: int
    batch_factors: tuple[float, ...] = ()
    """A decode step's measured time as a multiple of its price, for batches of up to 1, 2, 4, 8, ... sequences."""
    expert_s: float = 0.0
    """Reading all the experts of a MoE takes this long. A step pays for those that its first row does not touch."""
    window_tokens: int = 0
    windowed_share: float = 0.0
    """This share of the attention layers attends to at most `window_tokens` tokens."""
    active_expert_share: float = 0.0
    """A token is routed to this share of the experts. It matters only if `expert_s` is above 0."""


@dataclass(frozen=True, kw_only=True)
class Rank:
    """The process of one tensor-parallel rank."""

    node: str
    pid: int


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    id: str
    role: str
    state: str
    """One of `ready`, `updating`, `draining`, `drained`, `unresponsive` and `dead`."""
    node: str
    pid: int
    device: str
    dtype: str
    kernels: str
    cores: tuple[int, ...] = ()
    requests: int = 0
    blocks_held: int = 0
    """KV cache blocks that requests or transfers are using. Blocks that are only cached do not count."""
    blocks_cached: int = 0
    blocks_total: int = 0
    tiers: tuple[TierStatus, ...] = ()
    prompts: int = 0
    """Requests that are waiting for prefill or in prefill."""
    streams: int = 0
    """Requests in decode."""
    calibration: Calibration | None = None
    backend: str = "tuned"
    """Either `tuned`, or `general` if transformers' own code runs the model."""
    ranks: tuple[Rank, ...] = ()
    """One entry for each tensor-parallel rank. `node`, `pid` and `cores` above are those of rank 0."""
    weights_versions: tuple[str, ...] = ()
    """The versions in memory. There are two from the loading of an update until the older one's requests end."""
    quantization: str | None = None
    """How the weights are quantized, in words, such as `awq int4, groups of 128`."""
    kv_cache_dtype: str = ""
    """Either `fp8`, or the same as `dtype`."""
    drafters: tuple[str, ...] = ()
    """What it speculates with: `suffix`, and `model` if it has a draft model."""
    adapter_versions: tuple[str, ...] = ()
    """The LoRA adapters in memory. One that is unloaded or replaced stays until its requests end."""

    @property
    def precision(self) -> str:
        """The dtype, followed by whatever is kept in fewer bits."""
        weights = f" with quantized weights ({self.quantization})" if self.quantization else ""
        cache = f" {'and' if weights else 'with'} an FP8 KV cache" if self.kv_cache_dtype == "fp8" else ""
        return self.dtype + weights + cache


@dataclass(frozen=True, kw_only=True)
class LinkStatus:
    source: str
    target: str
    transport: str
    wire_bytes: int = 0
    bytes_per_s: float = 0.0
    latency_s: float = 0.0
    """This and `bytes_per_s` are the receiver's recent measurements."""
    fallback: str | None = None
    """Why the link does not use the fastest transport that both ends have."""
    receiving_byte_s: float = 0.0
    """The compute time that the receiver loses for each byte received."""


@dataclass(frozen=True, kw_only=True)
class TransferResult:
    """The timing of one transfer size over one link. The bytes were checked on arrival."""

    source: str
    target: str
    transport: str
    layout: str
    """`contiguous` is one buffer into another; `paged` and `runs` are a pool's scattered or consecutive blocks."""
    bytes: int
    seconds: float
    bytes_per_s: float
    memcpy_bytes_per_s: float
    """The rate at which the receiver copies as many bytes within its own memory, which is the upper bound."""
    link_bytes_per_s: float | None = None
    """Between hosts, the rate that the receiver's network interface or RDMA ports report, if they do."""


@dataclass(frozen=True, kw_only=True)
class LoraAdapter:
    """An adapter that requests can name as their `model`."""

    name: str
    version: str
    """This is a hash of the adapter's content, whatever its name and its path."""
    rank: int
    """The largest rank that its config gives any module."""
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    model: str
    max_model_len: int
    block_tokens: int
    requests_in_flight: int = 0
    workers: tuple[WorkerStatus, ...] = ()
    links: tuple[LinkStatus, ...] = ()
    ready: bool = False
    missing: tuple[str, ...] = ()
    """A sentence for each worker, link, gateway or host that keeps the cluster from `ready`. It may still serve."""
    weights_version: str = ""
    """The version that new requests use."""
    adapters: tuple[LoraAdapter, ...] = ()


@dataclass(frozen=True, kw_only=True)
class WeightsUpdate:
    """A finished weight update. New requests now use `weights_version`."""

    weights_version: str
    size_bytes: int
    seconds: float
    workers: tuple[str, ...] = ()
    """The workers that have the new weights. Any other worker loads them before it is given requests."""
    transport: str | None = None
    bytes_per_s: float | None = None
    """This and `transport` describe the slowest transfer between workers, if there was one."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """One finding of `kvrelay doctor`."""

    subject: str
    topic: str
    level: str
    """One of `ok`, `warning` and `failure`."""
    finding: str
    advice: str = ""
