"""The disk tier must not block its event loop, fill its disk, or let other users read its files."""

import asyncio
import errno
import os
import shutil
import weakref
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay.cache import tiers
from kvrelay.cache.files import BlockFiles, BlockLabel, aligned_bytes
from kvrelay.cache.private import restrict_state_folder
from kvrelay.cache.tiers import DiskTier, HostTier
from kvrelay.cache.tree import NO_PARENT

BLOCK = np.zeros(4000, np.uint8)


def put_chain(tier, first, length, parent=NO_PARENT):
    keys = [number.to_bytes(32) for number in range(first, first + length)]
    for before, key in pairwise([parent, *keys]):
        tier.put(BlockLabel(key, before, "kv"), BLOCK, 1.0)
    return keys


@pytest.fixture
def open_tier(tmp_path):
    opened = []

    def open_tier():
        opened.append(DiskTier(tmp_path / "state" / "cache" / "decode-0", 1 << 30))
        return opened[-1]

    yield open_tier
    for tier in opened:
        tier.close()


async def test_a_large_purge_lets_the_event_loop_run_and_also_takes_blocks_that_come_meanwhile():
    tier, turns = HostTier(1 << 40), 0
    [root], kept = put_chain(tier, 1, 1), put_chain(tier, 2, 5)
    for first in range(100, 5100, 10):
        put_chain(tier, first, 10, root)
    purge = asyncio.create_task(tier.purge([root]))
    while not purge.done():
        turns += 1
        put_chain(tier, 10_000 + turns, 1, root)
        before = len(tier.contents)
        await asyncio.sleep(0)
        assert before - len(tier.contents) <= tiers.STEPS_PER_TURN
    assert list(tier.contents) == kept


async def test_the_cache_leaves_room_on_its_disk_and_frees_space_for_other_files(open_tier, tmp_path, monkeypatch):
    def blocks():
        return len(list(tmp_path.rglob("*.kv")))

    async def settle():
        await tier.flush()
        await tier.fit_to_disk()
        await tier.flush()
        return blocks()

    disk_blocks, others = 80, 0
    usage = lambda _: SimpleNamespace(total=4096 * disk_blocks, free=4096 * (disk_blocks - others - blocks()))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", usage)
    tier = open_tier()
    put_chain(tier, 1, 100)
    assert await settle() == 70 and "nearly full" in tier.problem
    newer = put_chain(tier, 1000, 20)
    assert await settle() == 70 and tier.tree.matched_blocks(newer) == 20
    others = 10
    maintaining = asyncio.create_task(tier.maintain())
    while blocks() > 60:
        await asyncio.sleep(0.01)
    maintaining.cancel()
    assert await settle() == 60 == len(tier.tree.entries)
    disk_blocks = 1000
    await settle()
    put_chain(tier, 2000, 100)
    assert await settle() == 160 and tier.problem is None


async def test_the_state_folder_is_its_owners_alone_even_if_it_was_left_open(open_tier, tmp_path):
    def open_to_others():
        return [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]

    umask = os.umask(0)
    try:
        put_chain(tier := open_tier(), 1, 3)
        tier.close()
    finally:
        os.umask(umask)
    assert not open_to_others()
    for path in (tmp_path / "state", tmp_path / "state" / "cache", *tmp_path.rglob("*.kv"), *tmp_path.rglob("lock")):
        path.chmod(0o755)
    restrict_state_folder(tmp_path / "state")
    assert len(open_tier().tree.entries) == 3 and not open_to_others()


def test_a_state_folder_that_holds_other_files_keeps_its_mode(tmp_path):
    for folder in (tmp_path / "cache", tmp_path / "photos", tmp_path):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    restrict_state_folder(tmp_path)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("", "photos", "cache")] == [0o755, 0o755, 0o700]


def test_saved_adapters_do_not_count_as_other_files_in_a_state_folder(tmp_path):
    (tmp_path / "adapters").mkdir()
    tmp_path.chmod(0o755)
    restrict_state_folder(tmp_path)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("", "adapters")] == [0o700, 0o700]


def test_a_file_system_that_refuses_direct_reads_is_read_through_the_page_cache(tmp_path, monkeypatch):
    label, content, real_open = BlockLabel(bytes(32), bytes(32), "kv"), np.arange(100, dtype=np.uint8), os.open

    def refuse_direct(name, flags, *mode):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(name, flags, *mode)

    with closing(BlockFiles(tmp_path)) as files:
        files.write(label, content)
        assert np.array_equal(files.read(label, 100, aligned_bytes(4096), direct=True), content)
        monkeypatch.setattr(os, "open", refuse_direct)
        assert np.array_equal(files.read(label, 100, aligned_bytes(4096), direct=True), content)


async def test_a_reading_thread_does_not_keep_the_buffer_of_a_large_snapshot(tmp_path, monkeypatch):
    buffers = []

    def tracked_bytes(size):
        buffers.append(weakref.ref(buffer := aligned_bytes(size)))
        return buffer

    monkeypatch.setattr(tiers, "aligned_bytes", tracked_bytes)
    monkeypatch.setattr(tiers, "MAX_KEPT_BUFFER_BYTES", len(BLOCK) - 1)
    with closing(DiskTier(tmp_path, 1 << 20)) as tier:
        [key] = put_chain(tier, 1, 1)
        await tier.read([tier.label(key)], len(BLOCK), lambda *_: True)
        assert [buffer() for buffer in buffers] == [None]
