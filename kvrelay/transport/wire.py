"""The messages of a link. The worker that needs state dials the one that has it, and asks."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]

MAX_PAYLOAD_BYTES = 16 << 20
STAMP_BYTES = 8
"""Each payload ends with its number on the link, because UCX lets a short message complete a longer receive."""
PROBE_BYTES = 64 << 10
"""The first payload. It proves the path for large messages before a request depends on it."""


class Identity(Struct, frozen=True):
    """What two workers must have in common to use each other's state."""

    version: str
    dtype: str
    config: str
    weights: str

    def difference(self, other: "Identity") -> str | None:
        for name in self.__struct_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs:
                return f"they differ in {name} ({mine[:16]} and {theirs[:16]})"
        return None


class Peer(Struct, frozen=True):
    """Where a worker takes links. `boot_id` is random, so a restarted worker is never taken for the old one."""

    worker: str
    boot_id: str
    host: str
    port: int


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    boot_id: str
    """That of the worker being dialled."""
    identity: Identity
    ucx_address: bytes | None
    ucx_tag: Count


class Fetch(Message, frozen=True):
    """Send me every layer of this transfer's tokens, from `start`, the first of a block."""

    transfer: str
    start: Count


class Withdraw(Message, frozen=True):
    transfer: str


class Welcome(Message, frozen=True):
    ucx_address: bytes | None


class Refusal(Message, frozen=True):
    reason: str


class Piece(Message, frozen=True):
    """Announces a payload: these layers of these tokens, as PageStore.read lays them out."""

    transfer: str
    first_layer: Count
    end_layer: Count
    start: Count
    end: Count
    size: Annotated[int, Meta(ge=0, le=MAX_PAYLOAD_BYTES)]


class Abandoned(Message, frozen=True):
    """No more of this transfer will come."""

    transfer: str
    reason: str


FromReceiver = Hello | Fetch | Withdraw
FromSource = Welcome | Refusal | Piece | Abandoned
