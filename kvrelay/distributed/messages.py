"""What a leader and a follower say to each other.

They say it on one channel, in order. So a follower has let go of a block, as a source or as a target, before it
hears of the block's next use, and the leader never has to wait for that.
"""

from msgspec import Struct

from kvrelay.cache.keys import Encoding
from kvrelay.kernels.batch import Span
from kvrelay.transport.wire import CheckpointManifest, Identity, Peer


class ShardInfo(Struct, frozen=True):
    """What a follower says of itself once it has its shard."""

    peer: Peer
    pid: int
    identity: Identity
    device: str
    pool_tokens: int


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class InitRank(Message, frozen=True):
    """Make a pool of so many blocks, and meet the other ranks."""

    blocks: int


class StoreEntry(Message, frozen=True):
    """An entry of the store through which torch.distributed's ranks find each other."""

    key: str
    value: bytes


class Forward(Message, frozen=True):
    version: str
    tokens: list[int]
    spans: list[Span]
    predict: list[int]


class Project(Message, frozen=True):
    """The hidden states follow as broadcasts."""

    version: str
    tokens: list[int]
    spans: list[Span]


class AddOffer(Message, frozen=True):
    """Serve an offer, of whose `tokens` the first `ready` are written."""

    offer: str
    blocks: list[int]
    ready: int
    tokens: int


class RemoveOffer(Message, frozen=True):
    offer: str


class WriteBlock(Message, frozen=True):
    block: int
    content: bytes


class CopyBlock(Message, frozen=True):
    source: int
    target: int


class UnloadVersion(Message, frozen=True):
    version: str


class CancelFetch(Message, frozen=True):
    query: int


class CloseLink(Message, frozen=True):
    """From either end: the links from this source are closed."""

    source: Peer


class Query(Message, frozen=True):
    """Gets one Answer."""

    query: int


class LoadShard(Query, frozen=True):
    pass


class LoadVersion(Query, frozen=True):
    """Load another version of the weights, from the leader's folder or, on another host, from its parcel."""

    version: str
    folder: str
    manifest: CheckpointManifest


class Sync(Query, frozen=True):
    pass


class ReadBlock(Query, frozen=True):
    block: int


class OpenLink(Query, frozen=True):
    source: Peer


class FetchHeads(Query, frozen=True):
    """Fetch your own heads of these tokens."""

    source: Peer
    offer: str
    start: int
    end: int
    blocks: list[int]
    encoding: Encoding


class QueryReply(Message, frozen=True):
    query: int
    problem: str | None = None
    link_broken: bool = False
    wire_bytes: int = 0
    content: bytes = b""
    loaded: ShardInfo | None = None


class DrainRequest(Message, frozen=True):
    """The follower has been told to stop, so the worker should drain."""


AnyQuery = LoadShard | LoadVersion | Sync | ReadBlock | OpenLink | FetchHeads
ToFollower = (
    InitRank
    | StoreEntry
    | Forward
    | Project
    | AddOffer
    | RemoveOffer
    | WriteBlock
    | CopyBlock
    | UnloadVersion
    | CancelFetch
    | CloseLink
    | AnyQuery
)
FromFollower = StoreEntry | QueryReply | CloseLink | DrainRequest
