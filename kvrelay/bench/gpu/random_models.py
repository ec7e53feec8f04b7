"""Builds models of well-known architectures, with random weights that are generated on the device."""

import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.quantized import VALUE_DTYPES, QuantizedWeight, WeightKind, pack_nibbles
from kvrelay.models.checkpoint import Tensors
from kvrelay.models.decoder import Decoder
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.shape_built_in import BUILT_IN

ModelConfig = Mapping[str, object]
"""The contents of a config.json."""

LLAMA_3_8B: ModelConfig = {**BUILT_IN["llama-3-8b"], "rope_theta": 500_000.0}
LLAMA_2_7B: ModelConfig = BUILT_IN["llama-2-7b"]
GAINS = {"q_proj": 2.0, "lm_head": 4.0}
"""These gains make attention sharp enough that a lost page changes the answer, and logits as peaked as real ones."""


class RandomTensors(Tensors):
    """A checkpoint whose tensors are seeded by their names. They are rounded to bfloat16 for every dtype."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=generator.device)
        if len(shape) == 1:
            return (1 + noise / 10).bfloat16()
        return noise.mul_(GAINS.get(name.split(".")[-2], 1.0) * shape[-1] ** -0.5).bfloat16()

    def unread(self) -> list[str]:
        return []

    def digest(self) -> str:
        return "random"


class WeightFormat(NamedTuple):
    kind: WeightKind
    group: int | None = None
    """The columns that share a scale. None is a whole row."""
    has_zeros: bool = False
    is_reordered: bool = False

    def random(self, outputs: int, inputs: int, device: torch.device) -> QuantizedWeight:
        """Return a weight with every finite value of its kind, whose outputs are about as large as its inputs."""
        kind, group = self.kind, self.group or inputs
        values = torch.randint(256, (outputs, inputs), dtype=torch.uint8, device=device)
        if kind == "fp8":
            values.masked_fill_(values & 0x7F == 0x7F, 0)
        has_nibbles = kind in ("int4", "mxfp4")
        values = pack_nibbles(values & 15) if has_nibbles else values.view(VALUE_DTYPES[kind])
        groups, spread = (outputs, -(-inputs // group)), 6 if has_nibbles else 100
        scales = torch.randn(groups, device=device) / (spread * inputs**0.5)
        if kind == "mxfp4":
            scales = scales.abs().log2().ceil().exp2()
        limits = (0, 16) if kind == "int4" else (-128, 128)
        zeros = torch.randint(*limits, groups, dtype=torch.int8, device=device) if self.has_zeros else None
        order = torch.randperm(inputs, dtype=torch.int32, device=device) if self.is_reordered else None
        return QuantizedWeight(kind, values, scales, zeros, group, inputs, order)


SERVED_FORMATS = {"int8": WeightFormat("int8"), "fp8": WeightFormat("fp8"), "int4": WeightFormat("int4", 128, True)}


def build_decoder(config: ModelConfig, kernels: Kernels, options: ModelOptions = DEFAULT_OPTIONS) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return Decoder(Path(folder), kernels, options, tensors=RandomTensors(kernels.device))
