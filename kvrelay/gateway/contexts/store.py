"""Named contexts' tokens, and the purges of KV cache that their removal leaves for workers to do."""

import math
import sqlite3
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from kvrelay.errors import NotFoundError
from kvrelay.gateway.contexts import rows
from kvrelay.gateway.contexts.content import Prefix, Version
from kvrelay.gateway.contexts.holders import HolderRegistry
from kvrelay.gateway.contexts.purge_queue import (
    drop_stale_purges,
    queue_purges,
    record_first_segments,
    record_uses,
    recorded_first_segments,
    recorded_uses,
    take_first_blocks,
)
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.schema import transaction
from kvrelay.results import Context, ContextUsage
from kvrelay.routing.costs import StateSizes

CONTEXTS_PER_SWEEP = 128
TOKENS_PER_SWEEP = 1 << 20
"""One transaction removes about this much at most, so that other calls never wait long for its lock."""
PURGES_PER_MESSAGE = 512
OTHER_TOKENIZER_GRACE_S = 60
"""A server with the context's own tokenizer gets this long to remove it first, since it knows its own model."""


class Holders(NamedTuple):
    """The calling service's workers, by their names as holders, and the cache name of its weights."""

    model: str
    present: Sequence[str]
    absent: Sequence[str] = ()
    former_models: Sequence[str] = ()
    """A prompt also hits the blocks that an earlier release stored under these cache names."""


class Write(NamedTuple):
    """A version to store, with the quota that it must fit in."""

    owner: Owner
    version: Version
    quota: int
    field: str
    """An error about the quota names this field of the request."""


class Purge(NamedTuple):
    """A block that a holder has yet to purge, together with every block that extends it."""

    number: int
    holder: str
    key: bytes


