"""What a gateway and a worker say to each other, on a channel that goes around Ray."""

from dataclasses import dataclass

from msgspec import Struct

from kvrelay.protocol.job import Failed, Fetched, Job, Offered, Progress, Reserved, Settled, Token
from kvrelay.results import Backend, Check, LinkStatus, Rank, Role, TierName, TierStatus, TransferResult
from kvrelay.routing.costs import ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.prefixes import Level
from kvrelay.routing.views import WorkerLoad
from kvrelay.transport.wire import CheckpointManifest, Identity, Peer


class WeightsRelease(Struct, frozen=True, order=True, array_like=True):
    """The version of the weights that new requests get, after so many updates."""

    number: int
    version: str

    def supersedes(self, other: "WeightsRelease") -> bool:
        """Workers that start with different weights are a mistake, which no order settles."""
        return self.number > 0 and self > other


def short_version(version: str) -> str:
    return version[:16]


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker says of itself once it is ready."""

    role: Role
    peer: Peer
    control_port: int
    identity: Identity
    """As it started."""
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
    immovable: str | None = None
    """Why its model's state cannot leave it."""
    followers: tuple[Rank, ...] = ()
    saved_update: str | None = None
    """The folder, on its node, of the update that an earlier service on this model ended with."""

    @property
    def id(self) -> str:
        return self.peer.worker


class WeightVersions(Struct, frozen=True, array_like=True):
    """A worker's weights: the latest release that it knows of, and the versions in its memory and on its disk."""

    release: WeightsRelease
    loaded: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()


class WorkerState(Struct, frozen=True, array_like=True):
    """The worker keeps this, so that all gateways agree on it and a new one finds it out."""

    role: Role
    weight_versions: WeightVersions
    draining: bool = False
    stuck: bool = False


class Command(Struct, frozen=True, tag=True, array_like=True):
    pass


class Attach(Command, frozen=True):
    """A gateway's first word. The boot id keeps it from taking a restarted worker for the old one."""

    boot_id: str


class Ping(Command, frozen=True):
    """Gets News. Each side gives the other up when these stop."""


class Generate(Command, frozen=True):
    job: Job


class Reserve(Command, frozen=True):
    job: Job


class Prefill(Command, frozen=True):
    job: Job


class Lend(Command, frozen=True):
    """Offer whatever of the job's prompt is cached."""

    job: Job


class Restore(Command, frozen=True):
    source: Peer
    offer: Offered


class Resume(Command, frozen=True):
    job: str
    first_token: int | None


class Settle(Command, frozen=True):
    job: str


class Free(Command, frozen=True):
    """Ends a job, a speed test or an upload if it has not ended. Each gets one."""

    job: str


class MeasureLink(Command, frozen=True):
    """Measure the link from this source again."""

    source: Peer


class KeepVersions(Command, frozen=True):
    """The latest release that this gateway knows of, and all the versions that it needs."""

    release: WeightsRelease
    versions: list[str]


class Query(Command, frozen=True):
    """Gets one Reply."""

    query: str


class GetStatus(Query, frozen=True):
    pass


class OpenLink(Query, frozen=True):
    source: Peer


class SetState(Query, frozen=True):
    role: Role | None = None
    draining: bool | None = None


class RunChecks(Query, frozen=True):
    pass


class Purge(Query, frozen=True):
    """Forget these blocks and all that follow from them, in every tier."""

    keys: list[bytes]


class Reset(Query, frozen=True):
    """For benchmarks: set the link limit, and perhaps empty the pool."""

    link_bytes_per_s: float | None
    evict: bool


class OpenSpeedTest(Query, frozen=True):
    """Be a test's source, or with a `source` its receiver."""

    test: str
    largest: int
    use_ucx: bool
    source: Peer | None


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
    upload: str
    piece: CheckpointChunk


class LoadUpload(Query, frozen=True):
    """Check it, load it, and keep it until it is forgotten."""

    upload: str


class LendWeights(Query, frozen=True):
    version: str


class FetchWeights(Query, frozen=True):
    manifest: CheckpointManifest


class LoadWeights(Query, frozen=True):
    version: str


class EraseWeights(Query, frozen=True):
    pass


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
    """The problem lies in the weights, and not in the worker."""
    version: str = ""
    manifest: CheckpointManifest | None = None
    transfer: WeightTransferStats | None = None


class StatusReply(Reply, frozen=True):
    requests: int
    prompts: int
    streams: int
    costs: ComputeCosts
    blocks_held: int
    blocks_cached: int
    links: list[LinkStatus]
    tiers: list[TierStatus]


class WorkerUpdate(Struct, frozen=True, tag=True, array_like=True):
    """What the scheduler should know. It rides along with other events, and comes before them."""

    state: WorkerState
    load: WorkerLoad
    costs: ComputeCosts
    link_costs: dict[str, LinkCosts]
    tier_costs: dict[TierName, LinkCosts]
    cached: dict[Level, list[bytes]]
    evicted: dict[Level, list[bytes]]


JobCommand = Generate | Reserve | Prefill | Lend | Restore | Resume | Settle | Free
AnyQuery = GetStatus | OpenLink | SetState | RunChecks | Purge | Reset | OpenSpeedTest | RunSpeedTest
WeightsQuery = PutWeights | LoadUpload | LendWeights | FetchWeights | LoadWeights | EraseWeights
ToWorker = Attach | Ping | JobCommand | MeasureLink | KeepVersions | AnyQuery | WeightsQuery
FromWorker = (
    Reserved | Offered | Fetched | Settled | Progress | Token | Failed | QueryResult | StatusReply | WorkerUpdate
)
