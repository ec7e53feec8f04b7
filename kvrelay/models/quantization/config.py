"""Reads a config's quantization, and refuses by name any scheme that is not implemented. It does not import torch."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec

from kvrelay.errors import ModelError, SetupError
from kvrelay.models.quantization.spec import HEAD_MODULES, LAYER_MODULES, MXFP4_GROUP, QuantizationSpec, Scheme, on_load
from kvrelay.results import Quantization

Section = TypeVar("Section")
Positive = Annotated[int, msgspec.Meta(gt=0)]

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
"""Early versions of compressed-tensors wrote the second key, and MLX writes the third."""
ADVICE = (
    "use an FP8, compressed-tensors, AWQ or GPTQ checkpoint of 4 or 8 bits, or the 16-bit model with --quantization"
)
LINEAR_MODULES = f"{LAYER_MODULES}|{HEAD_MODULES}"
EMBEDDING_MODULES = r"(.*\.)?(embed_tokens|embed_in|wte)$"
EXPERT_MODULES = r".*\.mlp\.experts(\.|$)"
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


def read_quantization(raw_config: Mapping[str, Any]) -> QuantizationSpec | None:
    """Return the quantization of a checkpoint's weights, or None if they have none."""
    key = next((key for key in CONFIG_KEYS if raw_config.get(key)), None)
    if key is None:
        return None
    section = _parsed(raw_config[key], dict[str, Any])
    method = section.get("quant_method")
    if key == "compression_config" or method in ("compressed_tensors", "sparseml"):
        method = "compressed-tensors"
    if method is None and raw_config.get("quantization"):
        raise _unsupported("MLX's format")
    if method is None and (section.get("load_in_4bit") or section.get("load_in_8bit")):
        method = "bitsandbytes"
    _require("quant_method", method := str(method).lower(), READERS)
    spec = READERS[method](section)
    for pattern in (*dict(spec.targets), *spec.ignored):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ModelError(f"{key} has the pattern {pattern!r}, which is no regular expression: {error}") from error
    return spec if spec.targets else None


def served_quantization(stored: QuantizationSpec | None, asked: Quantization | None) -> QuantizationSpec | None:
    """Return the quantization that a model runs with, given its checkpoint's and the value of `--quantization`."""
    if stored and asked and {scheme.kind for scheme in stored.schemes} != {asked}:
        raise SetupError(
            f"quantization is {asked}, but the checkpoint is already quantized ({stored.label}); "
            "leave the setting out, or serve the 16-bit model"
        )
    return stored or (on_load(asked) if asked else None)


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Positive, Positive] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def _fp8(section: dict[str, Any]) -> QuantizationSpec:
    config = _parsed(section, _Fp8)
    _require("fmt", config.fmt, ["e4m3"])
    _require("expert_dtype", config.expert_dtype, ["fp8"])
    rows, group = config.weight_block_size or (None, None)
    ignored = _containing(config.modules_to_not_convert or config.ignored_layers)
    return QuantizationSpec("fp8", (("", Scheme("fp8", group, rows)),), (*ignored, HEAD_MODULES, EMBEDDING_MODULES))


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def _awq(section: dict[str, Any]) -> QuantizationSpec:
    older_names = {"w_bit": "bits", "q_group_size": "group_size"}
    config = _parsed({older_names.get(key, key): value for key, value in section.items()}, _Awq)
    layout = config.backend if config.backend == "llm-awq" else config.version or config.format
    _require("AWQ version", layout.lower().rpartition(".")[2], ["gemm"])  # Some configs have an enum's full name.
    _require("AWQ bits", config.bits, [4])
    scheme = Scheme("int4", _group(config.group_size), symmetric=not config.zero_point)
    ignored = (*_containing(config.modules_to_not_convert), HEAD_MODULES)
    return QuantizationSpec("awq", ((LINEAR_MODULES, scheme),), ignored)


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = -1
    sym: bool = True
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None
    """GPTQModel's settings for the modules that match a pattern. A pattern that starts with `-:` excludes them."""

    @property
    def scheme(self) -> Scheme:
        _require("GPTQ bits", self.bits, [4, 8])
        return Scheme("int4" if self.bits == 4 else "int8", _group(self.group_size), symmetric=self.sym)


