"""The purges that workers have yet to do, as rows of contexts.sqlite. The caller opens the transaction."""

import sqlite3
import time
from collections.abc import Collection

import numpy as np

from kvrelay.cache.keys import BLOCK_TOKENS, CacheNamespace
from kvrelay.gateway.contexts.content import DIGEST_BYTES, TOKEN, Prefix, as_bytes
from kvrelay.gateway.contexts.holders import IN_MEMORY, MAX_DISK_ABSENCE_S
from kvrelay.gateway.contexts.rows import Owner


def record_uses(database: sqlite3.Connection, context: str, models: Collection[str]) -> None:
    """Record the cache names under which the context's KV cache must be purged when the context is removed."""
    database.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?)", [(context, model) for model in models])


def recorded_uses(database: sqlite3.Connection, context: str) -> list[str]:
    return [model for (model,) in database.execute("SELECT model FROM uses WHERE context = ?", (context,))]


def record_first_segments(database: sqlite3.Connection, context: str, digests: Collection[bytes]) -> None:
    """Record where a compacted context's KV cache starts. A release with another `METHOD` cannot compute that."""
    database.executemany("INSERT OR IGNORE INTO first_segments VALUES (?, ?)", [(context, one) for one in digests])


def recorded_first_segments(database: sqlite3.Connection, context: str) -> set[bytes]:
    return {digest for (digest,) in database.execute("SELECT digest FROM first_segments WHERE context = ?", (context,))}


def take_first_blocks(database: sqlite3.Connection, context: str) -> list[Prefix]:
    """Remove a context's recorded first segments, and return the first block of each."""
    digests = recorded_first_segments(database, context)
    database.execute("DELETE FROM first_segments WHERE context = ?", (context,))
    return [Prefix(as_bytes([0] * BLOCK_TOKENS), {0: digest}) for digest in digests]


def queue_purges(
    database: sqlite3.Connection,
    owner: Owner,
    context: str,
    prefix: Prefix,
    models: Collection[str],
    holders: Collection[str],
) -> None:
    """Queue the purge of a removed prefix, starting at its first block that no stored prefix of the tenant shares."""
    digests = prefix.block_digests()
    shared, neighbour = _longest_shared(database, owner, digests)
    if shared:
        # The shared blocks stay cached under these weights, so the neighbour's removal must purge them there too.
        record_uses(database, neighbour, models)
    if shared == len(digests) // DIGEST_BYTES:
        return
    slots = np.frombuffer(prefix.slots, TOKEN)[: (shared + 1) * BLOCK_TOKENS].tolist()
    for model in models:
        [key] = CacheNamespace(model, owner.tenant, segment_digests=prefix.segment_digests).block_keys(slots)[shared:]
        rows = [(context, holder, key, int(time.time())) for holder in holders]
        # A replaced row gets a new number, so finishing the earlier purge does not delete this one.
        database.executemany("REPLACE INTO purges (context, holder, key, asked_at) VALUES (?, ?, ?, ?)", rows)


def drop_stale_purges(database: sqlite3.Connection, holders: Collection[str]) -> None:
    """Drop the purges that are too old, and those of ended processes that had no disk cache."""
    database.execute("DELETE FROM purges WHERE asked_at < ?", (time.time() - MAX_DISK_ABSENCE_S,))
    # Each step is one look-up in the index. A scan would cost as much as every purge that is waiting.
    holder = ""
    while holder := database.execute("SELECT min(holder) FROM purges WHERE holder > ?", (holder,)).fetchone()[0]:
        if holder.startswith(IN_MEMORY) and holder not in holders:
            database.execute("DELETE FROM purges WHERE holder = ?", (holder,))


def _longest_shared(database: sqlite3.Connection, owner: Owner, digests: bytes) -> tuple[int, str]:
    """Return the most leading blocks that another prefix shares, and its context. Only index neighbours can win."""
    best = (0, "")
    for side in ("digests <= ? ORDER BY digests DESC", "digests > ? ORDER BY digests"):
        query = f"SELECT context, digests FROM prefixes WHERE tenant = ? AND vocabulary = ? AND {side} LIMIT 1"
        for neighbour, others in database.execute(query, (owner.tenant, owner.tokenizer_hash, digests)).fetchall():
            size = min(len(digests), len(others))
            differs = np.frombuffer(digests[:size], np.uint8) != np.frombuffer(others[:size], np.uint8)
            best = max(best, (int(np.append(differs, True).argmax()) // DIGEST_BYTES, neighbour))
    return best
