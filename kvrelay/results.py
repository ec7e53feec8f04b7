"""What a server answers with. The protocols and the Python clients share these names and meanings."""

from dataclasses import dataclass
from typing import Literal, get_args

from kvrelay.errors import KvrelayError

Route = Literal["local", "remote", "stay"]
RouteOption = Literal["auto", Route]
RestoreMethod = Literal["auto", "kv", "hidden", "recompute"]
Codec = Literal["exact", "int8", "fp8"]
Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)
Backend = Literal["tuned", "general"]
TierName = Literal["host", "disk"]
Requirement = Literal["ucx", "rdma"]
PoolForm = Literal["kv", "hidden", "hidden-fp8"]


@dataclass(frozen=True, kw_only=True)
class TokenSources:
    """How the decoding worker came by the prompt's state. The four add up to the prompt's length."""

    resident: int = 0
    kv: int = 0
    hidden: int = 0
    computed: int = 0


@dataclass(frozen=True, kw_only=True)
class TierTokens:
    """Prompt tokens that the worker which computed the prompt loaded from its own lower tiers."""

    host: int = 0
    disk: int = 0


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Milliseconds. `restore` is the wait for state that prefill did not hide."""

    queue: float = 0.0
    prefill: float = 0.0
    restore: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The milliseconds that the scheduler expected when it placed the request."""

    queue: float = 0.0
    prefill: float = 0.0
    restore: float = 0.0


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


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens whose state existed before the request came."""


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
class Choice:
    """One of a request's `n` answers."""

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: str | None = None
    """Either `stop` or `length`."""


@dataclass(frozen=True, kw_only=True)
class Chunk(Choice):
    """The next part of a choice. A choice's last has `finish_reason`; the stream's, `usage` and `report`."""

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
    """What the model made of a question after segment `index` of a document. `usage` and `report` are its own."""

    index: int
    segment_count: int
    tokens_read: int
    document_tokens: int
    text: str
    token_ids: tuple[int, ...]
    relevant: bool
    """As the model judged it. Only relevant notes are shown to it with the question."""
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


@dataclass(frozen=True, kw_only=True)
class ContextUsage:
    """What one tenant keeps in named contexts."""

    tenant: str
    contexts: int = 0
    tokens: int = 0
    charged_tokens: int = 0
    """What counts against the quota. Contexts of another tokenizer do not."""
    quota_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class TierStatus:
    name: str
    tokens: int = 0
    bytes: int = 0
    capacity_bytes: int = 0
    bytes_per_s: float = 0.0
    """As loads have lately measured it."""
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The seconds that a worker has measured for each part of a step, and the most prompt tokens in one."""

    step_s: float
    token_s: float
    pair_s: float
    stream_s: float
    context_s: float
    project_s: float
    chunk_tokens: int


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One of a worker's processes."""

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
    """Held by requests or transfers, not merely cached."""
    blocks_cached: int = 0
    blocks_total: int = 0
    tiers: tuple[TierStatus, ...] = ()
    prompts: int = 0
    """Its requests whose prompts are waiting or being computed."""
    streams: int = 0
    """Those that it is decoding."""
    calibration: Calibration | None = None
    backend: str = "tuned"
    """Or `general`, where transformers' own code runs the model."""
    ranks: tuple[Rank, ...] = ()
    """As many as its degree of tensor parallelism. `node`, `pid` and `cores` are the first one's."""
    weights_versions: tuple[str, ...] = ()
    """Those in its memory: two while an update is loaded, and until the older one's requests have ended."""


@dataclass(frozen=True, kw_only=True)
class LinkStatus:
    source: str
    target: str
    transport: str
    wire_bytes: int = 0
    bytes_per_s: float = 0.0
    latency_s: float = 0.0
    """With `bytes_per_s`, as the receiver has lately measured it."""
    fallback: str | None = None
    """Why it runs over plain TCP although both ends have UCX."""
    receiving_byte_s: float = 0.0
    """The time that each byte takes from the receiver's computing."""


@dataclass(frozen=True, kw_only=True)
class TransferResult:
    """One size over one link. The bytes were checked on arrival."""

    source: str
    target: str
    transport: str
    layout: str
    """`contiguous` is one buffer into another; `paged` is one pool's scattered pages into another's."""
    bytes: int
    seconds: float
    bytes_per_s: float
    memcpy_bytes_per_s: float
    """The receiver copying as many bytes within its own memory: the ceiling."""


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
    """A sentence for each worker, link, gateway or host that keeps it from being `ready`. It may serve all the same."""
    weights_version: str = ""
    """The one that new requests get."""


@dataclass(frozen=True, kw_only=True)
class WeightsUpdate:
    """New requests now get `weights_version`."""

    weights_version: str
    size_bytes: int
    seconds: float
    workers: tuple[str, ...] = ()
    """Those that have it. Any other gets it before it is given work."""
    transport: str | None = None
    bytes_per_s: float | None = None
    """With `transport`, of the slowest transfer between workers, if there was any."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """One of the doctor's findings."""

    subject: str
    topic: str
    level: str
    """One of `ok`, `warning` and `failure`."""
    finding: str
    advice: str = ""
