"""The device, models and sizes that the stages use: on a GPU, or in a dry run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import torch

from kvrelay.bench.gpu.family_shapes import DRY_RUN, REAL, FamilyShapes
from kvrelay.bench.gpu.random_models import LLAMA_2_7B, LLAMA_3_8B, ModelConfig
from kvrelay.errors import SetupError
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes

TINY: ModelConfig = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 320,
    "max_position_embeddings": 64,
}
LLAMA_3_8B_LAYERS = {
    "qkv": (6144, 4096, False),
    "out": (4096, 4096, False),
    "up": (28_672, 4096, True),
    "down": (4096, 14_336, False),
}
"""Each linear layer's outputs and inputs, and whether it is gated."""


@dataclass(frozen=True)
class Workload:
    scratch: Path
    device: str = "cuda"
    grouped_query: ModelConfig = field(default_factory=lambda: LLAMA_3_8B)
    multi_head: ModelConfig = field(default_factory=lambda: LLAMA_2_7B)
    checked_layers: int = 4
    """The accuracy checks use few layers. All layers run the same kernels, and a float32 copy must also fit."""
    context_tokens: int = 1024
    long_context_tokens: int = 32_768
    prompt_tokens: int = 3001
    """This prompt takes two prefill chunks, and leaves its last block partly filled."""
    checked_tokens: int = 32
    compacted_tokens: int = 1024
    graph_sizes: GraphSizes = Decoder.graph_sizes
    replayed_streams: tuple[int, ...] = (1, 3, 64, 200, 256)
    replayed_chunk_tokens: int = 150
    stepped_streams: tuple[int, ...] = (1, 64, 256)
    answer_tokens: int = 384
    """This keeps the first of 256 streams running until the last has finished its prefill and its timed tokens."""
    timed_tokens: int = 64
    matrix_side: int = 8192
    streamed_bytes: int = 4 << 30
    tries: int = 9
    linear_layers: Mapping[str, tuple[int, int, bool]] = field(default_factory=lambda: LLAMA_3_8B_LAYERS)
    linear_rows: tuple[int, ...] = (1, 16, 32, 64, 256, 2048)
    uncached_bytes: int = 256 << 20
    attention_shape: tuple[int, int, int] = (32, 8, 128)
    """The heads, the KV heads and the size of each."""
    timed_formats: tuple[str, ...] = ("int8", "fp8", "int4")
    family_shapes: FamilyShapes = REAL
    family_rows: tuple[int, ...] = (1, 64, 256, 2048)

    @classmethod
    def of(cls, dry_run: bool, scratch: Path) -> Self:
        if not dry_run:
            if not torch.cuda.is_available():
                raise SetupError(f"torch {torch.__version__} finds no GPU; --dry-run needs none")
            return cls(scratch)
        return cls(
            scratch,
            device="cpu",
            grouped_query={**TINY, "num_attention_heads": 4, "num_key_value_heads": 1},
            multi_head={**TINY, "num_key_value_heads": 2},
            checked_layers=2,
            context_tokens=12,
            long_context_tokens=15,
            prompt_tokens=21,
            checked_tokens=4,
            compacted_tokens=24,
            graph_sizes=GraphSizes(decode=(1, 4), mixed=(8,)),
            replayed_streams=(1, 3),
            replayed_chunk_tokens=2,
            stepped_streams=(1, 2),
            answer_tokens=12,
            timed_tokens=4,
            matrix_side=64,
            streamed_bytes=1 << 20,
            tries=1,
            linear_layers={"up": (32, 64, True)},
            linear_rows=(2,),
            uncached_bytes=0,
            attention_shape=(2, 1, 16),
            timed_formats=("int4",),
            family_shapes=DRY_RUN,
            family_rows=(6,),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.on_gpu else "no GPU: the CPU, in a dry run"

    @property
    def configs(self) -> Mapping[str, ModelConfig]:
        return {"grouped-query": self.grouped_query, "multi-head": self.multi_head}

    @property
    def worker_settings(self) -> Mapping[str, str]:
        """A dry run's workers use the CPU's own kernels, since Triton's interpreter would trip their watchdogs."""
        return {"dtype": "bfloat16", "kernels": "triton"} if self.on_gpu else {"dtype": "float32", "kernels": "auto"}

    def shallow(self, config: ModelConfig) -> ModelConfig:
        return {**config, "num_hidden_layers": self.checked_layers}

    def kernels(self) -> Kernels:
        """Return the Triton kernels. A dry run interprets them in float16, as the interpreter gets bfloat16 wrong."""
        if self.on_gpu:
            return select_kernels("cuda", "bfloat16", "triton")
        if not _has_interpreter():
            return select_kernels("cpu", "float16", "reference")

        from kvrelay.kernels.gpu.layers import TritonKernels

        return TritonKernels(torch.device("cpu"), torch.float16)


def _has_interpreter() -> bool:
    """torch's CPU build comes without Triton, and Triton 3.6's interpreter fails on numpy 2.4 and later."""
    if not find_spec("triton"):
        return False

    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)
