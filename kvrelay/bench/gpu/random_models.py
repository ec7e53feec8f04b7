"""Builds models of well-known architectures, with random weights that are generated on the device."""

import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels
from kvrelay.models.checkpoint import Tensors
from kvrelay.models.decoder import Decoder
from kvrelay.models.shape import BUILT_IN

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
        return noise.mul_(GAINS.get(name.split(".")[-2], 1.0) * shape[1] ** -0.5).bfloat16()

    def unread(self) -> list[str]:
        return []

    def digest(self) -> str:
        return "random"


def build_decoder(config: ModelConfig, kernels: Kernels) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return Decoder(Path(folder), kernels, tensors=RandomTensors(kernels.device))
