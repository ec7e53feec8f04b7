"""A checkpoint's folder or a trainer's `state_dict`, as the messages of an update."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.errors import KvrelayError, ModelError, invalid
from kvrelay.models.text_files import MODEL_FILES
from kvrelay.v1.kvrelay_pb2 import UpdateWeightsRequest

Weights = str | os.PathLike[str] | Mapping[str, Any]

PIECE_BYTES = 2 << 20


class Upload:
    def __init__(self, weights: Weights, on_progress: Callable[[int, int], object] | None) -> None:
        self._problem: Exception | None = None
        self._on_progress = on_progress
        self._config: str | None = None
        self._model_files: list[Path] = []
        if isinstance(weights, Mapping):
            self._size, self._files = _of_state_dict(weights)
        elif isinstance(weights, str | os.PathLike):
            folder = Path(weights).expanduser()
            self._size, self._files, self._config = _of_folder(folder)
            self._model_files = [folder / name for name in MODEL_FILES if (folder / name).exists()]
        else:
            raise invalid("weights", f"should be a folder or a state_dict, not {type(weights).__name__}")

    def __iter__(self) -> Iterator[UpdateWeightsRequest]:
        sent = 0
        try:
            # These go first, so that another model is refused before its weights are sent.
            for file in self._model_files:
                for data in _read(file, _stamp(file)):
                    yield UpdateWeightsRequest(model_file=file.name, model_file_data=data)
            for number, pieces in enumerate(self._files):
                for data in pieces:
                    yield UpdateWeightsRequest(file=number, data=data, crc32=zlib.crc32(data))
                    sent = min(sent + len(data), self._size)
                    if self._on_progress:
                        self._on_progress(sent, self._size)
        except Exception as error:
            self._problem = error  # without its last message, the server refuses the update
        else:
            yield UpdateWeightsRequest(config=self._config, last=True)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """gRPC would swallow an error that came while it was reading the messages, so that is raised from here."""
        try:
            yield
        except KvrelayError as error:
            raise self._problem or error from None


def _of_folder(folder: Path) -> tuple[int, list[Iterator[bytes]], str | None]:
    from safetensors import SafetensorError, safe_open

    from kvrelay.models.hub import read_json, weight_files

    if not folder.is_dir():
        raise invalid("weights", f"{folder} is not a folder")
    try:
        files = weight_files(folder)
        config = json.dumps(read_json(folder / "config.json")) if (folder / "config.json").exists() else None
    except ModelError as error:
        raise invalid("weights", str(error)) from None
    for file in files:
        try:
            safe_open(file, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise invalid("weights", f"cannot read {file}: {error}") from None
    return sum(file.stat().st_size for file in files), [_read(file, _stamp(file)) for file in files], config


def _read(file: Path, stamp: object) -> Iterator[bytes]:
    try:
        with file.open("rb") as opened:
            yield from iter(partial(opened.read, PIECE_BYTES), b"")
        if _stamp(file) != stamp:
            raise invalid("weights", f"{file} changed during the update")
    except OSError as error:
        raise invalid("weights", f"cannot read {file}: {error.strerror}") from None


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _of_state_dict(tensors: Mapping[str, Any]) -> tuple[int, list[Iterator[bytes]]]:
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and hasattr(tensor, "is_inference")):
            raise invalid("weights", f"should map names to torch tensors, and {name!r} is a {type(tensor).__name__}")
    files = [_saved(name, tensor, _writes_to(tensor)) for name, tensor in tensors.items()]
    return sum(tensor.nbytes for tensor in tensors.values()), files


def _writes_to(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def _saved(name: str, tensor: Any, writes: int | None) -> Iterator[bytes]:
    """A file of its own, so that only one tensor at a time is copied to the host."""
    from safetensors.torch import save

    try:
        content = save({name: tensor.detach().cpu().contiguous()})
    except Exception as error:  # torch and safetensors raise many kinds
        raise invalid("weights", f"cannot read {name}, which must be whole and dense: {error}") from error
    if _writes_to(tensor) != writes:
        raise invalid("weights", f"{name} changed during the update; wait for it to end before the next optimizer step")
    for start in range(0, len(content), PIECE_BYTES):
        yield content[start : start + PIECE_BYTES]
