"""The store of contexts, without workers."""

import json
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from kvrelay import NotFoundError, QuotaExceededError
from kvrelay.cache import recipe
from kvrelay.cache.keys import CacheNamespace
from kvrelay.cache.segments import Segment
from kvrelay.gateway.contexts import schema as context_schema
from kvrelay.gateway.contexts import store as context_store
from kvrelay.gateway.contexts.content import Compaction, Content, Version
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.store import ContextStore, Holders, Write
from tests.support.contexts import add_context

OWNER = Owner("a", "vocabulary")
HOLDERS = Holders("model", ["decode-0"])
QUOTA = 10**7


@pytest.fixture
def store(tmp_path):
    return ContextStore(tmp_path)


def add(store, tokens, holders=HOLDERS, quota=QUOTA, **content):
    return add_context(store, OWNER, Content(tokens, **content), holders, quota).id


def key_of(tokens, block, model="model"):
    return CacheNamespace(model, OWNER.tenant).block_keys(tokens)[block]


def purged(store, identifier):
    store.delete(OWNER, identifier, HOLDERS)
    return {purge.key for purge in store.pending_purges(HOLDERS.present, identifier)}


def write_version_1(store, contexts):
    """`contexts` has the tokens, the messages and the expiry of each."""
    with closing(sqlite3.connect(store.path)) as database, database:
        for statement in (*context_schema.VERSION_1, "PRAGMA user_version = 1"):
            database.execute(statement)
        for number, (tokens, messages, expires_at) in enumerate(contexts):
            described = (f"ctx-{number}", OWNER.tenant, OWNER.tokenizer_hash, "old", len(tokens), 1234, expires_at)
            stored = (messages and json.dumps(messages), np.array(tokens, "<u4").tobytes())
            database.execute("INSERT INTO contexts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*described, *stored))
        database.execute("INSERT INTO uses VALUES ('ctx-0', 'update')")
        database.execute("INSERT INTO purges VALUES ('ctx-gone', 'decode-1', 'model', x'07', ?)", (int(time.time()),))


def test_version_1_is_migrated_with_its_dates_uses_and_pending_purges(store):
    tokens, messages = list(range(40)), [{"role": "system", "content": "я" * 40_000}]
    write_version_1(store, [(tokens, messages, 2**40), (tokens[:20], None, 2**40)])
    assert store.read(OWNER, "ctx-0", HOLDERS).content == Content(tokens, messages, 1234, [])
    assert store.usage(OWNER, QUOTA)[0].charged_tokens == 10_005 + 256
    assert [purge.key for purge in store.pending_purges(["decode-1"])] == [b"\7"]
    assert purged(store, "ctx-0") == {key_of(tokens, 1), key_of(tokens, 1, "update")}


def test_expiry_costs_what_it_removes_and_holds_the_lock_for_one_batch(tmp_path, monkeypatch):
    connect, instructions = sqlite3.connect, []

    def counting(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: instructions.append(1), 100)
        return database

    def cost(expired, live):
        (folder := tmp_path / f"{expired}-{live}").mkdir()
        store = ContextStore(folder)
        write_version_1(store, [([n] * 48, None, 1 if n < expired else 2**40) for n in range(expired + live)])
        assert len(store.describe(OWNER)) == live
        instructions.clear()
        batches = list(iter(lambda: store.remove_expired(OWNER.tokenizer_hash, HOLDERS), 0))
        assert sum(batches) == expired and max(batches, default=0) <= context_store.CONTEXTS_PER_SWEEP
        return len(instructions)

    monkeypatch.setattr(sqlite3, "connect", counting)
    assert cost(1000, 3000) < 12 * cost(100, 300)
    assert cost(0, 4000) <= 1


def test_an_idle_sweep_and_a_read_do_not_wait_for_a_writer(store, monkeypatch):
    monkeypatch.setattr(context_schema, "LOCK_TIMEOUT_S", 0)
    identifier = add(store, [1, 2])
    with context_schema.transaction(store.path):
        assert store.remove_expired(OWNER.tokenizer_hash, HOLDERS) == 0
        assert store.read(OWNER, identifier, HOLDERS).content.tokens == [1, 2]


def test_a_purge_starts_at_the_first_block_that_no_other_context_has(store):
    rng = random.Random(0)
    blocks = [rng.choices(range(2), k=rng.randint(1, 5)) for _ in range(24)]
    left = {add(store, [token for token in chain for _ in range(16)] + [9]): chain for chain in blocks}
    while left:
        identifier, chain = left.popitem()
        own = [n for n in range(len(chain)) if all(other[: n + 1] != chain[: n + 1] for other in left.values())]
        tokens = [token for token in chain for _ in range(16)]
        assert purged(store, identifier) == {key_of(tokens, block) for block in own[:1]}


def test_shared_blocks_are_purged_in_the_end_under_weights_that_only_the_other_context_ran_on(store):
    tokens = list(range(32))
    first, second = add(store, tokens, HOLDERS._replace(model="update")), add(store, tokens)
    assert purged(store, first) == set()
    assert purged(store, second) == {key_of(tokens, 0), key_of(tokens, 0, "update")}


def test_its_date_and_chat_tokens_are_kept_and_both_prefixes_are_purged(store):
    text, chat = list(range(20)), list(range(100, 120))
    identifier = add(store, text, created_at=77, chat_tokens=chat)
    assert store.read(OWNER, identifier, HOLDERS).content == Content(text, None, 77, chat)
    assert purged(store, identifier) == {key_of(text, 0), key_of(chat, 0)}
    assert store.describe(OWNER) == []
    with pytest.raises(NotFoundError):
        store.read(OWNER, identifier, HOLDERS)


def test_stored_messages_are_charged_by_their_bytes_when_they_yield_few_tokens(store):
    messages = [{"role": "user", "content": "é\ud800", "name": "x" * 40_000}]
    identifier = add(store, [1] * 27, quota=8000, messages=messages)
    assert store.read(OWNER, identifier, HOLDERS).content.messages == messages
    with pytest.raises(QuotaExceededError, match=r"would take 5,0\d\d tokens of a quota of 8,000"):
        add(store, [1] * 27, quota=8000, messages=messages)


KILLED_CHANGE = """
import os, pathlib, sys
from kvrelay.gateway.contexts import store
from kvrelay.gateway.contexts.content import Content, Version

store.drop_stale_purges = lambda *_: os.kill(os.getpid(), 9)
# The content is larger than SQLite's page cache, so part of it reaches the file before the kill.
write = store.Write(store.Owner("a", "vocabulary"), Version(sys.argv[2], 0, Content([9] * 10**6)), 10**7, "tokens")
store.ContextStore(pathlib.Path(sys.argv[1])).change(write, 1, store.Holders("model", ["decode-0"]))
"""


def test_a_kill_in_the_middle_of_storing_a_change_leaves_the_old_version_and_purges_nothing(store):
    tokens = list(range(32))
    identifier = add(store, tokens)
    killed = subprocess.run([sys.executable, "-c", KILLED_CHANGE, store.path.parent, identifier], check=False)
    assert killed.returncode == -signal.SIGKILL and store.path.stat().st_size > 10**6
    version = store.read(OWNER, identifier, HOLDERS)
    assert (version.number, version.content.tokens, store.pending_purges(HOLDERS.present)) == (1, tokens, [])
    assert purged(store, identifier) == {key_of(tokens, 0)}


def test_a_compacted_context_is_charged_for_what_the_store_holds_if_that_is_more_than_its_state(store):
    compaction = Compaction("ctx", 32, (Segment(0, 8176, 15),), 0.5)
    add(store, [1] * 8192, compaction=compaction)
    assert store.usage(OWNER, QUOTA)[0].charged_tokens == 8192 * 4 // 64
    add(store, [1] * 8192, compaction=compaction, text=" " * 64_000)
    assert store.usage(OWNER, QUOTA)[0].charged_tokens == 512 + 1000


@pytest.mark.parametrize("is_deleted", [True, False])
def test_compacted_state_is_purged_under_every_method_that_it_was_used_with(store, monkeypatch, is_deleted):
    content = Content([1] * 80, chat_tokens=[2] * 90, compaction=Compaction("ctx", 4, (Segment(0, 64, 1),)))

    def first_keys():
        namespaces = (
            CacheNamespace("model", OWNER.tenant, segment_digests=content.recipe(form).digests())
            for form in (content.tokens, content.chat_tokens)
        )
        return {namespace.block_keys([0] * 16)[0] for namespace in namespaces}

    identifier, earlier = add_context(store, OWNER, content, HOLDERS).id, first_keys()
    monkeypatch.setattr(recipe, "METHOD", recipe.METHOD + 1)
    store.read(OWNER, identifier, HOLDERS)
    earlier |= first_keys()
    monkeypatch.setattr(recipe, "METHOD", recipe.METHOD + 1)
    if is_deleted:
        assert purged(store, identifier) == earlier | first_keys()
    else:
        store.change(Write(OWNER, Version(identifier, 0, content._replace(tokens=[1] * 81)), QUOTA, ""), 1, HOLDERS)
        assert {purge.key for purge in store.pending_purges(HOLDERS.present)} == earlier


def test_a_context_whose_loss_is_not_a_number_can_be_read_and_deleted(store):
    identifier = add(store, [1] * 80, compaction=Compaction("ctx", 4, (Segment(0, 64, 1),)).measured([float("nan")]))
    assert store.describe(OWNER)[0].loss is store.read(OWNER, identifier, HOLDERS).content.compaction.loss is None
    assert purged(store, identifier)
