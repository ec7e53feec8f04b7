"""What version 1 of each format looks like, written here without kvrelay. Every release must go on opening it."""

import sqlite3
import struct
import zlib
from contextlib import closing
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
import torch

from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.bench.load.metrics import parse_benchmark
from kvrelay.cache.compacted import SegmentLayout
from kvrelay.cache.files import BlockLabel
from kvrelay.cache.keys import CacheNamespace
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment
from kvrelay.cache.tiers import DiskTier
from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.gateway.contexts.content import Content
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.store import ContextStore, Holders, Purge
from kvrelay.results import Context
from tests.support.engines import load

CONTEXTS_1 = """
CREATE TABLE contexts (id TEXT PRIMARY KEY, tenant TEXT NOT NULL, vocabulary TEXT NOT NULL, name TEXT NOT NULL,
    length INTEGER NOT NULL, created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL, messages TEXT,
    tokens BLOB NOT NULL);
CREATE TABLE purges (context TEXT NOT NULL, worker TEXT NOT NULL, model TEXT NOT NULL, key BLOB NOT NULL,
    asked_at INTEGER NOT NULL, PRIMARY KEY (context, worker, key));
CREATE TABLE uses (context TEXT NOT NULL, model TEXT NOT NULL, PRIMARY KEY (context, model));
INSERT INTO contexts VALUES ('ctx-1', 'shop', 'v', 'book', 2, 5, 9000000000, '[{"role": "user", "content": "a"}]',
    x'0700000000000100');
INSERT INTO purges VALUES ('ctx-0', 'decode-0', 'm', x'ab', 9000000000);
PRAGMA user_version = 1;
"""


def write_database(folder, script):
    with closing(sqlite3.connect(folder / "contexts.sqlite")) as database:
        database.executescript(script)
    return ContextStore(folder)


def test_contexts_of_version_1(tmp_path):
    store, owner = write_database(tmp_path, CONTEXTS_1), Owner("shop", "v")
    described = Context(id="ctx-1", name="book", tokens=2, created_at=5, expires_at=9 * 10**9, tenant="shop")
    digest = sha256(b'[{"content":"a","role":"user"}]').hexdigest()
    assert store.describe(owner) == [replace(described, version=1, kind="messages", sha256=digest)]
    content = Content([7, 65536], [{"role": "user", "content": "a"}], created_at=5, chat_tokens=[])
    assert store.read(owner, "ctx-1", Holders("m", [])) == ("ctx-1", 1, content)
    assert store.pending_purges(["decode-0"]) == [Purge(1, "decode-0", b"\xab")]


@pytest.mark.parametrize("damage", ["newer", "not a database"])
def test_a_store_that_cannot_be_read_is_named_and_left_alone(tmp_path, damage):
    store, path = write_database(tmp_path, CONTEXTS_1 + "PRAGMA user_version = 99;"), tmp_path / "contexts.sqlite"
    if damage != "newer":
        path.write_bytes(b"x" * 5000)
    before = path.read_bytes()
    with pytest.raises(UnavailableError, match=rf"contexts\.sqlite.*{damage}"):
        store.remove_expired("v", Holders("m", []))
    assert path.read_bytes() == before


async def test_a_block_of_version_1(tmp_path):
    key, content = bytes(range(32)), b"sixteen tokens"
    (tmp_path / "00").mkdir()
    header = b"KVRELAYB\1\0\1\0" + key + struct.pack("<QI", len(content), zlib.crc32(content)) + bytes(8)
    (tmp_path / "00" / f"{key.hex()}-{'0' * 64}.hidden").write_bytes(header + content)
    with closing(DiskTier(tmp_path, 1 << 20)) as tier:
        assert tier.label(key) == BlockLabel(key, bytes(32), "hidden")
        found = []
        await tier.read([tier.label(key)], len(content), lambda _, block: found.append(block.tobytes()))
        assert found == [content]


def test_the_names_that_both_are_found_by(tiny_folder):
    assert CacheNamespace("model", "shop").block_keys(range(32))[1].hex()[:16] == "a5c77066f30fc434"
    assert Tokenizer(tiny_folder).fingerprint[:16] == "70c1e83bd9fcdea5"
    assert load(tiny_folder).fingerprint.config[:16] == "7a19a2205f9b7858"


BENCHMARK_1 = """{"version": 1, "name": "n", "model": "m",
"slo": {"second_token_s": 2.5, "token_time_s": 0.04, "gap_s": 0.25},
"results": [{"scenario": "goodput", "workload": "w", "requests": 10, "errors": {"full": 1},
    "first_token_ms": {"p50": 1, "p90": 2, "p99": 3}, "second_token_ms": null, "token_time_ms": null, "gap_ms": null,
    "tokens_per_s": 4, "requests_per_s": 4, "slo_share": 0.9, "cached_share": null, "routes": {"local": 9},
    "client_cores": 0.01, "goodput": {"requests_per_s": 5, "at_least": true,
        "trials": [{"requests_per_s": 5, "met": 9, "missed": 1, "passed": true}]}}]}"""


def test_benchmark_results_of_version_1():
    [figures] = parse_benchmark(BENCHMARK_1, "saved").results
    assert (figures.first_token_ms.p99, figures.goodput.trials[0].met) == (3, 9)
    with pytest.raises(InvalidRequestError, match="saved has version 2, from a newer kvrelay"):
        parse_benchmark('{"version": 2}', "saved")
    with pytest.raises(InvalidRequestError, match="saved is not the output of"):
        parse_benchmark(BENCHMARK_1[:99], "saved")


def test_a_compacted_segment_of_method_1():
    """A change to these keys or to this layout must raise METHOD, or blocks on users' disks would be misread."""
    segments, root = (Segment(0, 2, 1),), sha256(b"model\0shop").digest()
    digest = sha256(b"\0".join([b"1", b"ctx-1", b"1", struct.pack("<2I", 7, 9)])).digest()
    namespace = CacheNamespace("model", "shop", segment_digests=Recipe("ctx-1", segments, [7, 9]).digests())
    assert namespace.block_keys([0] * 16) == [sha256(root + digest).digest()]

    # A block has two layers of one head, so it has a page of keys and values, and a page that describes them.
    page = struct.pack("<64f", 1, 2, 3, 4, *[0] * 28, 5, 6, 7, 8, *[0] * 28)
    description = struct.pack("<f2i2e", 0.5, 1, 1, 0.25, -2).ljust(len(page), b"\0")
    store = PageStore([LayerState(1, 2, 2, torch.float32)] * 2, 1, torch.device("cpu"))
    store.write_block(0, np.frombuffer(bytearray(page + description), np.uint8))
    prefix = SegmentLayout(store).prefix([0], segments)
    is_own = prefix.biases.isfinite()
    assert prefix.pool[prefix.pages].transpose(1, 2)[is_own].tolist() == [[[1, 2], [5, 6]], [[3, 4], [7, 8]]]
    assert (prefix.biases[is_own].tolist(), prefix.first_entries.tolist()) == ([0.25, -2], [0, 1, 2])
    assert SegmentLayout(store).losses([0], segments) == [0.5]
