"""Carries checkpoints between processes, on links of their own so that no state waits behind them."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvrelay.errors import LinkError
from kvrelay.models.checkpoint import shard_path, write_index
from kvrelay.models.hub import weight_files
from kvrelay.results import Requirement
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import CheckpointManifest, Identity

IDENTITY = Identity("files", "", "", "")
PIECES_AT_ONCE = 3
"""One is read, one travels and one is written."""
SILENT_S = 30.0


class CheckpointTransfer:
    def __init__(self, secret: bytes, rate_limiter: RateLimiter, required: Requirement | None) -> None:
        self._port = TransferAgent(IDENTITY, secret, lambda _: None, rate_limiter, required=required)

    async def start(self, worker: str, host: str, ucx: Ucx | None) -> None:
        self._peer = await self._port.start(worker, host, ucx)

    def publish(self, name: str, folder: Path) -> CheckpointManifest:
        files = weight_files(folder)
        self._port.files |= {f"{name}/{number}": file for number, file in enumerate(files)}
        return CheckpointManifest(self._peer, name, [file.stat().st_size for file in files])

    def withdraw(self, name: str) -> None:
        for lent in [lent for lent in self._port.files if lent.startswith(f"{name}/")]:
            del self._port.files[lent]

    async def fetch(self, manifest: CheckpointManifest, folder: Path) -> str:
        """Make a checkpoint of the parcel in an empty folder, and say what carried it."""
        link = await self._port.link_to(manifest.peer)
        pieces = _pieces(manifest.sizes, link)

        async def carry() -> None:
            for number, start, size in pieces:
                async with asyncio.timeout(SILENT_S):
                    content = await link.read_file(f"{manifest.name}/{number}", start, size)
                if len(content) != size:
                    raise LinkError(f"a file on {manifest.peer.worker} became shorter")
                await asyncio.to_thread(_write, shard_path(folder, number), start, content)

        lanes = [asyncio.create_task(carry()) for _ in range(PIECES_AT_ONCE)]
        try:
            await asyncio.gather(*lanes)
        except TimeoutError:
            link.close()
            raise LinkError(f"nothing came from {manifest.peer.worker} for {SILENT_S:g} s") from None
        finally:
            for lane in lanes:
                lane.cancel()
        await asyncio.to_thread(write_index, folder)
        return link.transport

    def close(self) -> None:
        self._port.close()


def _pieces(sizes: Sequence[int], link: InboundLink) -> Iterator[tuple[int, int, int]]:
    """Each one's file, start and size, which follows the link's rate."""
    for number, whole in enumerate(sizes):
        start = 0
        while size := min(link.piece_bytes, whole - start):
            yield number, start, size
            start += size


def _write(file: Path, start: int, content: bytes) -> None:
    file.touch(0o600)
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(content)
