"""Reads a checkpoint's tensors for the tuned decoder. It shards linear layers, quantizes them and fuses them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.interface import Activation, LinearSpec, Norm
from kvrelay.models.checkpoint import Tensors
from kvrelay.models.quantization.layout import Weight, fuse, fuse_dense, is_quantized, loaded, take_inputs
from kvrelay.models.quantization.rounding import quantize
from kvrelay.models.quantization.spec import QuantizationSpec, Scheme
from kvrelay.models.spec import ModelSpec
from kvrelay.models.stored_weight import StoredWeight

# Older checkpoints store attention masks and RoPE frequencies, which kvrelay derives from the config.
DERIVED_TENSORS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
# Trainers save heads for other tasks beside the model, such as TRL's v_head. The logits do not depend on them.
OTHER_HEADS = re.compile(r"(?!lm_head\.)(\w+_heads?|score|classifier)\..+")
# Only weights are quantized here, so the scales that a checkpoint has for activations or the KV cache are skipped.
ACTIVATION_SCALES = re.compile(r".*\.((input|output|q|k|v|kv|prob)_(scale(_ub)?|zero_point)|\w*activation_scale)")
# Only text is served, so a multimodal checkpoint's vision tower is skipped. So is Qwen's multi-token prediction.
OTHER_MODELS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\..+")
SKIPPED_TENSORS = re.compile(
    "|".join(names.pattern for names in (DERIVED_TENSORS, OTHER_HEADS, ACTIVATION_SCALES, OTHER_MODELS))
)
ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Module:
    """A linear layer of the checkpoint, and the part of it that this rank keeps."""

    name: str
    outputs: int
    inputs: int
    biased: bool = False
    kept_outputs: slice | Tensor = field(default_factory=lambda: ALL)
    """A tensor of indices also reorders the outputs."""
    kept_inputs: slice | None = None
    """The ranks that split a module's inputs sum their outputs, so only the one with the first input has the bias."""
    transposed: bool = False
    """Whether the weight is stored as [inputs, outputs]."""
    quantizable: bool = True
    """Whether `--quantization` applies to it."""

    @property
    def kept_count(self) -> int:
        kept = self.kept_outputs
        return len(range(self.outputs)[kept] if isinstance(kept, slice) else kept)


@dataclass(frozen=True)
class Projection:
    """Modules with one input, which run as one product. Their outputs follow each other."""

    modules: Sequence[Module]
    norm: str | None = None
    """The name of the norm that is applied to the input."""
    norm_eps: float | None = None
    """That norm's epsilon, if it is not the config's."""
    activation: Activation = "none"
    gated: bool = False


class Stored(NamedTuple):
    """A whole module as the checkpoint has it. Its weight is sliced before any value of it is read."""

    weight: Weight | StoredWeight
    """[outputs, inputs]"""
    bias: Tensor | None = None


