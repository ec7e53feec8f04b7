"""Copies checkpoints and LoRA adapters between processes. It has its own links, so no KV transfer waits for them."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvrelay.errors import LinkError
from kvrelay.models.checkpoint import shard_path, write_index
from kvrelay.models.hub import weight_files
from kvrelay.models.lora.files import ADAPTER_FILES, adapter_files, is_adapter
from kvrelay.results import Requirement
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import CheckpointManifest, Identity

IDENTITY = Identity("files", "", "", "")
PIECES_AT_ONCE = 3
"""Three pieces fill the pipeline: one is being read, one is on the link, and one is being written."""
SILENT_S = 30.0


class CheckpointTransfer:
    def __init__(self, secret: bytes, rate_limiter: RateLimiter, required: Requirement | None) -> None:
        self._agent = TransferAgent(IDENTITY, secret, lambda _: None, rate_limiter, required=required)

    async def start(self, worker: str, host: str, ucx: Ucx | None) -> None:
        self._peer = await self._agent.start(worker, host, ucx)

    def publish(self, name: str, folder: Path) -> CheckpointManifest:
        files = adapter_files(folder) if is_adapter(name) else weight_files(folder)
        self._agent.files |= {f"{name}/{number}": file for number, file in enumerate(files)}
        return CheckpointManifest(self._peer, name, [file.stat().st_size for file in files])

    def withdraw(self, name: str) -> None:
        for key in [key for key in self._agent.files if key.startswith(f"{name}/")]:
            del self._agent.files[key]

    async def fetch(self, manifest: CheckpointManifest, folder: Path) -> str:
        """Download a published checkpoint into an empty folder, and return the name of the transport used."""
        link = await self._agent.link_to(manifest.peer)
        pieces = _pieces(manifest.sizes, link)

        async def download() -> None:
            for number, start, size in pieces:
                async with asyncio.timeout(SILENT_S):
                    content = await link.read_file(f"{manifest.name}/{number}", start, size)
                if len(content) != size:
                    raise LinkError(f"a file on {manifest.peer.worker} became shorter")
                await asyncio.to_thread(_write, _path(folder, manifest.name, number), start, content)

        tasks = [asyncio.create_task(download()) for _ in range(PIECES_AT_ONCE)]
        try:
            await asyncio.gather(*tasks)
        except TimeoutError:
            link.close()
            raise LinkError(f"nothing came from {manifest.peer.worker} for {SILENT_S:g} s") from None
        finally:
            for task in tasks:
                task.cancel()
        if not is_adapter(manifest.name):
            await asyncio.to_thread(write_index, folder)
        return link.transport

    def close(self) -> None:
        self._agent.close()


def _pieces(sizes: Sequence[int], link: InboundLink) -> Iterator[tuple[int, int, int]]:
    """Yield each piece's file number, offset and size. The size follows the link's measured rate."""
    for number, file_size in enumerate(sizes):
        start = 0
        while size := min(link.piece_bytes, file_size - start):
            yield number, start, size
            start += size


def _path(folder: Path, name: str, number: int) -> Path:
    return folder / ADAPTER_FILES[number] if is_adapter(name) else shard_path(folder, number)


def _write(file: Path, start: int, content: bytes) -> None:
    file.touch(0o600)
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(content)
