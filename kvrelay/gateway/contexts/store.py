"""Named contexts' tokens, and the purges of KV cache that their removal leaves for workers to do."""

import json
import math
import secrets
import sqlite3
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvrelay.errors import NotFoundError, QuotaExceededError
from kvrelay.gateway.contexts.holders import HolderRegistry
from kvrelay.gateway.contexts.purge_queue import Prefix, drop_stale_purges, queue_purges, record_uses
from kvrelay.gateway.contexts.schema import TOKEN, block_digests, charge_for, messages_json, transaction
from kvrelay.results import Context, ContextUsage

CONTEXTS_PER_SWEEP = 128
TOKENS_PER_SWEEP = 1 << 20
"""One transaction removes about this much at most, so that other calls never wait long for its lock."""
PURGES_PER_MESSAGE = 512
OTHER_TOKENIZER_GRACE_S = 60
"""A server with the context's own tokenizer gets this long to remove it first, since it knows its own model."""


class Owner(NamedTuple):
    """Who a context belongs to. Token ids mean nothing under another tokenizer, so the tokenizer is part of this."""

    tenant: str
    tokenizer_hash: str
    is_operator: bool = False
    """An operator may describe, extend and delete every context."""


class Content(NamedTuple):
    tokens: list[int]
    messages: list[dict[str, str]] | None = None
    created_at: int = 0
    """The time, in seconds since 1970, that a chat template is shown when it renders the messages. 0 means now."""
    chat_tokens: Sequence[int] = ()
    """The tokens that chat prompts on the context start with, if they differ from `tokens`. Both are purged."""


class Holders(NamedTuple):
    """The calling service's workers, by their names as holders, and the cache name of its weights."""

    model: str
    present: Sequence[str]
    absent: Sequence[str] = ()


class Purge(NamedTuple):
    """A block that a holder has yet to purge, together with every block that extends it."""

    number: int
    holder: str
    key: bytes