class Weights:
    """Reads one fused layer at a time, so that loading needs little more memory than the model.

    Every rank must ask for every tensor, even one that it keeps no part of. The weights' hash covers those asked for.
    """

    def __init__(
        self,
        checkpoint: Tensors,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        sites: Mapping[str, int],
        recipe: QuantizationSpec | None = None,
    ) -> None:
        """`sites` has the LoRA site of each module that has one. With a `recipe`, modules are quantized as read."""
        self.checkpoint = checkpoint
        self._spec = spec
        self._device = device
        self._dtype = dtype
        self._sites = sites
        self._recipe = recipe

    def linear(self, projection: Projection, stored: Sequence[Stored] | None = None) -> LinearSpec:
        """Return this rank's part of a projection, on the device. `stored` has its modules, if they have been read."""
        modules = projection.modules
        norm = self.norm(projection.norm, modules[0].inputs, projection.norm_eps) if projection.norm else None
        wholes = stored or [self.stored(module) for module in modules]
        shards = [self._shard(module, whole, norm) for module, whole in zip(modules, wholes, strict=True)]
        biases = [shard.bias for shard in shards if shard.bias is not None]
        return LinearSpec(
            weight=fuse([shard.weight for shard in shards], self._device, self._dtype),
            bias=fuse_dense(biases, self._device, self._dtype) if biases else None,
            norm=norm,
            activation=projection.activation,
            gated=projection.gated,
            site=self._sites.get(modules[0].name),
        )

    def stored(self, module: Module) -> Stored:
        weight = self.checkpoint.weight(module.name, module.outputs, module.inputs, module.transposed)
        return Stored(weight, self.checkpoint.read(f"{module.name}.bias", (module.outputs,)) if module.biased else None)

    def stacked(self, module: Module, count: int) -> Iterator[Stored]:
        """Return `count` modules of this shape, which are stored as one tensor."""
        weights = self.checkpoint.stacked_weights(module.name, count, module.outputs, module.inputs, module.transposed)
        if module.biased:
            return map(Stored, weights, self.checkpoint.read(f"{module.name}_bias", (count, module.outputs)))
        return map(Stored, weights)

    def dense(self, module: Module, dtype: torch.dtype | None = None) -> Tensor:
        """Return this rank's rows of a weight as plain values, even if the checkpoint has it quantized."""
        return fuse_dense([self.stored(module).weight[module.kept_outputs]], self._device, dtype or self._dtype)

    def tensor(self, name: str, *shape: int, kept: slice | Tensor = ALL, dtype: torch.dtype | None = None) -> Tensor:
        return fuse_dense([self.checkpoint.read(name, shape)[kept]], self._device, dtype or self._dtype)

    def norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        spec = self._spec
        if spec.norm_offset:  # In 16 bits, the sum would lose most of a small weight.
            weight = self.tensor(f"{name}.weight", width, dtype=torch.float32) + spec.norm_offset
        else:
            weight = self.tensor(f"{name}.weight", width)
        bias = self.tensor(f"{name}.bias", width) if spec.centered_norm else None
        return Norm(weight, bias, eps or spec.norm_eps, spec.centered_norm)

    def finish(self) -> str:
        """Return the weights' hash. Refuse any tensor left unread, since it implies an unimplemented feature."""
        unread = self.checkpoint.unread()
        # DeepSeek-V3's multi-token prediction (MTP) layer is not loaded. Its `eh_proj` tensor identifies it.
        mtp_layers = tuple(name.removesuffix("eh_proj.weight") for name in unread if name.endswith(".eh_proj.weight"))
        unread = [name for name in unread if not SKIPPED_TENSORS.fullmatch(name)]
        if extra := [name for name in unread if not name.startswith(mtp_layers)]:
            raise ModelError(
                f"the checkpoint has {len(extra)} tensors that this {self._spec.family} config has no use for, "
                f"such as {extra[0]}"
            )
        return self.checkpoint.digest()

    def _shard(self, module: Module, whole: Stored, norm: Norm | None) -> Stored:
        weight, inputs = whole.weight[module.kept_outputs], module.kept_inputs or slice(0, module.inputs)
        bias = None if whole.bias is None or inputs.start else whole.bias[module.kept_outputs]
        scheme = self._recipe.scheme_of(module.name) if self._recipe and module.quantizable else None
        if scheme and not is_quantized(weight):
            return Stored(_quantize_inputs(weight, inputs, scheme, norm), bias)
        return Stored(take_inputs(weight, inputs), bias)


def _quantize_inputs(
    weight: Weight | StoredWeight, inputs: slice, scheme: Scheme, norm: Norm | None
) -> Weight | StoredWeight:
    """Quantize every group that `inputs` touches, and then cut. The values therefore do not depend on the ranks."""
    group = scheme.group or weight.shape[1]
    groups = slice(inputs.start - inputs.start % group, inputs.stop + -inputs.stop % group)
    values = loaded(take_inputs(weight, groups))
    assert isinstance(values, Tensor)
    quantized = quantize(values, scheme, norm.weight[groups] if norm else None)
    return take_inputs(quantized, slice(inputs.start - groups.start, inputs.stop - groups.start))
