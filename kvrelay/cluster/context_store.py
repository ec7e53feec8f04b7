"""Named contexts' tokens, in SQLite. docs/caching.md describes the schema."""

import json
import math
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.errors import NotFoundError, QuotaExceededError, UnavailableError
from kvrelay.results import Context

VERSION = 1
SCHEMA = (
    """CREATE TABLE contexts (
        id TEXT PRIMARY KEY, tenant TEXT NOT NULL, vocabulary TEXT NOT NULL, name TEXT NOT NULL,
        length INTEGER NOT NULL, created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL,
        messages TEXT, tokens BLOB NOT NULL)""",
    "CREATE INDEX by_owner ON contexts (tenant, vocabulary)",
    "CREATE INDEX by_expiry ON contexts (expires_at)",
    """CREATE TABLE purges (
        context TEXT NOT NULL, worker TEXT NOT NULL, model TEXT NOT NULL, key BLOB NOT NULL,
        asked_at INTEGER NOT NULL, PRIMARY KEY (context, worker, key))""",
    "CREATE TABLE uses (context TEXT NOT NULL, model TEXT NOT NULL, PRIMARY KEY (context, model))",
    f"PRAGMA user_version = {VERSION}",
)
TOKEN = np.dtype("<u4")
LEAST_CHARGE = 256
"""Tokens of quota that even the shortest context takes, which bounds their number."""
PURGE_MEMORY_S = 90 * 86_400
LIVE = "tenant = ? AND vocabulary = ? AND expires_at > ?"


class Owner(NamedTuple):
    """Tokens mean nothing under another tokenizer, so each has contexts of its own."""

    tenant: str
    vocabulary: str


class Content(NamedTuple):
    tokens: list[int]
    messages: list[dict[str, str]] | None = None
    created_at: int = 0
    """The time, in seconds since 1970, that a chat template is shown when it renders the messages. 0 means now."""


class Holders(NamedTuple):
    """Who may have cached a context's state, and the name of the model that they started with."""

    model: str
    workers: Sequence[str]


class Purge(NamedTuple):
    """A block that a worker has yet to forget, with all that follow from it."""

    context: str
    worker: str
    key: bytes


