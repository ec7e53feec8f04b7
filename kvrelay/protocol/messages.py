"""The messages between a gateway and a worker, sent on a direct channel and not through Ray. See also job.py."""

from dataclasses import dataclass, field

from msgspec import Struct

from kvrelay.models.lora.files import VERSION_PREFIX
from kvrelay.protocol.adapters import NO_ADAPTERS, AdapterRelease
from kvrelay.protocol.job import BecameExact, Failed, Fetched, Job, Offered, Progress, Reserved, Settled, Token
from kvrelay.protocol.vocabulary import Vocabulary
from kvrelay.results import Backend, Calibration, Check, LinkStatus, Rank, Role, TierName, TierStatus, TransferResult
from kvrelay.routing.costs import ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.prefixes import Level
from kvrelay.routing.views import WorkerLoad
from kvrelay.transport.wire import CheckpointManifest, Identity, Peer


class WeightsRelease(Struct, frozen=True, order=True, array_like=True):
    """The version of the weights that new requests get. `number` counts the updates that led to it."""

    number: int
    version: str

    def supersedes(self, other: "WeightsRelease") -> bool:
        """Return whether this release is later. Initial weights never win: workers that differ in them are an error."""
        return self.number > 0 and self > other


def short_version(version: str) -> str:
    return version.removeprefix(VERSION_PREFIX)[:16]


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's description of itself, given once it is ready."""

    role: Role
    peer: Peer
    control_port: int
    identity: Identity  # with the weights that the worker started on
    pid: int
    device: str
    kernels: str
    cores: tuple[int, ...]
    has_ucx: bool
    blocks: int
    release: WeightsRelease
    costs: ComputeCosts
    sizes: StateSizes
    backend: Backend = "tuned"
    immovable: str | None = None  # why this model's KV cache cannot be transferred, if it cannot
    followers: tuple[Rank, ...] = ()
    processor: str = ""
    """This names the worker's GPU, or for a CPU worker its host, whose workers lend each other their cores."""
    saved_update: str | None = None
    """The folder, on the worker's node, of the last weight update of an earlier service on this model."""
    saved_adapters: dict[str, str] = field(default_factory=dict)
    """The folders, by name, of the adapters that an earlier service on this model ended with."""
    adapters: AdapterRelease = NO_ADAPTERS
    drafters: tuple[str, ...] = ()
    cannot_compact: str | None = None  # why this worker cannot serve compacted contexts, if it cannot
    former_cache_names: tuple[str, ...] = ()
    """The disk cache may hold an earlier release's blocks of the initial weights under these cache names."""

    @property
    def id(self) -> str:
        return self.peer.worker


class WeightVersions(Struct, frozen=True, array_like=True):
    """The latest releases that a worker knows of, and the versions of weights and adapters in memory and on disk."""

    release: WeightsRelease
    loaded: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()
    adapters: AdapterRelease = NO_ADAPTERS


class WorkerState(Struct, frozen=True, array_like=True):
    """The worker owns this state, so that all gateways agree on it and a new gateway can learn it."""

    role: Role
    weight_versions: WeightVersions
    draining: bool = False
    stuck: bool = False


class Command(Struct, frozen=True, tag=True, array_like=True):
    """A message from a gateway to a worker."""


class Attach(Command, frozen=True):
    """A gateway's first message. The boot id keeps it from mistaking a restarted worker for the old one."""

    boot_id: str


class Ping(Command, frozen=True):
    """The worker replies with a WorkerUpdate. Each side treats the other as dead when this exchange stops."""


class SetVocabulary(Command, frozen=True):
    """This comes before a connection's first job with a grammar, so that workers need not load a tokenizer."""

    vocabulary: Vocabulary


class Generate(Command, frozen=True):
    """Prefill and decode the job on this worker, with no hand-off."""

    job: Job


class Reserve(Command, frozen=True):
    """Allocate blocks for the KV cache that a Restore will bring, and answer Reserved."""

    job: Job


class Prefill(Command, frozen=True):
    """Offer the prompt's KV cache to peers, compute it, and sample the first token."""

    job: Job


class Lend(Command, frozen=True):
    """Offer the cached part of the job's prompt to peers, and compute nothing."""

    job: Job


class Restore(Command, frozen=True):
    """Fill the reserved blocks from the source's offer, or by recomputing, and answer Fetched."""

    source: Peer
    offer: Offered


class Resume(Command, frozen=True):
    """Decode after a restore. With no `first_token`, the worker samples that token itself."""

    job: str
    first_token: int | None


class Settle(Command, frozen=True):
    """End a prefix copy: finish the restore, keep its blocks cached, and answer Settled."""

    job: str


class HoldWhileIdle(Command, frozen=True):
    """Only a residual still reads this offer, so end it as soon as another job needs blocks."""

    job: str


class Free(Command, frozen=True):
    """Stop a job, a speed test or an upload if it is running, and free what it holds. Each of them gets one Free."""

    job: str