class ContextStore:
    """Any thread or process may call the store. A change is on the disk when its call returns."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "contexts.sqlite"
        self._registry = HolderRegistry(folder / "holders")

    def check_quota(self, owner: Owner, content: Content, quota: int, field: str) -> None:
        with transaction(self.path, writing=False, creating=True) as database:
            charge = charge_for(len(content.tokens), messages_json(content.messages))
            _check_quota(database, owner, charge, quota, field)

    def add(
        self, owner: Owner, name: str, content: Content, ttl_s: int, quota: int, field: str, holders: Holders
    ) -> Context:
        identifier = f"ctx-{secrets.token_hex(12)}"
        messages = messages_json(content.messages)
        tokens = _as_bytes(content.tokens)
        length = len(content.tokens)
        charge = charge_for(length, messages)
        with transaction(self.path, creating=True) as database:
            _check_quota(database, owner, charge, quota, field)
            self._registry.refresh(holders.present)
            now = time.time()
            created_at, expires_at = int(now), math.ceil(now + ttl_s)
            described = (identifier, owner.tenant, owner.tokenizer_hash, name, length, created_at, expires_at)
            stored = (*described, messages, tokens, content.created_at or created_at, charge)
            database.execute("INSERT INTO contexts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", stored)
            _add_prefix(database, owner, identifier, tokens, is_chat=False)
            if content.chat_tokens:
                _add_prefix(database, owner, identifier, _as_bytes(content.chat_tokens), is_chat=True)
            record_uses(database, identifier, [holders.model])
        return Context(
            id=identifier, name=name, tokens=length, created_at=created_at, expires_at=expires_at, tenant=owner.tenant
        )

    def describe(self, owner: Owner, identifier: str | None = None) -> list[Context]:
        """Return the context with this id, or without an id all that the owner may see, oldest first."""
        with transaction(self.path, writing=False) as database:
            return _describe(database, owner, identifier)

    def usage(self, owner: Owner, quota: int) -> list[ContextUsage]:
        visible, arguments = _visible_to(owner)
        query = f"""SELECT tenant, count(*), sum(length), sum(CASE WHEN vocabulary = ? THEN charge ELSE 0 END)
            FROM contexts WHERE {visible} GROUP BY tenant ORDER BY tenant"""
        with transaction(self.path, writing=False) as database:
            rows = database.execute(query, (owner.tokenizer_hash, *arguments)).fetchall()
        return [
            ContextUsage(tenant=tenant, contexts=count, tokens=tokens, charged_tokens=charged, quota_tokens=quota)
            for tenant, count, tokens, charged in rows or [(owner.tenant, 0, 0, 0)]
        ]

    def read(self, owner: Owner, identifier: str, holders: Holders) -> Content:
        """Return the content for a request, and record which workers may cache it, and under which weights."""
        with transaction(self.path, writing=False) as database:
            if _describe(database, owner, identifier)[0].other_tokenizer:
                raise NotFoundError(f"context: {identifier} was made with another tokenizer; create it anew", "context")
            self._registry.refresh(holders.present)
            query = "SELECT tokens, messages, rendered_at FROM contexts WHERE id = ?"
            tokens, messages, rendered_at = database.execute(query, (identifier,)).fetchone()
            chat_tokens = next(reversed(_chat_tokens(database, identifier)), b"")
            query = "SELECT 1 FROM uses WHERE context = ? AND model = ?"
            is_recorded = database.execute(query, (identifier, holders.model)).fetchone()
        if not is_recorded:
            with transaction(self.path) as database:
                _describe(database, owner, identifier)
                record_uses(database, identifier, [holders.model])
        return Content(_as_list(tokens), messages and json.loads(messages), rendered_at, _as_list(chat_tokens))

    def add_chat_tokens(self, identifier: str, tokens: Sequence[int]) -> None:
        """Record another rendering of a context's messages, unless the context has been removed."""
        with transaction(self.path) as database:
            owner = database.execute("SELECT tenant, vocabulary FROM contexts WHERE id = ?", (identifier,)).fetchone()
            if owner and (stored := _as_bytes(tokens)) not in _chat_tokens(database, identifier):
                _add_prefix(database, Owner(*owner), identifier, stored, is_chat=True)
                database.execute("UPDATE contexts SET charge = max(charge, ?) WHERE id = ?", (len(tokens), identifier))

    def extend(self, owner: Owner, identifier: str, ttl_s: int) -> Context:
        with transaction(self.path) as database:
            _describe(database, owner, identifier)
            expires_at = math.ceil(time.time() + ttl_s)
            database.execute("UPDATE contexts SET expires_at = ? WHERE id = ?", (expires_at, identifier))
            return _describe(database, owner, identifier)[0]

    def delete(self, owner: Owner, identifier: str, holders: Holders) -> None:
        with transaction(self.path) as database:
            _describe(database, owner, identifier)
            all_holders = self._all_holders(holders)
            _remove(database, identifier, holders.model, all_holders)
            drop_stale_purges(database, all_holders)

    def remove_expired(self, tokenizer_hash: str, holders: Holders) -> int:
        """Remove one batch of expired contexts, and return how many. If none has expired, take no write lock."""
        if not self.path.exists():
            return 0
        self._registry.refresh(holders.present)
        with transaction(self.path, writing=False) as database:
            if not _expired(database, tokenizer_hash):
                return 0
        with transaction(self.path) as database:
            expired = _expired(database, tokenizer_hash)
            all_holders = self._all_holders(holders)
            for identifier in expired:
                _remove(database, identifier, holders.model, all_holders)
            drop_stale_purges(database, all_holders)
        return len(expired)

    def removed_among(self, identifiers: Collection[str]) -> list[str]:
        with transaction(self.path, writing=False) as database:
            query = "SELECT 1 FROM contexts WHERE id = ?"
            return [identifier for identifier in identifiers if not database.execute(query, (identifier,)).fetchone()]

    def purge_again(
        self, owner: Owner, identifier: str, content: Content, models: Collection[str], holders: Holders
    ) -> None:
        """Queue the purges of a removed context once more, because a request may have cached it since."""
        with transaction(self.path) as database:
            for tokens in (content.tokens, content.chat_tokens):
                prefix = Prefix(identifier, owner.tenant, owner.tokenizer_hash, _as_bytes(tokens))
                queue_purges(database, prefix, models, {*holders.present, *holders.absent})

    def pending_purges(self, holders: Sequence[str], identifier: str | None = None) -> list[Purge]:
        """Return each holder's oldest purges, or only those of one context."""
        which, arguments = ("", ()) if identifier is None else ("AND context = ?", (identifier,))
        query = f"SELECT number, holder, key FROM purges WHERE holder = ? {which} LIMIT {PURGES_PER_MESSAGE}"
        with transaction(self.path, writing=False) as database:
            return [Purge(*row) for holder in holders for row in database.execute(query, (holder, *arguments))]

    def finish_purges(self, done: Sequence[Purge]) -> None:
        with transaction(self.path) as database:
            database.executemany("DELETE FROM purges WHERE number = ?", [(purge.number,) for purge in done])

    def holders_seen_within(self, seconds: float) -> list[str]:
        return [name for name, age_s in self._registry.ages_s().items() if age_s < seconds]

    def _all_holders(self, holders: Holders) -> set[str]:
        return {*self._registry.ages_s(), *holders.present, *holders.absent}


