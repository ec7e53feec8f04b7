"""Turns a checkpoint folder, a trainer's `state_dict` or an adapter's folder into the messages that upload it."""

import json
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from kvrelay.client.requests import message_of
from kvrelay.errors import KvrelayError, ModelError, invalid
from kvrelay.models.text_files import MODEL_FILES
from kvrelay.v1.kvrelay_pb2 import LoadLoraRequest, UpdateWeightsRequest

Folder = str | os.PathLike[str]
Weights = Folder | Mapping[str, Any]

MESSAGE_BYTES = 2 << 20


class Upload(ABC):
    _size: int

    def __init__(self, on_progress: Callable[[int, int], object] | None) -> None:
        self._read_error: Exception | None = None
        self._on_progress = on_progress
        self._sent = 0

    def __iter__(self) -> Iterator[Message]:
        try:
            yield from self._messages()
        except Exception as error:
            self._read_error = error  # The server refuses an upload that lacks its last message.

    @contextmanager
    def raising_read_errors(self) -> Iterator[None]:
        """Raise the error that ended the iteration, if any, in place of the server's. gRPC would swallow it."""
        try:
            yield
        except KvrelayError as error:
            raise self._read_error or error from None

    @abstractmethod
    def _messages(self) -> Iterator[Message]: ...

    def _with_progress(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        for data in parts:
            yield data
            self._sent = min(self._sent + len(data), self._size)
            if self._on_progress:
                self._on_progress(self._sent, self._size)


class WeightsUpload(Upload):
    def __init__(self, weights: Weights, on_progress: Callable[[int, int], object] | None) -> None:
        super().__init__(on_progress)
        self._config: str | None = None
        self._model_files: list[Path] = []
        if isinstance(weights, Mapping):
            self._size, self._files = _state_dict_files(weights)
        elif isinstance(weights, str | os.PathLike):
            folder = Path(weights).expanduser()
            self._size, self._files, self._config = _folder_files(folder)
            self._model_files = [folder / name for name in MODEL_FILES if (folder / name).exists()]
        else:
            raise invalid("weights", f"should be a folder or a state_dict, not {type(weights).__name__}")

    def _messages(self) -> Iterator[UpdateWeightsRequest]:
        # The model's text files go first, so that a different model is refused before its weights are sent.
        for file in self._model_files:
            for data in _read(file, _stamp(file)):
                yield UpdateWeightsRequest(model_file=file.name, model_file_data=data)
        for number, parts in enumerate(self._files):
            for data in self._with_progress(parts):
                yield UpdateWeightsRequest(file=number, data=data, crc32=zlib.crc32(data))
        yield UpdateWeightsRequest(config=self._config, last=True)


class AdapterUpload(Upload):
    def __init__(self, name: str, path: Folder, on_progress: Callable[[int, int], object] | None) -> None:
        from kvrelay.models.hub import locate_adapter
        from kvrelay.models.lora.files import adapter_files, read_config_text

        super().__init__(on_progress)
        if not (path and isinstance(path, str | os.PathLike)):
            raise invalid("adapter", f"should be a folder or a name on the hub, not {path!r:.80}")
        try:
            config, tensors = adapter_files(locate_adapter(os.fspath(path)))
            self._first = message_of(LoadLoraRequest, name=name, config=read_config_text(config))
        except ModelError as error:
            raise invalid("adapter", str(error)) from None
        self._size, self._parts = tensors.stat().st_size, _read(tensors, _stamp(tensors), "adapter")

    def _messages(self) -> Iterator[LoadLoraRequest]:
        yield self._first
        for data in self._with_progress(self._parts):
            yield LoadLoraRequest(data=data, crc32=zlib.crc32(data))
        yield LoadLoraRequest(last=True)


def _folder_files(folder: Path) -> tuple[int, list[Iterator[bytes]], str | None]:
    from safetensors import SafetensorError, safe_open

    from kvrelay.models.config_file import read_whole_config
    from kvrelay.models.hub import weight_files

    if not folder.is_dir():
        raise invalid("weights", f"{folder} is not a folder")
    try:
        files = weight_files(folder)
        config = json.dumps(read_whole_config(folder)) if (folder / "config.json").exists() else None
    except ModelError as error:
        raise invalid("weights", str(error)) from None
    for file in files:
        try:
            safe_open(file, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise invalid("weights", f"cannot read {file}: {error}") from None
    return sum(file.stat().st_size for file in files), [_read(file, _stamp(file)) for file in files], config


def _read(file: Path, stamp: object, field: str = "weights") -> Iterator[bytes]:
    try:
        with file.open("rb") as opened:
            yield from iter(partial(opened.read, MESSAGE_BYTES), b"")
        if _stamp(file) != stamp:
            raise invalid(field, f"{file} changed during the update")
    except OSError as error:
        raise invalid(field, f"cannot read {file}: {error.strerror}") from None


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _state_dict_files(tensors: Mapping[str, Any]) -> tuple[int, list[Iterator[bytes]]]:
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and hasattr(tensor, "is_inference")):
            raise invalid("weights", f"should map names to torch tensors, and {name!r} is a {type(tensor).__name__}")
    files = [_serialize(name, tensor, _version_counter(tensor)) for name, tensor in tensors.items()]
    return sum(tensor.nbytes for tensor in tensors.values()), files


def _version_counter(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _serialize(name: str, tensor: Any, version: int | None) -> Iterator[bytes]:
    """Yield one tensor as its own safetensors file, so that only one at a time is copied to the host."""
    from safetensors.torch import save

    try:
        content = save({name: tensor.detach().cpu().contiguous()})
    except Exception as error:  # torch and safetensors raise many kinds of error.
        raise invalid("weights", f"cannot read {name}, which must be whole and dense: {error}") from error
    if _version_counter(tensor) != version:
        raise invalid("weights", f"{name} changed during the update; wait for it to end before the next optimizer step")
    for start in range(0, len(content), MESSAGE_BYTES):
        yield content[start : start + MESSAGE_BYTES]
