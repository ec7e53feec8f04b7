"""Finds, reads and writes contexts as rows of contexts.sqlite. The caller opens the transaction."""

import json
import re
import secrets
import sqlite3
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.segments import state_blocks
from kvrelay.errors import NameTakenError, NotFoundError, QuotaExceededError, invalid
from kvrelay.gateway.contexts.content import Compaction, Content, Prefix, Version, as_bytes, as_list, messages_json
from kvrelay.results import Context
from kvrelay.routing.costs import StateSizes

ID = re.compile("ctx-[0-9a-f]{24}")
UNFIT_FOR_URLS = ("usage", ".", "..")
"""/v1/contexts/NAME would lead somewhere else for these names."""
IDS_IN_AN_ERROR = 20
DESCRIBED = ("id", "name", "created_at", "expires_at", "tenant", "version", "kind", "sha256", "compact", "loss")


class Owner(NamedTuple):
    """Who a context belongs to. Token ids mean nothing under another tokenizer, so the tokenizer is part of this."""

    tenant: str
    tokenizer_hash: str
    is_operator: bool = False
    """An operator may describe, extend and delete every context."""


def new_id() -> str:
    return f"ctx-{secrets.token_hex(12)}"


def visible_to(owner: Owner) -> tuple[str, tuple[object, ...]]:
    """Return an SQL condition and its arguments. The plus sign keeps SQLite from choosing the expiry index."""
    if owner.is_operator:
        return "+expires_at > ?", (time.time(),)
    return "tenant = ? AND +expires_at > ?", (owner.tenant, time.time())


def resolve(database: sqlite3.Connection, owner: Owner, reference: str) -> str:
    """Return the id of the context with this id or name. A name is always looked up in the owner's own tenant."""
    visible, arguments = visible_to(owner)
    if database.execute(f"SELECT 1 FROM contexts WHERE {visible} AND id = ?", (*arguments, reference)).fetchone():
        return reference
    named = _named(database, owner, reference)
    if not named:
        raise NotFoundError(f"context: there is no {reference[:80]!r}; it may have expired or been deleted", "context")
    if len(named) > 1:
        listed = ", ".join(named[:IDS_IN_AN_ERROR]) + (", ..." if len(named) > IDS_IN_AN_ERROR else "")
        problem = f"{len(named)} contexts from an earlier release are named {reference[:80]!r}"
        raise invalid("context", f"{problem}; use an id, or delete all but one. Newest first, they are {listed}")
    return named[0]


def check_name(database: sqlite3.Connection, owner: Owner, name: str) -> None:
    if ID.fullmatch(name):
        raise invalid("name", f"{name!r} has the form of an id")
    if name in UNFIT_FOR_URLS:
        raise invalid("name", f"{name!r} is reserved, because it cannot stand in a context's URL")
    if named := _named(database, owner, name):
        advice = "replace that context's content, delete it, or choose another name"
        raise NameTakenError(f"name: {name!r} is taken by {named[0]}; {advice}", "name")


def check_quota(database: sqlite3.Connection, owner: Owner, version: Version, quota: int, field: str) -> None:
    """Refuse a version that does not fit. One that takes no more than the version before it always fits."""
    query = "SELECT coalesce(sum(charge), 0) FROM contexts WHERE tenant = ? AND vocabulary = ? AND expires_at > ?"
    [used] = database.execute(query, (owner.tenant, owner.tokenizer_hash, time.time())).fetchone()
    [before] = database.execute("SELECT charge FROM contexts WHERE id = ?", (version.context,)).fetchone() or [0]
    charge, others = version.content.charge(), used - before
    if charge > before and others + charge > quota:
        problem = f"would take {charge:,} tokens of a quota of {quota:,}, and your other contexts take {others:,}"
        raise QuotaExceededError(f"{field}: {problem}", field)


def describe(
    database: sqlite3.Connection, owner: Owner, identifier: str | None, sizes: StateSizes | None
) -> list[Context]:
    condition, arguments = visible_to(owner) if identifier is None else ("id = ?", (identifier,))
    query = f"SELECT length, state_blocks, vocabulary, {', '.join(DESCRIBED)} FROM contexts WHERE {condition}"
    return [
        Context(
            tokens=length,
            state_bytes=_state_bytes(blocks, sizes) if tokenizer_hash == owner.tokenizer_hash else 0,
            other_tokenizer=tokenizer_hash != owner.tokenizer_hash,
            **dict(zip(DESCRIBED, described, strict=True)),
        )
        for length, blocks, tokenizer_hash, *described in database.execute(f"{query} ORDER BY rowid", arguments)
    ]