def _as_bytes(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, TOKEN).tobytes()


def _as_list(stored: bytes) -> list[int]:
    tokens: list[int] = np.frombuffer(stored, TOKEN).tolist()
    return tokens


def _visible_to(owner: Owner) -> tuple[str, tuple[object, ...]]:
    """Return an SQL condition and its arguments. The plus sign keeps SQLite from choosing the expiry index."""
    if owner.is_operator:
        return "+expires_at > ?", (time.time(),)
    return "tenant = ? AND +expires_at > ?", (owner.tenant, time.time())


def _describe(database: sqlite3.Connection, owner: Owner, identifier: str | None) -> list[Context]:
    visible, arguments = _visible_to(owner)
    query = f"SELECT id, name, length, created_at, expires_at, tenant, vocabulary FROM contexts WHERE {visible}"
    if identifier is None:
        rows = database.execute(f"{query} ORDER BY rowid", arguments).fetchall()
    elif not (rows := database.execute(f"{query} AND id = ?", (*arguments, identifier)).fetchall()):
        if named := database.execute(f"{query} AND name = ? ORDER BY rowid DESC", (*arguments, identifier)).fetchone():
            problem = f"{identifier[:80]!r} is a name, and an id is needed; the latest of that name is {named[0]}"
        else:
            problem = f"there is no {identifier[:80]!r}; it may have expired or been deleted"
        raise NotFoundError(f"context: {problem}", "context")
    return [
        Context(
            id=found,
            name=name,
            tokens=length,
            created_at=created_at,
            expires_at=expires_at,
            tenant=tenant,
            other_tokenizer=tokenizer_hash != owner.tokenizer_hash,
        )
        for found, name, length, created_at, expires_at, tenant, tokenizer_hash in rows
    ]


def _check_quota(database: sqlite3.Connection, owner: Owner, charge: int, quota: int, field: str) -> None:
    query = "SELECT coalesce(sum(charge), 0) FROM contexts WHERE tenant = ? AND vocabulary = ? AND expires_at > ?"
    [used] = database.execute(query, (owner.tenant, owner.tokenizer_hash, time.time())).fetchone()
    if used + charge > quota:
        problem = f"would take {charge:,} tokens of a quota of {quota:,}, and your other contexts take {used:,}"
        raise QuotaExceededError(f"{field}: {problem}", field)


def _expired(database: sqlite3.Connection, tokenizer_hash: str) -> list[str]:
    now = time.time()
    batch: list[str] = []
    tokens = 0
    query = f"""SELECT id, length FROM contexts WHERE expires_at <= ? AND (vocabulary = ? OR expires_at <= ?)
        LIMIT {CONTEXTS_PER_SWEEP}"""
    for identifier, length in database.execute(query, (now, tokenizer_hash, now - OTHER_TOKENIZER_GRACE_S)).fetchall():
        if tokens < TOKENS_PER_SWEEP:
            batch.append(identifier)
            tokens += length
    return batch


def _add_prefix(database: sqlite3.Connection, owner: Owner, identifier: str, tokens: bytes, is_chat: bool) -> None:
    row = (identifier, owner.tenant, owner.tokenizer_hash, block_digests(tokens), tokens if is_chat else None)
    database.execute("INSERT INTO prefixes VALUES (?, ?, ?, ?, ?)", row)


def _chat_tokens(database: sqlite3.Connection, identifier: str) -> list[bytes]:
    query = "SELECT chat_tokens FROM prefixes WHERE context = ? AND chat_tokens IS NOT NULL ORDER BY rowid"
    return [tokens for (tokens,) in database.execute(query, (identifier,))]


def _remove(database: sqlite3.Connection, identifier: str, model: str, holders: Collection[str]) -> None:
    query = "SELECT tenant, vocabulary, tokens FROM contexts WHERE id = ?"
    tenant, tokenizer_hash, own_tokens = database.execute(query, (identifier,)).fetchone()
    prefixes = [own_tokens, *_chat_tokens(database, identifier)]
    used = [name for (name,) in database.execute("SELECT model FROM uses WHERE context = ?", (identifier,))]
    database.execute("DELETE FROM contexts WHERE id = ?", (identifier,))
    database.execute("DELETE FROM prefixes WHERE context = ?", (identifier,))
    database.execute("DELETE FROM uses WHERE context = ?", (identifier,))
    for tokens in prefixes:
        queue_purges(database, Prefix(identifier, tenant, tokenizer_hash, tokens), {model, *used}, holders)
