"""Writes what a client uploads to a worker: a checkpoint's files, or an adapter's."""

import zlib
from pathlib import Path

from kvrelay.errors import ModelError
from kvrelay.models.checkpoint import shard_path
from kvrelay.models.lora.files import ADAPTER_FILES, is_adapter
from kvrelay.protocol.messages import CheckpointChunk


def append_chunk(upload: str, folder: Path, chunk: CheckpointChunk) -> None:
    if chunk.crc32 is not None and zlib.crc32(chunk.data) != chunk.crc32:
        raise ModelError(f"a piece of file {chunk.file} did not arrive as it was sent")
    names = ADAPTER_FILES if is_adapter(upload) else ("config.json", shard_path(folder, chunk.file).name)
    config, tensors = (folder / name for name in names)
    if chunk.config is not None:
        config.write_text(chunk.config, "utf-8")
    if chunk.data:
        with tensors.open("ab") as file:
            file.write(chunk.data)


def without_folder(error: ModelError, upload: str, folder: Path) -> ModelError:
    """An upload's folder is internal, so its path is left out of the caller's message."""
    message = str(error).replace(f"{folder}/", "").replace(f" in {folder}", "")
    return ModelError(message.replace(str(folder), "the adapter" if is_adapter(upload) else "the checkpoint"))
