"""Models of well-known shapes, with weights that are made on the device."""

import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels
from kvrelay.models.decoder import Decoder

ModelConfig = Mapping[str, object]
"""A config.json."""

LLAMA: ModelConfig = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
LLAMA_3_8B: ModelConfig = {
    **LLAMA,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
LLAMA_2_7B: ModelConfig = {
    **LLAMA,
    "num_key_value_heads": 32,
    "intermediate_size": 11_008,
    "vocab_size": 32_000,
    "max_position_embeddings": 4096,
}
GAINS = {"q_proj": 2.0, "lm_head": 4.0}
"""Attention is made sharp enough that a lost page changes the answer, and logits as peaked as a trained model's."""


class RandomTensors:
    """A checkpoint in which each tensor follows from its name, and is exact in any of the model's dtypes."""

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


def build_decoder(shape: ModelConfig, kernels: Kernels) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return Decoder(Path(folder), kernels, tensors=RandomTensors(kernels.device))