class MeasureLink(Command, frozen=True):
    """Measure the link from this source again."""

    source: Peer


class KeepVersions(Command, frozen=True):
    """Keep the versions of weights and adapters that this gateway needs. The releases are the latest that it knows."""

    release: WeightsRelease
    versions: list[str]
    adapters: AdapterRelease = NO_ADAPTERS


class Query(Command, frozen=True):
    """A command that gets one Reply, with the same `query` id."""

    query: str


class GetStatus(Query, frozen=True):
    """Reply with a StatusReply."""


class OpenLink(Query, frozen=True):
    source: Peer


class SetState(Query, frozen=True):
    role: Role | None = None
    draining: bool | None = None


class RunChecks(Query, frozen=True):
    """Run the checks of `kvrelay doctor`."""


class Purge(Query, frozen=True):
    """Remove these blocks, and every block that extends them, from every cache tier."""

    keys: list[bytes]


class Reset(Query, frozen=True):
    """Set the link limit, and with `evict` drop the pool's unused blocks. Only benchmarks and tests send this."""

    link_bytes_per_s: float | None
    evict: bool


class OpenSpeedTest(Query, frozen=True):
    """Open a link speed test as its sender, or as its receiver if `source` is given."""

    test: str
    largest: int
    use_ucx: bool
    source: Peer | None
    times_pool: bool = False
    """Whether to time the copy from pool to pool too, if the two workers hand off that way."""


class RunSpeedTest(Query, frozen=True):
    test: str
    size: int


class CheckpointChunk(Struct, frozen=True):
    """The next bytes of one of a checkpoint's files."""

    file: int = 0
    data: bytes = b""
    crc32: int | None = None
    config: str | None = None
    last: bool = False
    model_file: str = ""
    """The name of a tokenizer or config file. The gateway checks those, and no worker gets them."""
    model_file_data: bytes = b""


class PutWeights(Query, frozen=True):
    """Add to an upload. An adapter's upload has an id that starts as an adapter's version does."""

    upload: str
    chunk: CheckpointChunk


class LoadUpload(Query, frozen=True):
    """Check and load an uploaded checkpoint, and keep it until the upload's Free."""

    upload: str


class LendWeights(Query, frozen=True):
    version: str


class FetchWeights(Query, frozen=True):
    manifest: CheckpointManifest


class LoadWeights(Query, frozen=True):
    version: str


class SwitchAdapters(Query, frozen=True):
    """Take this release, unless the worker has one with the same number or a later one. The reply is then `refused`."""

    release: AdapterRelease


class EraseWeights(Query, frozen=True):
    """Save the current update and adapters, and delete all other weight files, because the service is ending."""


class WeightTransferStats(Struct, frozen=True):
    transport: str
    bytes_per_s: float


class Reply(Struct, frozen=True, tag=True, array_like=True):
    query: str


class QueryResult(Reply, frozen=True):
    problem: str | None = None
    peer: Peer | None = None
    results: tuple[TransferResult, ...] = ()
    checks: tuple[Check, ...] = ()
    refused: bool = False
    """Whether the problem lies in the weights, and not in the worker."""
    version: str = ""
    manifest: CheckpointManifest | None = None
    transfer: WeightTransferStats | None = None


class StatusReply(Reply, frozen=True):
    requests: int
    prompts: int
    streams: int
    calibration: Calibration
    blocks_held: int
    blocks_cached: int
    links: list[LinkStatus]
    tiers: list[TierStatus]


class WorkerUpdate(Struct, frozen=True, tag=True, array_like=True):
    """A worker's load, costs and cache changes, for the router. It comes first in a batch of events."""

    state: WorkerState | None
    """This is None if it has not changed. It lists every adapter, and updates are frequent."""
    load: WorkerLoad
    costs: ComputeCosts
    link_costs: dict[str, LinkCosts]
    tier_costs: dict[TierName, LinkCosts]
    cached: dict[Level, list[bytes]]
    evicted: dict[Level, list[bytes]]


StartJob = Generate | Reserve | Prefill | Lend
JobCommand = StartJob | Restore | Resume | Settle | HoldWhileIdle | Free
AnyQuery = GetStatus | OpenLink | SetState | RunChecks | Purge | Reset | OpenSpeedTest | RunSpeedTest
WeightsQuery = PutWeights | LoadUpload | LendWeights | FetchWeights | LoadWeights | EraseWeights
VersionCommand = KeepVersions | SwitchAdapters | WeightsQuery
ToWorker = Attach | Ping | SetVocabulary | JobCommand | MeasureLink | AnyQuery | VersionCommand
FromWorker = (
    Reserved
    | Offered
    | Fetched
    | BecameExact
    | Settled
    | Progress
    | Token
    | Failed
    | QueryResult
    | StatusReply
    | WorkerUpdate
)
