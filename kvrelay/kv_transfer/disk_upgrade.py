"""Converts the disk blocks that release 718e64b stored for a model that has moved to the tuned back end since.

Such a model has another cache name now, and another layout within a block. A key is a hash of tokens, and the disk
holds no tokens. So a chain of blocks can get its new keys only when a prompt that starts with it arrives.
"""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from kvrelay.cache.files import BlockBytes, BlockLabel, size_on_disk
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.private import open_private
from kvrelay.cache.tiers import DiskTier
from kvrelay.cache.tree import NO_PARENT
from kvrelay.engine.engine import Engine
from kvrelay.errors import ModelError
from kvrelay.models.general.former_name import former_cache_name, was_general
from kvrelay.models.spec import ModelSpec
from kvrelay.protocol.job import Job

log = logging.getLogger(__name__)

BATCH_BYTES = 64 << 20
"""About this much is in memory at a time."""


class UpgradeRecord(msgspec.Struct):
    """The content of `upgrade.json`. It saves a worker from hashing its checkpoint at every start."""

    first_blocks: list[bytes]
    """The chains that the folder had when the record was made start with these keys. Later chains need no upgrade."""
    former_names: dict[str, dict[str, str]] = {}
    """This has the former cache names, by the present cache name and then by the dtype of the blocks."""


class _Chain(NamedTuple):
    """A prompt's keys under a former cache name, and the dtype of the blocks that were stored under that name."""

    keys: list[bytes]
    dtype: torch.dtype


class DiskUpgrade:
    """It does nothing unless `former_names` has an entry."""

    def __init__(self, engine: Engine) -> None:
        self.former_names: dict[str, torch.dtype] = {}
        """The disk may hold blocks under these cache names, each with the dtype of its blocks."""
        self.converting = asyncio.Lock()
        """A purge must hold this. Otherwise a block that was read before the purge could be stored after it."""
        self._engine = engine
        self._fingerprint = engine.model.fingerprint
        self._dtype = engine.model.kernels.dtype
        self._tasks: set[asyncio.Task[None]] = set()

    async def find_former_names(self) -> None:
        """Call this before the first job. It reads the checkpoint if the disk has blocks that may be this model's."""
        model = self._engine.model
        disk = next((tier for tier in self._engine.tiers if isinstance(tier, DiskTier)), None)
        if disk is None or not was_general(model):
            return
        assert isinstance(model.spec, ModelSpec)
        self._disk, self._spec = disk, model.spec
        path, entries = disk.files.folder / "upgrade.json", disk.tree.entries
        record = _read_record(path) or UpgradeRecord([key for key in entries if entries[key].parent == NO_PARENT])
        record.first_blocks = [key for key in record.first_blocks if key in entries and entries[key].form == "kv"]
        sizes = {entries[key].size for key in record.first_blocks}
        # On many CPUs, `--dtype auto` is float32 for the general back end and bfloat16 for the tuned one.
        for dtype in {self._dtype, torch.float32}:
            if size_on_disk(self._block_bytes(dtype)) not in sizes:
                continue
            known = record.former_names.setdefault(self._fingerprint.cache_name, {})
            try:
                if str(dtype) not in known:
                    log.warning("Reading the weights once more, to find their blocks in an earlier release's cache")
                    known[str(dtype)] = await asyncio.to_thread(former_cache_name, model.folder, model.spec, dtype)
                self.former_names[known[str(dtype)]] = dtype
            except ModelError as error:
                log.warning("An earlier release's disk cache cannot be used: %s", error)
        with contextlib.suppress(OSError), open(path, "wb", opener=open_private) as file:
            file.write(msgspec.json.encode(record))

    def start(self, job: Job) -> asyncio.Task[None] | None:
        """Start to convert the blocks of a job's prompt, if it has any to convert. The task may outlast the job."""
        if not self.former_names or job.version not in ("", self._fingerprint.weights):
            return None
        tree, chains = self._disk.tree, []
        for name, dtype in self.former_names.items():
            namespace = job.cache_namespace(name)
            if tree.matched_blocks(namespace.block_keys(job.prompt[:BLOCK_TOKENS])):
                chains.append(_Chain(namespace.block_keys(job.prompt), dtype))
        if not chains:
            return None
        former = max(chains, key=lambda chain: tree.matched_blocks(chain.keys))
        keys = job.cache_namespace(self._fingerprint.cache_name).block_keys(job.prompt)
        if tree.matched_blocks(former.keys) <= tree.matched_blocks(keys):
            return None
        task = asyncio.create_task(self._convert_chain(former, keys))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _convert_chain(self, former: _Chain, keys: list[bytes]) -> None:
        tree, has_progressed = self._disk.tree, True
        while has_progressed:
            async with self.converting:
                has_progressed = await self._convert_batch(former, keys)
        # A former block stays for as long as another prompt's blocks descend from it.
        for key in reversed(former.keys[: min(tree.matched_blocks(former.keys), tree.matched_blocks(keys))]):
            if tree.entries[key].children:
                break
            tree.remove(key)

    async def _convert_batch(self, former: _Chain, keys: list[bytes]) -> bool:
        """Store the chain's next blocks under their new keys. Return whether another call may convert more."""
        disk, size = self._disk, self._block_bytes(former.dtype)
        first, stored = disk.tree.matched_blocks(keys), disk.tree.matched_blocks(former.keys)
        if first >= stored:
            return False
        cost = self._engine.scheduler.costs.relative_cost(stored * BLOCK_TOKENS, ())
        disk.touch(former.keys[stored - 1], cost)  # A full cache then evicts other chains to make room.
        wanted = former.keys[first : min(stored, first + max(1, BATCH_BYTES // size))]
        contents: list[BlockBytes] = []

        def convert(_: int, content: BlockBytes) -> bool:
            contents.append(self._in_tuned_layout(content, former.dtype))
            return True

        with contextlib.suppress(OSError):  # The tier cuts the chain at a damaged file, and reports it.
            await disk.read([label for key in wanted if (label := disk.label(key))], size, convert)
        for block, content in enumerate(contents, first):
            disk.put(BlockLabel(keys[block], keys[block - 1] if block else NO_PARENT, "kv"), content, cost)
        await disk.flush()
        return disk.tree.matched_blocks(keys) > first

    def _in_tuned_layout(self, content: BlockBytes, dtype: torch.dtype) -> BlockBytes:
        """Turn [layer, K or V, token, head, head_dim] into [layer, head, K or V, token, head_dim]."""
        spec = self._spec
        vectors = content.reshape(len(spec.layers), 2, BLOCK_TOKENS, spec.kv_heads, -1)
        moved = torch.from_numpy(vectors.transpose(0, 3, 1, 2, 4).flatten())
        return moved.view(dtype).to(self._dtype).view(torch.uint8).numpy()

    def _block_bytes(self, dtype: torch.dtype) -> int:
        spec = self._spec
        return len(spec.layers) * 2 * BLOCK_TOKENS * spec.kv_heads * spec.head_dim * dtype.itemsize


def _read_record(path: Path) -> UpgradeRecord | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=UpgradeRecord)
    except (OSError, msgspec.DecodeError):
        return None