class ContextStore:
    """Any thread or process may call it. A change is on the disk when its call returns."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "contexts.sqlite"

    def check_quota(self, owner: Owner, tokens: int, quota: int, field: str) -> None:
        with self._transaction(creating=True) as database:
            _check_quota(database, owner, tokens, quota, field)

    def add(
        self, owner: Owner, name: str, content: Content, ttl_s: int, quota: int, field: str, update: str | None = None
    ) -> Context:
        """`update` is the name that its state is cached under, where that is not the holders' first."""
        identifier, now, tokens = f"ctx-{secrets.token_hex(12)}", time.time(), content.tokens
        messages = json.dumps(content.messages) if content.messages else None
        with self._transaction(creating=True) as database:
            _check_quota(database, owner, len(tokens), quota, field)
            described = (identifier, *owner, name, len(tokens), content.created_at or int(now), math.ceil(now + ttl_s))
            stored = (*described, messages, np.array(tokens, TOKEN).tobytes())
            database.execute("INSERT INTO contexts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", stored)
            _note_use(database, identifier, update)
            return _described(database, owner, identifier)[0]

    def describe(self, owner: Owner, identifier: str | None = None) -> list[Context]:
        """That one, or else all, oldest first."""
        with self._transaction(writing=False) as database:
            return _described(database, owner, identifier)

    def read(self, owner: Owner, identifier: str, update: str | None = None) -> Content:
        with self._transaction(writing=update is not None) as database:
            _described(database, owner, identifier)
            _note_use(database, identifier, update)
            query = database.execute("SELECT tokens, messages, created_at FROM contexts WHERE id = ?", (identifier,))
            tokens, messages, created_at = query.fetchone()
        return Content(np.frombuffer(tokens, TOKEN).tolist(), messages and json.loads(messages), created_at)

    def extend(self, owner: Owner, identifier: str, ttl_s: int) -> Context:
        with self._transaction() as database:
            _described(database, owner, identifier)
            expires_at = math.ceil(time.time() + ttl_s)
            database.execute("UPDATE contexts SET expires_at = ? WHERE id = ?", (expires_at, identifier))
            return _described(database, owner, identifier)[0]

    def delete(self, owner: Owner, identifier: str, holders: Holders) -> None:
        with self._transaction() as database:
            _described(database, owner, identifier)
            _remove(database, owner, identifier, holders)

    def sweep(self, vocabulary: str, holders: Holders, done: Sequence[Purge]) -> list[Purge]:
        """Remove what has expired, strike off those purges, and list the ones that are left."""
        with self._transaction() as database:
            now = time.time()
            query = "SELECT id, tenant FROM contexts WHERE vocabulary = ? AND expires_at <= ?"
            for identifier, tenant in database.execute(query, (vocabulary, now)).fetchall():
                _remove(database, Owner(tenant, vocabulary), identifier, holders)
            # Those of other tokenizers, if no server of theirs has done it.
            database.execute("DELETE FROM contexts WHERE expires_at <= ?", (now - 60,))
            database.execute("DELETE FROM uses WHERE context NOT IN (SELECT id FROM contexts)")
            database.executemany("DELETE FROM purges WHERE context = ? AND worker = ? AND key = ?", done)
            database.execute("DELETE FROM purges WHERE asked_at < ?", (now - PURGE_MEMORY_S,))
            left = database.execute("SELECT context, worker, key FROM purges WHERE model = ?", (holders.model,))
            return list(map(Purge._make, left))

    @contextmanager
    def _transaction(self, writing: bool = True, creating: bool = False) -> Iterator[sqlite3.Connection]:
        """A server that is never given a context leaves no file."""
        try:
            if creating:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
            place = self._path if self._path.exists() else ":memory:"
            with closing(sqlite3.connect(place, timeout=10, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE" if writing or not _version(database) else "BEGIN")
                if (version := _version(database)) > VERSION:
                    raise UnavailableError(f"{self._path} has version {version}, from a newer kvrelay than this")
                for statement in () if version else SCHEMA:
                    database.execute(statement)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"cannot keep contexts in {self._path}: {error}") from error


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _described(database: sqlite3.Connection, owner: Owner, identifier: str | None) -> list[Context]:
    which, arguments = ("", ()) if identifier is None else ("AND id = ?", (identifier,))
    query = f"SELECT id, name, length, created_at, expires_at FROM contexts WHERE {LIVE} {which} ORDER BY rowid"
    rows = database.execute(query, (*owner, time.time(), *arguments)).fetchall()
    if identifier is not None and not rows:
        raise NotFoundError(f"context: there is no {identifier[:80]!r}; it may have expired or been deleted", "context")
    return [Context(id=row[0], name=row[1], tokens=row[2], created_at=row[3], expires_at=row[4]) for row in rows]


def _check_quota(database: sqlite3.Connection, owner: Owner, tokens: int, quota: int, field: str) -> None:
    query = f"SELECT coalesce(sum(max(length, {LEAST_CHARGE})), 0) FROM contexts WHERE {LIVE}"
    [used], charge = database.execute(query, (*owner, time.time())).fetchone(), max(tokens, LEAST_CHARGE)
    if used + charge > quota:
        problem = f"would take {charge:,} tokens of a quota of {quota:,}, and your other contexts take {used:,}"
        raise QuotaExceededError(f"{field}: {problem}", field)


def _note_use(database: sqlite3.Connection, identifier: str, model: str | None) -> None:
    if model:
        database.execute("INSERT OR IGNORE INTO uses VALUES (?, ?)", (identifier, model))


def _remove(database: sqlite3.Connection, owner: Owner, identifier: str, holders: Holders) -> None:
    """Its state is purged from the first block that no other context of its owner's has."""
    [stored] = database.execute("SELECT tokens FROM contexts WHERE id = ?", (identifier,)).fetchone()
    database.execute("DELETE FROM contexts WHERE id = ?", (identifier,))
    tokens, shared = np.frombuffer(stored, TOKEN), 0
    for (other,) in database.execute(f"SELECT tokens FROM contexts WHERE {LIVE}", (*owner, time.time())):
        both = np.frombuffer(other, TOKEN)[: len(tokens)]
        shared = max(shared, int(np.append(both != tokens[: len(both)], True).argmax()) // BLOCK_TOKENS)
    used = [model for (model,) in database.execute("SELECT model FROM uses WHERE context = ?", (identifier,))]
    for model in {holders.model, *used} if shared < len(tokens) // BLOCK_TOKENS else ():
        [key] = KeyChain(model, owner.tenant).keys(tokens.tolist(), shared, shared + 1)
        purges = [(identifier, worker, holders.model, key, int(time.time())) for worker in holders.workers]
        database.executemany("INSERT INTO purges VALUES (?, ?, ?, ?, ?)", purges)
