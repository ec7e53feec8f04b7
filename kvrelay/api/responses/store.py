"""Keeps responses in the gateway's memory, so that a later request can read or continue them."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.api.request import MESSAGES, Message
from kvrelay.errors import UnknownResponseError

MAX_STORED_BYTES = 256 << 20
MAX_STORED_RESPONSES = 50_000
KEPT_S = 86_400
TURN_BYTES = 256
"""Each turn is charged this much beyond its text, which is about the size of its objects."""


class Turn:
    """A request's input and its answer. A turn points to the one before it, so a conversation is stored only once."""

    def __init__(self, previous: "Turn | None", messages: list[Message]) -> None:
        self.previous = previous
        self._encoded = MESSAGES.dump_json(messages, exclude_none=True)
        self.size = len(self._encoded) + TURN_BYTES
        self.conversation_size: int = self.size + (previous.conversation_size if previous else 0)
        self.holders = 0
        """How many stored responses and stored turns point to this one. The store alone writes this."""

    def back_to_first(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.previous

    def conversation(self) -> list[Message]:
        """Return the messages of every turn up to this one. Call this off the event loop."""
        turns = reversed(list(self.back_to_first()))
        return [message for turn in turns for message in MESSAGES.validate_json(turn._encoded)]


@dataclass(frozen=True)
class StoredResponse:
    body: bytes
    """The response object, as JSON."""
    turn: Turn
    expiry: asyncio.TimerHandle


@dataclass
class _Holdings:
    """What one tenant has in the store. Its responses are in the order in which they were added."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    size: int = 0


class ResponseStore:
    """Each tenant sees only its own responses. At a limit, the tenant that holds the most loses its oldest.

    A turn stays, and is charged, for as long as any stored response continues it.
    """

    def __init__(self) -> None:
        self.size = 0
        self.count = 0
        self._tenants: dict[str, _Holdings] = {}

    def get(self, tenant: str, response_id: str, field_name: str = "response_id") -> StoredResponse:
        holdings = self._tenants.get(tenant)
        if holdings is None or response_id not in holdings.responses:
            raise UnknownResponseError(
                f"{field_name}: this gateway has no response {response_id[:80]!r}; "
                "it may have expired, or not have been stored",
                field_name,
            )
        return holdings.responses[response_id]

    def add(self, tenant: str, response_id: str, body: bytes, turn: Turn) -> None:
        holdings = self._tenants.setdefault(tenant, _Holdings())
        expiry = asyncio.get_running_loop().call_later(KEPT_S, self.delete, tenant, response_id)
        holdings.responses[response_id] = StoredResponse(body, turn, expiry)
        # The earlier turns are charged again if their responses left the store while this one was being written.
        size = len(body) + _hold(turn)
        holdings.size += size
        self.size += size
        self.count += 1
        self._evict()

    def delete(self, tenant: str, response_id: str) -> None:
        stored = self.get(tenant, response_id)
        stored.expiry.cancel()
        holdings = self._tenants[tenant]
        del holdings.responses[response_id]
        size = len(stored.body) + _release(stored.turn)
        holdings.size -= size
        self.size -= size
        self.count -= 1
        if not holdings.responses:
            del self._tenants[tenant]

    def _evict(self) -> None:
        """Get within both limits. A tenant that is within an equal share of a limit loses nothing to that limit."""
        while self.size > MAX_STORED_BYTES:
            tenant, holdings = max(self._tenants.items(), key=lambda item: item[1].size)
            share = MAX_STORED_BYTES / len(self._tenants)
            while self.size > MAX_STORED_BYTES and holdings.size > share:
                self.delete(tenant, next(iter(holdings.responses)))
        if self.count > MAX_STORED_RESPONSES:
            tenant, holdings = max(self._tenants.items(), key=lambda item: len(item[1].responses))
            self.delete(tenant, next(iter(holdings.responses)))


def _hold(last: Turn) -> int:
    """Count one more holder of a turn. Return the size of the turns that had none before."""
    size = 0
    for turn in last.back_to_first():
        turn.holders += 1
        if turn.holders > 1:
            break
        size += turn.size
    return size


def _release(last: Turn) -> int:
    """Count one holder fewer of a turn. Return the size of the turns that now have none."""
    size = 0
    for turn in last.back_to_first():
        turn.holders -= 1
        if turn.holders:
            break
        size += turn.size
    return size
