"""Opens contexts.sqlite, and brings its tables to the current version. docs/caching.md describes them."""

import errno
import json
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import blake2b
from pathlib import Path

import numpy as np

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.private import FILE_MODE, make_private_folder, restrict_state_folder
from kvrelay.errors import UnavailableError

TOKEN = np.dtype("<u4")
DIGEST_BYTES = 8
LEAST_CHARGE = 256
"""The tokens of quota that even the shortest context takes. They pay for its name and its rows."""
BYTES_PER_TOKEN = 8
"""Stored messages are charged one token for this many bytes, if that comes to more than their token count."""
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
MIGRATIONS = (VERSION_1, VERSION_2)
"""A new database runs every migration, so every database of a version has the same tables."""
VERSION = len(MIGRATIONS)


class DiskFullError(UnavailableError):
    """The transaction changed nothing, and can be repeated once the disk cache has made room."""


def messages_json(messages: list[dict[str, str]] | None) -> str | None:
    if not messages:
        return None
    # A lone surrogate has no UTF-8, and its backslash escape is also its JSON escape.
    return json.dumps(messages, ensure_ascii=False).encode(errors="backslashreplace").decode()


def charge_for(tokens: int, messages: str | None) -> int:
    """Return the tokens of quota that a context takes. `messages` is the JSON that is stored with it."""
    message_bytes = len(messages.encode()) if messages else 0
    return max(tokens, LEAST_CHARGE, math.ceil(message_bytes / BYTES_PER_TOKEN))


def block_digests(tokens: bytes) -> bytes:
    """Return a short hash of each whole block. Sorted by these, contexts that share the most blocks are adjacent."""
    size = BLOCK_TOKENS * TOKEN.itemsize
    blocks = (tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size))
    return b"".join(blake2b(block, digest_size=DIGEST_BYTES).digest() for block in blocks)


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


def _migrate(database: sqlite3.Connection, version: int) -> None:
    database.create_function("unescaped", 1, lambda stored: messages_json(json.loads(stored)))
    database.create_function("charge_for", 2, charge_for)
    database.create_function("block_digests", 1, block_digests)
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {VERSION}")