def _gptq(section: dict[str, Any]) -> QuantizationSpec:
    config = _parsed(section, _Gptq)
    layout = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format).lower()
    _require("GPTQ checkpoint_format", layout, ["gptq", "gptq_v2"])
    _require("GPTQ pack_dtype", config.pack_dtype, ["int32"])
    _refuse_set(section, "rotation", "adapter")
    targets, ignored = [], [] if config.lm_head else [HEAD_MODULES]
    for pattern, changes in (config.dynamic or {}).items():
        if pattern.startswith("-:"):
            ignored.append(pattern.removeprefix("-:"))
        else:
            targets.append((pattern.removeprefix("+:"), _parsed(section | changes, _Gptq).scheme))
    targets.append((LINEAR_MODULES, config.scheme))
    return QuantizationSpec("gptq" if layout == "gptq" else "gptq_v2", tuple(targets), tuple(ignored))


class _CompressedWeights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | str | None = None


class _CompressedGroup(msgspec.Struct):
    targets: list[str]
    weights: _CompressedWeights | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _CompressedGroup] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None


def _compressed_tensors(section: dict[str, Any]) -> QuantizationSpec:
    config = _parsed(section, _Compressed)
    # Sparse weights that are stored densely are read like any others.
    _require("sparsity_config.format", (config.sparsity_config or {}).get("format", "dense"), ["dense"])
    _refuse_set(section, "transform_config", "moe_sparsity_config")
    schemes: dict[str, Scheme] = {}
    for group in (config.config_groups or {}).values():
        if group.weights:
            if (layout := group.format or config.format) != "mixed-precision":
                _require("compressed-tensors format", layout, COMPRESSED_FORMATS)
            schemes |= dict.fromkeys(group.targets, _compressed_scheme(group.weights))
    # compressed-tensors prefers a module's name to a regular expression, and that to a class.
    ordered = sorted(schemes, key=lambda target: (target in ("Linear", "Embedding"), target.startswith("re:"), target))
    targets = tuple((_compressed_pattern(target), schemes[target]) for target in ordered)
    return QuantizationSpec("compressed-tensors", targets, tuple(map(_compressed_pattern, config.ignore or ())))


def _compressed_scheme(weights: _CompressedWeights) -> Scheme:
    kinds: dict[str, Quantization] = {"int4": "int4", "int8": "int8", "float8": "fp8"}
    _require("weights of type", number_type := f"{weights.type.lower()}{weights.num_bits}", kinds)
    scheme = Scheme(kinds[number_type], symmetric=weights.symmetric)
    if scheme.kind == "fp8" and not scheme.symmetric:
        raise _unsupported("asymmetric FP8")
    implied = {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
    strategy = (weights.strategy or implied).lower()
    _require("strategy", strategy, ["tensor", "channel", "group", "block"])
    if strategy == "group":
        return replace(scheme, group=_group(weights.group_size))
    if strategy == "block":
        block = weights.block_structure
        rows, group = _parsed(block.split("x") if isinstance(block, str) else block, tuple[Positive, Positive])
        return replace(scheme, group=group, block_rows=rows)
    return scheme if strategy == "channel" else replace(scheme, block_rows=None)


def _compressed_pattern(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    classes = {"Linear": LINEAR_MODULES, "Embedding": EMBEDDING_MODULES, "lm_head": HEAD_MODULES}
    return classes.get(target, f"{re.escape(target)}$")


def _mxfp4(section: dict[str, Any]) -> QuantizationSpec:
    return QuantizationSpec("mxfp4", ((EXPERT_MODULES, Scheme("mxfp4", MXFP4_GROUP)),))


READERS: dict[str, Callable[[dict[str, Any]], QuantizationSpec]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def _containing(names: list[str] | None) -> list[str]:
    return [rf"(.*\.)?{re.escape(name)}(\.|$)" for name in names or ()]


def _group(group_size: int | None) -> int | None:
    if group_size == -1:
        return None
    if group_size is None or group_size < 1:
        raise ModelError(f"the quantization config has group_size = {group_size}; it must be positive, or -1")
    return group_size


def _parsed(section: object, shape: type[Section]) -> Section:
    try:
        return msgspec.convert(section, shape, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"the quantization config is not valid: {error}") from error


def _require(name: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise _unsupported(f"{name} {value}")


def _refuse_set(section: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if section.get(key):
            raise _unsupported(key)


def _unsupported(scheme: str) -> ModelError:
    return ModelError(f"the checkpoint is quantized with {scheme}, which is not supported; {ADVICE}")
