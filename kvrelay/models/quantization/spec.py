"""Describes how a model's weights are quantized, in the same terms for every format. It does not import torch."""

import re
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.results import Quantization

Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2", "mxfp4", "on load"]

HEAD_MODULES = r"(lm_head|embed_out)$"
LAYER_MODULES = r"(.*\.)?(layers|h)\.\d+\."
MXFP4_GROUP = 32
RECIPE_VERSION = 1
"""Cache keys hold this number. Raise it with any change to the values that `--quantization` gives a weight."""


@dataclass(frozen=True)
class Scheme:
    """The way in which one module's weight is quantized."""

    kind: Quantization | Literal["mxfp4"]
    group: int | None = None
    """The inputs that share a scale. None stands for all of them."""
    block_rows: int | None = 1
    """The outputs that share a scale. None stands for all of them."""
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "mxfp4") else 8

    @property
    def bytes_per_weight(self) -> float:
        """This estimates the size in memory, where each row has its own 16-bit scales and 8-bit zeros."""
        group_bytes = 2 if self.symmetric else 3
        return self.bits / 8 + (group_bytes / self.group if self.group else 0)

    @property
    def label(self) -> str:
        if self.group is None:
            return f"{self.kind}, by {'tensor' if self.block_rows is None else 'channel'}"
        if self.block_rows == 1:
            return f"{self.kind}, groups of {self.group}"
        return f"{self.kind}, blocks of {self.block_rows}x{self.group}"


@dataclass(frozen=True)
class QuantizationSpec:
    """Patterns are regular expressions, matched at the start of a module's name, as in `model.layers.0.mlp.up_proj`."""

    method: Method
    targets: tuple[tuple[str, Scheme], ...]
    """Each pattern comes with the scheme of the modules that it matches. The first match counts."""
    ignored: tuple[str, ...] = field(default=(), compare=False)
    """The patterns of the modules that are left in 16 bits. Only estimates use them: a loader goes by the tensors."""

    def scheme_of(self, module: str) -> Scheme | None:
        """Return the scheme that the config gives a linear layer or an embedding, or None if it gives it none."""
        return None if any(re.match(pattern, module) for pattern in self.ignored) else self.target_of(module)

    def target_of(self, module: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.targets if re.match(pattern, module)), None)

    @property
    def schemes(self) -> list[Scheme]:
        """The distinct schemes, but for one that only the LM head has."""
        schemes = [scheme for pattern, scheme in self.targets if pattern != HEAD_MODULES]
        return list(dict.fromkeys(schemes or [self.targets[0][1]]))

    @property
    def label(self) -> str:
        labels = " and ".join(dict.fromkeys(scheme.label for scheme in self.schemes))
        if self.method == "on load":
            return f"{labels}, on load"
        return labels if labels.startswith(self.method) else f"{self.method} {labels}"


def on_load(kind: Quantization) -> QuantizationSpec:
    """Return the recipe of `--quantization`. The LM head is always int8, which loses less than fp8 in as many bytes."""
    layers = Scheme("int4", 64, symmetric=False) if kind == "int4" else Scheme(kind)
    return QuantizationSpec("on load", ((HEAD_MODULES, Scheme("int8")), (LAYER_MODULES, layers)))