def _state_bytes(blocks: int, sizes: StateSizes | None) -> int:
    return sizes.state_bytes(0, blocks * BLOCK_TOKENS) if sizes else 0


def owner_of(database: sqlite3.Connection, identifier: str) -> Owner:
    return Owner(*database.execute("SELECT tenant, vocabulary FROM contexts WHERE id = ?", (identifier,)).fetchone())


def is_current(database: sqlite3.Connection, identifier: str, number: int) -> bool:
    query = "SELECT 1 FROM contexts WHERE id = ? AND version = ?"
    return bool(database.execute(query, (identifier, number)).fetchone())


def load(database: sqlite3.Connection, identifier: str) -> Version:
    query = "SELECT version, tokens, messages, rendered_at, text, compaction FROM contexts WHERE id = ?"
    number, tokens, messages, rendered_at, text, compaction = database.execute(query, (identifier,)).fetchone()
    content = Content(
        tokens=as_list(tokens),
        messages=messages and json.loads(messages),
        created_at=rendered_at,
        chat_tokens=next(reversed(chat_forms(database, identifier)), []),
        text=text,
        compaction=compaction and msgspec.json.decode(compaction, type=Compaction),
    )
    return Version(identifier, number, content)


def save(database: sqlite3.Connection, owner: Owner, identifier: str, content: Content) -> None:
    """Write a context's next version. The prefixes of the one before must have been taken."""
    compaction = content.compaction
    columns = {
        "length": len(content.tokens),
        "tokens": as_bytes(content.tokens),
        "messages": messages_json(content.messages),
        "text": content.text,
        "charge": content.charge(),
        "kind": content.kind,
        "sha256": content.sha256(),
        "state_blocks": state_blocks(len(content.tokens), content.segments),
        "compact": compaction and compaction.ratio,
        "loss": compaction and compaction.loss,
        "compaction": compaction and msgspec.json.encode(compaction).decode(),
    }
    assignments = ", ".join(f"{name} = ?" for name in columns)
    query = f"UPDATE contexts SET version = version + 1, {assignments} WHERE id = ?"
    database.execute(query, (*columns.values(), identifier))
    add_prefix(database, owner, identifier, content)
    if content.chat_tokens:
        add_prefix(database, owner, identifier, content, content.chat_tokens)


def add_prefix(
    database: sqlite3.Connection, owner: Owner, identifier: str, content: Content, chat_form: Sequence[int] = ()
) -> None:
    digests = content.prefix(chat_form or content.tokens).block_digests()
    row = (identifier, owner.tenant, owner.tokenizer_hash, digests, as_bytes(chat_form) or None)
    database.execute("INSERT INTO prefixes VALUES (?, ?, ?, ?, ?)", row)


def take_prefixes(database: sqlite3.Connection, identifier: str) -> list[Prefix]:
    """Remove and return the prefixes of a context's current version."""
    content = load(database, identifier).content
    prefixes = [content.prefix(form) for form in (content.tokens, *chat_forms(database, identifier))]
    database.execute("DELETE FROM prefixes WHERE context = ?", (identifier,))
    return prefixes


def chat_forms(database: sqlite3.Connection, identifier: str) -> list[list[int]]:
    query = "SELECT chat_tokens FROM prefixes WHERE context = ? AND chat_tokens IS NOT NULL ORDER BY rowid"
    return [as_list(tokens) for (tokens,) in database.execute(query, (identifier,))]


def _named(database: sqlite3.Connection, owner: Owner, name: str) -> list[str]:
    """Return the ids of the tenant's contexts of this name, newest first. Only an earlier release stored several."""
    if not name or ID.fullmatch(name):
        return []
    query = "SELECT id FROM contexts WHERE tenant = ? AND name = ? AND +expires_at > ? ORDER BY rowid DESC"
    return [identifier for (identifier,) in database.execute(query, (owner.tenant, name, time.time()))]
