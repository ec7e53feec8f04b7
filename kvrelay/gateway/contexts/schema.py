"""Opens contexts.sqlite, and brings its tables to the current version. docs/caching.md describes them."""

import errno
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kvrelay.cache.keys import blocks_for
from kvrelay.cache.private import FILE_MODE, make_private_folder, restrict_state_folder
from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.content import Content, Prefix, as_list, charge_for, messages_json

LOCK_TIMEOUT_S = 10

VERSION_1 = (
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
)
VERSION_2 = (
    "ALTER TABLE contexts ADD COLUMN rendered_at INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE contexts ADD COLUMN charge INTEGER NOT NULL DEFAULT 0",
    # Version 1 escaped all that is not ASCII, which would be charged six bytes a character.
    "UPDATE contexts SET messages = unescaped(messages) WHERE messages IS NOT NULL",
    "UPDATE contexts SET rendered_at = created_at, charge = charge_for(length, messages)",
    "DROP INDEX IF EXISTS by_owner",
    "CREATE INDEX by_owner ON contexts (tenant, vocabulary, expires_at, length, charge)",
    """CREATE TABLE prefixes (
        context TEXT NOT NULL, tenant TEXT NOT NULL, vocabulary TEXT NOT NULL, digests BLOB NOT NULL,
        chat_tokens BLOB)""",
    "INSERT INTO prefixes SELECT id, tenant, vocabulary, block_digests(tokens), NULL FROM contexts",
    "CREATE INDEX by_context ON prefixes (context)",
    "CREATE INDEX by_digests ON prefixes (tenant, vocabulary, digests)",
    "ALTER TABLE purges RENAME TO old_purges",
    """CREATE TABLE purges (
        number INTEGER PRIMARY KEY AUTOINCREMENT, context TEXT NOT NULL, holder TEXT NOT NULL, key BLOB NOT NULL,
        asked_at INTEGER NOT NULL, UNIQUE (context, holder, key))""",
    "INSERT INTO purges (context, holder, key, asked_at) SELECT context, worker, key, asked_at FROM old_purges",
    "DROP TABLE old_purges",
    "CREATE INDEX by_holder ON purges (holder)",
    "CREATE INDEX by_age ON purges (asked_at)",
    "CREATE TABLE updates (first_version TEXT PRIMARY KEY, number INTEGER NOT NULL, version TEXT NOT NULL)",
)
VERSION_3 = (
    "ALTER TABLE contexts ADD COLUMN version INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE contexts ADD COLUMN kind TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE contexts ADD COLUMN sha256 TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE contexts ADD COLUMN state_blocks INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE contexts ADD COLUMN compact REAL",
    "ALTER TABLE contexts ADD COLUMN loss REAL",
    "ALTER TABLE contexts ADD COLUMN compaction TEXT",
    "ALTER TABLE contexts ADD COLUMN text TEXT",
    """UPDATE contexts SET version = 1, state_blocks = blocks_for(length), sha256 = hash_of(tokens, messages),
        text = CASE WHEN messages IS NULL THEN '' END,
        kind = kind_of(messages, (SELECT max(chat_tokens) FROM prefixes WHERE context = id))""",
    # Version 2 let a tenant's contexts share a name, so the index cannot be unique.
    "CREATE INDEX by_name ON contexts (tenant, name)",
    "CREATE TABLE first_segments (context TEXT NOT NULL, digest BLOB NOT NULL, PRIMARY KEY (context, digest))",
)
VERSION_4 = ("CREATE TABLE adapters (first_version TEXT PRIMARY KEY, number INTEGER NOT NULL, release TEXT NOT NULL)",)
MIGRATIONS = (VERSION_1, VERSION_2, VERSION_3, VERSION_4)
"""A new database runs every migration, so every database of a version has the same tables."""
VERSION = len(MIGRATIONS)


class DiskFullError(UnavailableError):
    """The transaction changed nothing, and can be repeated once the disk cache has made room."""


@contextmanager
def transaction(path: Path, writing: bool = True, creating: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a transaction. Unless `creating`, a missing file acts as an empty database and is not created."""
    try:
        if creating:
            make_private_folder(path.parent)
            path.touch(FILE_MODE)
            restrict_state_folder(path.parent)
        location = path if path.exists() else ":memory:"
        with closing(sqlite3.connect(location, timeout=LOCK_TIMEOUT_S, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE" if writing or _version(database) < VERSION else "BEGIN")
            if (version := _version(database)) > VERSION:
                raise UnavailableError(f"{path} has version {version}, from a newer kvrelay than this")
            if version < VERSION:
                _migrate(database, version)
            yield database
            database.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        is_full = error.errno == errno.ENOSPC if isinstance(error, OSError) else "disk is full" in str(error)
        raise (DiskFullError if is_full else UnavailableError)(f"cannot keep contexts in {path}: {error}") from error


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _of_version_2(tokens: bytes, messages: str | None, chat_tokens: bytes | None) -> Content:
    parsed = json.loads(messages) if messages else None
    return Content(as_list(tokens), parsed, chat_tokens=as_list(chat_tokens or b""), text="")


def _migrate(database: sqlite3.Connection, version: int) -> None:
    database.create_function("unescaped", 1, lambda stored: messages_json(json.loads(stored)))
    database.create_function("charge_for", 2, charge_for)
    database.create_function("block_digests", 1, lambda tokens: Prefix(tokens).block_digests())
    database.create_function("blocks_for", 1, blocks_for)
    database.create_function("hash_of", 2, lambda tokens, messages: _of_version_2(tokens, messages, None).sha256())
    database.create_function("kind_of", 2, lambda messages, chat_tokens: _of_version_2(b"", messages, chat_tokens).kind)
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {VERSION}")
