"""The messages between a leader and a follower.

They travel in order on one channel. A follower therefore learns that an offer or a fetch has ended before it learns of
the blocks' next use. A write from a link cannot always be stopped, so the leader also pins a fetch's blocks until every
follower has replied to it.
"""

from collections.abc import Iterator

from msgspec import Struct

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.keys import Encoding, Form
from kvrelay.distributed.spans import SentSpans
from kvrelay.kernels.batch import Span
from kvrelay.transport.wire import CheckpointManifest, Identity, Peer

BLOCK_PIECE_BYTES = 8 << 20
"""A snapshot can be larger than a channel's longest message, so a block travels in pieces."""


class ShardInfo(Struct, frozen=True):
    """A follower reports this once it has loaded its shard of the model."""

    peer: Peer
    relay: Peer
    pid: int
    identity: Identity
    device: str
    pool_tokens: int
    replayable: bool


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class InitRank(Message, frozen=True):
    """Allocate pools of these many blocks, and join the process group."""

    blocks: dict[Form, int]


class Contribution(Message, frozen=True):
    """One rank's answer in an all-gather of the load. The leader passes a follower's on to the others."""

    rank: int
    topic: str
    content: bytes


class StoreEntry(Message, frozen=True):
    """An entry of the rendezvous store, through which torch.distributed's ranks find each other."""

    key: str
    value: bytes


class CaptureGraphs(Message, frozen=True):
    version: str


class Forward(Message, frozen=True):
    """Run a forward pass. Its tokens follow as a broadcast, since the leader's host may not have seen them yet."""

    version: str
    spans: SentSpans
    predict: list[int]
    watched: bool
    """Whether the leader watches each layer. No rank may then replay a graph, whose collectives have other sizes."""
    scored: list[int]
    """This is `ScoredRows.counts`, or empty. Each rank computes its share of those logits for the leader."""


class AcceptDrafts(Message, frozen=True):
    version: str
    accepted: list[int]


class Project(Message, frozen=True):
    """Project hidden states into the KV cache. The hidden states themselves follow as broadcasts."""

    version: str
    tokens: list[int]
    spans: list[Span]


class AddOffer(Message, frozen=True):
    """Serve these blocks to peers. The first `ready` of the offer's `tokens` are already written."""

    offer: str
    blocks: list[int]
    ready: int
    tokens: int
    window_blocks: list[int] = []
    snapshot: list[int] = []
    has_snapshot: bool = False
    """The leader sends the message again with this, once the snapshot's slot is written."""


class RemoveOffer(Message, frozen=True):
    offer: str


class WriteBlock(Message, frozen=True):
    """The next piece of this rank's slice of a block. No other block's pieces come between."""

    form: Form
    block: int
    piece: bytes


class CopyBlock(Message, frozen=True):
    form: Form
    source: int
    target: int


class UnloadVersion(Message, frozen=True):
    version: str


class EndFetch(Message, frozen=True):
    """Cancel the FetchHeads with this id if it still runs, and stop passing its blocks on to the next replica."""

    query: int


class CloseLink(Message, frozen=True):
    """The links from `source` are closed. The leader or a follower may send this."""

    source: Peer


class Query(Message, frozen=True):
    """A command that each follower answers with one QueryReply, which carries the same `query` id."""

    query: int


class LoadShard(Query, frozen=True):
    pass


class LoadVersion(Query, frozen=True):
    """Load another version of the weights from `folder`, or fetch it with `manifest` if that is on another host."""

    version: str
    folder: str
    manifest: CheckpointManifest
    copy_id: str = ""
    """This names the files that the leader has hashed. A follower that reads those very files need not hash them."""


class Sync(Query, frozen=True):
    """A barrier: the reply shows that the follower has handled every earlier message."""


class ReadBlock(Query, frozen=True):
    """The follower sends its slice of the block as BlockPieces, and then replies."""

    form: Form
    block: int


class OpenLink(Query, frozen=True):
    source: Peer
    relays: list[Peer]


class FetchHeads(Query, frozen=True):
    """Fetch this rank's heads of tokens `start` to `end - 1` into `blocks`."""

    source: Peer
    offer: str
    form: Form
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
    """The leader fills this in from the BlockPieces."""
    loaded: ShardInfo | None = None


class BlockPiece(Message, frozen=True):
    """A piece of the block that the follower's next QueryReply is about."""

    content: bytes


class DrainRequest(Message, frozen=True):
    """The follower has received SIGTERM, so the whole worker should drain."""


AnyQuery = LoadShard | LoadVersion | Sync | ReadBlock | OpenLink | FetchHeads
ModelCommand = InitRank | CaptureGraphs | Forward | AcceptDrafts | Project | CopyBlock | UnloadVersion
BlockAccess = AddOffer | ReadBlock | WriteBlock | FetchHeads
"""These commands use blocks outside the compute thread, so they wait for the writes that are queued on it."""
CacheCommand = BlockAccess | RemoveOffer | EndFetch | CloseLink
ToFollower = ModelCommand | CacheCommand | AnyQuery | StoreEntry | Contribution
FromFollower = StoreEntry | Contribution | QueryReply | BlockPiece | CloseLink | DrainRequest


def block_pieces(content: BlockBytes) -> Iterator[bytes]:
    for start in range(0, len(content), BLOCK_PIECE_BYTES):
        yield content[start : start + BLOCK_PIECE_BYTES].tobytes()