class ContextStore:
    """Any thread or process may call the store. A change is on the disk when its call returns.

    A `reference` is a context's id or name. `sizes` are those of the calling service's workers, if it has any.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "contexts.sqlite"
        self._registry = HolderRegistry(folder / "holders")

    def check(self, write: Write, name: str = "") -> None:
        """Refuse a version that is over the quota, or a new context's name, before any KV cache is computed."""
        with transaction(self.path, writing=False, creating=True) as database:
            _check(database, write, name)

    def add(self, write: Write, name: str, ttl_s: int, holders: Holders, sizes: StateSizes | None = None) -> Context:
        owner, (identifier, _, content) = write.owner, write.version
        with transaction(self.path, creating=True) as database:
            _check(database, write, name)
            now = time.time()
            times = (int(now), math.ceil(now + ttl_s), content.created_at or int(now))
            query = """INSERT INTO contexts (id, tenant, vocabulary, name, created_at, expires_at, rendered_at, length,
                tokens) VALUES (?, ?, ?, ?, ?, ?, ?, 0, x'')"""
            database.execute(query, (identifier, owner.tenant, owner.tokenizer_hash, name, *times))
            self._save(database, write, holders)
            return rows.describe(database, owner, identifier, sizes)[0]

    def change(self, write: Write, previous: int, holders: Holders, sizes: StateSizes | None = None) -> Context | None:
        """Store the version after `previous`. Return None, and change nothing, if another change came first."""
        owner, identifier = write.owner, write.version.context
        with transaction(self.path) as database:
            if not rows.is_current(database, rows.resolve(database, owner, identifier), previous):
                return None
            _check(database, write)
            old_prefixes = _take_prefixes(database, identifier)
            self._save(database, write, holders)
            models, all_holders = recorded_uses(database, identifier), self._all_holders(holders)
            for prefix in old_prefixes:
                queue_purges(database, owner, identifier, prefix, models, all_holders)
            drop_stale_purges(database, all_holders)
            return rows.describe(database, owner, identifier, sizes)[0]

    def describe(self, owner: Owner, reference: str | None = None, sizes: StateSizes | None = None) -> list[Context]:
        """Return one context, or without a reference all that the owner may see, oldest first."""
        with transaction(self.path, writing=False) as database:
            identifier = None if reference is None else rows.resolve(database, owner, reference)
            return rows.describe(database, owner, identifier, sizes)

    def usage(self, owner: Owner, quota: int) -> list[ContextUsage]:
        visible, arguments = rows.visible_to(owner)
        query = f"""SELECT tenant, count(*), sum(length), sum(CASE WHEN vocabulary = ? THEN charge ELSE 0 END)
            FROM contexts WHERE {visible} GROUP BY tenant ORDER BY tenant"""
        with transaction(self.path, writing=False) as database:
            found = database.execute(query, (owner.tokenizer_hash, *arguments)).fetchall()
        return [
            ContextUsage(tenant=tenant, contexts=count, tokens=tokens, charged_tokens=charged, quota_tokens=quota)
            for tenant, count, tokens, charged in found or [(owner.tenant, 0, 0, 0)]
        ]

    def read(self, owner: Owner, reference: str, holders: Holders) -> Version:
        """Return the version for a request, and record which workers may cache it, and under which weights."""
        with transaction(self.path, writing=False) as database:
            identifier = rows.resolve(database, owner, reference)
            if rows.owner_of(database, identifier).tokenizer_hash != owner.tokenizer_hash:
                advice = "delete it to free its name, and create it anew"
                raise NotFoundError(f"context: {reference} was made with another tokenizer; {advice}", "context")
            self._registry.refresh(holders.present)
            version = rows.load(database, identifier)
            unrecorded = version.content.first_segments() - recorded_first_segments(database, identifier)
            is_recorded = not unrecorded and holders.model in recorded_uses(database, identifier)
        if not is_recorded:
            with transaction(self.path) as database:
                record_uses(database, rows.resolve(database, owner, identifier), [holders.model])
                record_first_segments(database, identifier, unrecorded)
        return version

    def add_chat_tokens(self, version: Version) -> None:
        """Record another rendering of a version's messages, unless the version has been removed or replaced."""
        identifier, number, content = version
        tokens = list(content.chat_tokens)
        with transaction(self.path) as database:
            if rows.is_current(database, identifier, number) and tokens not in rows.chat_forms(database, identifier):
                rows.add_prefix(database, rows.owner_of(database, identifier), identifier, content, tokens)
                record_first_segments(database, identifier, content.first_segments())
                charge = content._replace(tokens=tokens).charge()
                database.execute("UPDATE contexts SET charge = max(charge, ?) WHERE id = ?", (charge, identifier))

    def extend(self, owner: Owner, reference: str, ttl_s: int, sizes: StateSizes | None = None) -> Context:
        with transaction(self.path) as database:
            identifier = rows.resolve(database, owner, reference)
            expires_at = math.ceil(time.time() + ttl_s)
            database.execute("UPDATE contexts SET expires_at = ? WHERE id = ?", (expires_at, identifier))
            return rows.describe(database, owner, identifier, sizes)[0]

    def delete(self, owner: Owner, reference: str, holders: Holders) -> None:
        with transaction(self.path) as database:
            identifier = rows.resolve(database, owner, reference)
            all_holders = self._all_holders(holders)
            _remove(database, identifier, holders, all_holders)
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
                _remove(database, identifier, holders, all_holders)
            drop_stale_purges(database, all_holders)
        return len(expired)

    def outdated_among(self, versions: Collection[tuple[str, int]]) -> set[tuple[str, int]]:
        """Return those of these ids and version numbers that the store does not hold."""
        with transaction(self.path, writing=False) as database:
            return {version for version in versions if not rows.is_current(database, *version)}

    def purge_again(self, owner: Owner, version: Version, models: Collection[str], holders: Holders) -> None:
        """Queue the purges of a version that the store does not hold, because a request may have cached it."""
        identifier, _, content = version
        own_holders = {*holders.present, *holders.absent}
        with transaction(self.path) as database:
            for form in (content.tokens, content.chat_tokens):
                queue_purges(database, owner, identifier, content.prefix(form), models, own_holders)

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

    def _save(self, database: sqlite3.Connection, write: Write, holders: Holders) -> None:
        self._registry.refresh(holders.present)
        identifier, _, content = write.version
        rows.save(database, write.owner, identifier, content)
        record_uses(database, identifier, [holders.model, *holders.former_models])
        record_first_segments(database, identifier, content.first_segments())

    def _all_holders(self, holders: Holders) -> set[str]:
        return {*self._registry.ages_s(), *holders.present, *holders.absent}


def _check(database: sqlite3.Connection, write: Write, name: str = "") -> None:
    rows.check_name(database, write.owner, name)
    rows.check_quota(database, write.owner, write.version, write.quota, write.field)


def _take_prefixes(database: sqlite3.Connection, identifier: str) -> list[Prefix]:
    return rows.take_prefixes(database, identifier) + take_first_blocks(database, identifier)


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


def _remove(database: sqlite3.Connection, identifier: str, own: Holders, holders: Collection[str]) -> None:
    owner, prefixes = rows.owner_of(database, identifier), _take_prefixes(database, identifier)
    models = {own.model, *own.former_models, *recorded_uses(database, identifier)}
    database.execute("DELETE FROM contexts WHERE id = ?", (identifier,))
    database.execute("DELETE FROM uses WHERE context = ?", (identifier,))
    for prefix in prefixes:
        queue_purges(database, owner, identifier, prefix, models, holders)
