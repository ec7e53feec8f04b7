"""The files of an adapter, and the version that names their content. This module does not import torch."""

import json
import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kvrelay.errors import ModelError
from kvrelay.models.hub import ADAPTER_CONFIG_FILE, ADAPTER_FILE, SHARD_INDEX, SINGLE_FILE, read_json

CONFIG_FILE = ADAPTER_CONFIG_FILE
PICKLED_FILE = "adapter_model.bin"
ADAPTER_FILES = (CONFIG_FILE, ADAPTER_FILE)
"""Uploads and transfers number the files in this order."""
PADDED_TO = 16
"""The kernels pad a rank to a multiple of at most this."""
VERSION_PREFIX = "lora-"
"""Adapters and weights are stored, copied and kept by version alike. An adapter's is this and a hash of its content."""


def is_adapter(version: str) -> bool:
    return version.startswith(VERSION_PREFIX)


def adapter_files(folder: Path) -> list[Path]:
    """Return the paths of ADAPTER_FILES. Refuse a folder that holds anything else than a whole adapter."""
    config, tensors = files = [folder / name for name in ADAPTER_FILES]
    try:
        tensors.open("rb").close()  # safetensors reports every failure to open as a missing file.
    except FileNotFoundError:
        raise ModelError(_why_no_tensors(folder)) from None
    except OSError as error:
        raise ModelError(f"cannot read {tensors}: {error.strerror}") from error
    if not config.exists():
        raise ModelError(f"{folder} has no {CONFIG_FILE}, which peft's save_pretrained writes beside {ADAPTER_FILE}")
    try:
        safe_open(tensors, framework="numpy")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {tensors}, which may be truncated: {error}") from error
    return files


def count_parameters(folder: Path) -> int:
    """Count the parameters with the kernels' padding.

    This reads only the file's header, so an adapter that is too large for a worker is never brought into memory.
    """
    _, file = adapter_files(folder)
    with safe_open(file, framework="numpy") as tensors:
        shapes = [tensors.get_slice(name).get_shape() for name in tensors.offset_keys()]
    return sum(math.prod(size + -size % PADDED_TO for size in shape) for shape in shapes)


def read_config_text(file: Path) -> str:
    """Return the config as a client sends it: in UTF-8, whichever of JSON's encodings the file has."""
    return json.dumps(read_json(file))


def _why_no_tensors(folder: Path) -> str:
    # A pickle is not downloaded from the hub, so such an adapter's folder has only its config.
    if (folder / PICKLED_FILE).exists() or (folder / CONFIG_FILE).exists():
        return (
            f"{folder} has no {ADAPTER_FILE}; pickles such as {PICKLED_FILE} are never read, "
            "so save the adapter with safe_serialization=True"
        )
    if any((folder / name).exists() for name in ("config.json", SINGLE_FILE, SHARD_INDEX)):
        return f"{folder} is a whole model and not an adapter; `kvrelay update-weights` takes those"
    # peft saves every adapter but the one named `default` in a subfolder, and a trainer saves each checkpoint in one.
    inner = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_FILE}"))
    return f"{folder} has no {ADAPTER_FILE}" + (f"; {inner[-1]} has one" if inner else "")
