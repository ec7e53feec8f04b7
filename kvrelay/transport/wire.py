"""The messages of a link. The worker that needs state dials the one that has it, and asks."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.cache.keys import Encoding, Form

Count = Annotated[int, Meta(ge=0)]

MAX_PIECE_BYTES = 8 << 20
MAX_PAYLOAD_BYTES = 2 * MAX_PIECE_BYTES - 64
"""An encoding can make a piece larger. With its stamp it fits a power of two, to which pinned memory is rounded."""


class Identity(Struct, frozen=True):
    """What two workers must have in common to use each other's state."""

    version: str
    dtype: str
    config: str
    weights: str
    """Empty, and then not compared, for a worker whose weights have been updated: each job names its own."""

    def without_weights(self) -> "Identity":
        return Identity(self.version, self.dtype, self.config, "")

    def difference(self, other: "Identity") -> str | None:
        for name in self.__struct_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs and (name != "weights" or (mine and theirs)):
                return f"they differ in {name} ({mine[:16]} and {theirs[:16]})"
        return None


class Peer(Struct, frozen=True):
    """Where a worker takes links. `boot_id` is random, so a restarted worker is never taken for the old one."""

    worker: str
    boot_id: str
    host: str
    port: int
    followers: tuple["Peer", ...] = ()
    """Its other ranks, in order."""


class CheckpointManifest(Struct, frozen=True):
    """Files that a peer has lent."""

    peer: Peer
    name: str
    sizes: list[int]


class HeadSlice(Struct, frozen=True, array_like=True):
    """One `of` so many equal slices of a pool's heads."""

    index: Count
    count: Annotated[int, Meta(ge=1)]

    def block_indices(self, blocks: Sequence[int]) -> Sequence[int]:
        """Where these blocks have the slice, in `PageStore.cut(of)`."""
        return blocks if self.count == 1 else [block * self.count + self.index for block in blocks]


ALL_HEADS = HeadSlice(0, 1)


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    boot_id: str
    """That of the worker being dialled."""
    identity: Identity
    ucx_address: bytes | None
    ucx_tag: Count
    staged: bool = False
    """Keep payloads in host memory, since UCX failed with the device's."""


class Fetch(Message, frozen=True):
    """Send me every layer of an offer's tokens from `start`, the first of a block, to `end - 1`."""

    number: int
    offer: str
    form: Form
    start: Count
    end: Count
    encoding: Encoding
    piece_bytes: Annotated[int, Meta(gt=0, le=MAX_PIECE_BYTES)]
    """How much suits one message on this link, before encoding."""
    heads: HeadSlice = ALL_HEADS


class Probe(Message, frozen=True):
    """Send me this many bytes, so that I can time them."""

    number: int
    size: Count


class ReadFile(Message, frozen=True):
    """Send me these bytes of a file that you have lent."""

    number: int
    file: str
    start: Count
    size: Annotated[int, Meta(gt=0, le=MAX_PIECE_BYTES)]


class Withdraw(Message, frozen=True):
    number: int


class Welcome(Message, frozen=True):
    ucx_address: bytes | None


class Refusal(Message, frozen=True):
    reason: str


class Piece(Message, frozen=True):
    """Announces a payload: a probe's or a file's bytes, or a fetch's next layers as PageStore.read lays them out."""

    number: int
    layers: Count
    size: Count
    ready_at: Annotated[float, Meta(ge=-1e10, le=1e10)]  # an infinite time or a NaN would spoil the measured rate
    """By the sender's clock. With it, the receiver can tell a slow link from a source that had nothing to send."""


class Abandoned(Message, frozen=True):
    """No more of this fetch will come."""

    number: int
    reason: str


FromReceiver = Hello | Fetch | Probe | ReadFile | Withdraw
FromSource = Welcome | Refusal | Piece | Abandoned
