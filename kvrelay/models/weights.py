"""Maps each family's tensor names to the tuned decoder's fused layers, and shards them for tensor parallelism."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.interface import AttentionSpec, LinearSpec, Norm
from kvrelay.models.checkpoint import Checkpoint, Tensors
from kvrelay.models.quantization.formats import QuantizedCheckpoint
from kvrelay.models.quantization.layout import Weight, fuse, fuse_dense, take_inputs
from kvrelay.models.quantization.rounding import quantize
from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.spec import DeepSeekSpec, MLASpec, ModelSpec, MoESpec
from kvrelay.models.tensor_parallel import TensorParallelGroup


@dataclass(frozen=True, kw_only=True)
class WeightMap:
    """The names of a family's modules. The modules in a tuple are fused, with their outputs in that order."""

    prefix: str
    embedding: str
    final_norm: str
    head: str = "lm_head"
    layer: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...]
    down: str
    transposed: bool = False
    qkv_by_head: bool = False


LLAMA = WeightMap(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
)
GPT2 = WeightMap(
    prefix="transformer.",
    embedding="wte",
    final_norm="ln_f",
    layer="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    transposed=True,
)
GPT_NEOX = WeightMap(
    prefix="gpt_neox.",
    embedding="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    qkv=("attention.query_key_value",),
    out="attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    qkv_by_head=True,
)
WEIGHT_MAPS = {"gpt2": GPT2, "gpt_neox": GPT_NEOX}
WEIGHT_MAPS |= dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "deepseek_v2", "deepseek_v3"), LLAMA)
HEAD = "lm_head"
COMPARED_ROWS = 1024
LATENT_NORM_EPS = 1e-6
"""MLA's two latent RMSNorms use this epsilon, whatever the config's `rms_norm_eps` is."""

# Older checkpoints store attention masks and RoPE frequencies, which kvrelay derives from the config.
DERIVED_TENSORS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
# Trainers save heads for other tasks beside the model, such as TRL's v_head. The logits do not depend on them.
OTHER_HEADS = re.compile(r"(?!lm_head\.)(\w+_heads?|score|classifier)\..+")
# Only weights are quantized here, so the scales that a checkpoint has for activations or the KV cache are skipped.
ACTIVATION_SCALES = re.compile(r".*\.((input|output|q|k|v|kv|prob)_(scale(_ub)?|zero_point)|\w*activation_scale)")
SKIPPED_TENSORS = re.compile("|".join(names.pattern for names in (DERIVED_TENSORS, OTHER_HEADS, ACTIVATION_SCALES)))


@dataclass(frozen=True)
class AttentionWeights:
    qkv: LinearSpec
    attention: AttentionSpec
    out: LinearSpec


@dataclass(frozen=True)
class MLAWeights(AttentionWeights):
    """`qkv` outputs the query (or its latent, which `query` expands), then the KV latent and the RoPE key."""

    latent: MLASpec
    query: LinearSpec | None
    latent_norm: Norm
    expansion: Tensor
    """The up-projection from the latent to keys and values, [heads * (nope_dim + value_dim), kv_lora_rank]."""


@dataclass(frozen=True)
class MlpWeights:
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class MoEWeights:
    spec: MoESpec
    norm: Norm
    router: Tensor
    choice_bias: Tensor | None
    shared: MlpWeights | None
    experts: Iterator[MlpWeights]
    """Each expert is read from the checkpoint only when the iterator reaches it."""


class Module(NamedTuple):
    """A linear layer as it is stored. Its tensors may be views of the file."""

    name: str
    weight: Weight
    """[outputs, inputs]"""
    bias: Tensor | None = None

    def outputs(self, kept: slice | Tensor) -> "Module":
        return Module(self.name, self.weight[kept], None if self.bias is None else self.bias[kept])


def open_checkpoint(folder: Path, spec: ModelSpec) -> Checkpoint:
    prefix = WEIGHT_MAPS[spec.family].prefix
    return QuantizedCheckpoint(folder, prefix, spec.quantization) if spec.quantization else Checkpoint(folder, prefix)


class Weights:
    """Reads a checkpoint a layer at a time, so that loading needs little more memory than the model.

    A tensor-parallel rank keeps only its shard of the heads, of the vocabulary and of each MLP's width.
    """

    def __init__(
        self,
        checkpoint: Tensors,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        ranks: TensorParallelGroup,
        recipe: QuantizationSpec | None = None,
    ) -> None:
        """With a `recipe`, linear layers are quantized as they are read."""
        self._recipe = recipe
        self._ranks = ranks
        self._spec = spec
        self._names = WEIGHT_MAPS[spec.family]
        self._checkpoint = checkpoint
        self._device = device
        self._dtype = dtype

    def embedding(self) -> Tensor:
        shard = self._ranks.shard_slice(self._spec.vocab_size)
        return fuse_dense([self._by_token(self._names.embedding)[shard]], self._device, self._dtype)

    def learned_positions(self) -> Tensor:
        return self._tensor("wpe.weight", self._spec.max_positions, self._spec.hidden_size)

    def head(self) -> tuple[LinearSpec, bool]:
        """Return the LM head, and whether its weight is also the embedding.

        As in transformers, a head that was saved with values of its own is not tied, whatever the config says.
        """
        # A state_dict from transformers calls the head `lm_head` in every family.
        spec = self._spec
        name = next((name for name in (HEAD, self._names.head) if self._checkpoint.has_module(name)), None)
        if name is None and not spec.tied_embedding:
            raise ModelError(
                f"the checkpoint lacks {self._names.head}.weight, and config.json does not set tie_word_embeddings"
            )
        weight, tied = self._by_token(name or self._names.embedding), spec.tied_embedding
        if tied and name and self._checkpoint.has_module(self._names.embedding):
            tied = _are_equal(weight, self._by_token(self._names.embedding), self._dtype)
        shard = Module(HEAD, weight).outputs(self._ranks.shard_slice(spec.vocab_size))
        return replace(
            self._linear([shard], self._norm(self._names.final_norm, spec.hidden_size)), float_output=True
        ), tied

    def attention(self, index: int) -> AttentionWeights:
        spec, names = self._spec, self._names
        if isinstance(spec, DeepSeekSpec):
            return self._mla(index, spec.latent)
        prefix = f"{names.layer}.{index}."
        hidden = spec.hidden_size
        counts = (spec.heads, spec.kv_heads, spec.kv_heads)
        sizes = [n * spec.head_dim for n in counts]
        shards = [self._ranks.shard_slice(n, spec.head_dim) for n in counts]
        if len(names.qkv) == 3:
            parts = [
                self._module(prefix + name, n, hidden, spec.qkv_bias) for name, n in zip(names.qkv, sizes, strict=True)
            ]
        else:
            fused = self._module(prefix + names.qkv[0], sum(sizes), hidden, spec.qkv_bias)
            parts = [fused.outputs(outputs) for outputs in self._qkv_outputs(sizes)]
        parts = [part.outputs(shard) for part, shard in zip(parts, shards, strict=True)]
        query_norm, key_norm = [
            self._norm(f"{prefix}self_attn.{name}", spec.head_dim) if spec.query_key_norm else None
            for name in ("q_norm", "k_norm")
        ]
        layer = spec.layers[index]
        heads, kv_heads, _ = (len(self._ranks.shard_range(count)) for count in counts)
        return AttentionWeights(
            qkv=self._linear(parts, self._norm(prefix + names.attention_norm, hidden)),
            attention=AttentionSpec(
                heads, kv_heads, spec.head_dim, layer.attention_scale, layer.window, query_norm, key_norm, layer=index
            ),
            out=self._attention_output(prefix + names.out, spec.head_dim, spec.out_bias),
        )

    def mlp(self, index: int) -> MlpWeights | MoEWeights:
        spec, names = self._spec, self._names
        prefix = f"{names.layer}.{index}."
        norm = self._norm(prefix + names.mlp_norm, spec.hidden_size)
        if not (isinstance(spec, DeepSeekSpec) and index >= spec.experts.first_layer):
            return self._mlp(prefix, names.up, names.down, spec.mlp_size, norm)

        def expert(name: str, size: int) -> MlpWeights:
            return self._mlp(f"{prefix}mlp.{name}.", ("gate_proj", "up_proj"), "down_proj", size, None)

        experts = spec.experts
        bias = f"{prefix}mlp.gate.e_score_correction_bias"
        routed: Iterator[MlpWeights] = (expert(f"experts.{number}", experts.size) for number in range(experts.count))
        if f"{prefix}mlp.experts.down_proj" in self._checkpoint:
            routed = self._stacked_experts(f"{prefix}mlp.experts.", experts)
        router = self._checkpoint.weight(f"{prefix}mlp.gate", experts.count, spec.hidden_size)
        return MoEWeights(
            spec=experts,
            norm=norm,
            router=fuse_dense([router], self._device, torch.float32),
            choice_bias=self._tensor(bias, experts.count, dtype=torch.float32)
            if experts.scoring == "sigmoid"
            else None,
            shared=expert("shared_experts", experts.shared * experts.size) if experts.shared else None,
            experts=routed,
        )

    def finish(self) -> str:
        """Return the weights' hash. Refuse any tensor left unread, since it implies an unimplemented feature."""
        unread = self._checkpoint.unread()
        # DeepSeek-V3's multi-token prediction (MTP) layer is not loaded. Its `eh_proj` tensor identifies it.
        mtp_layers = tuple(name.removesuffix("eh_proj.weight") for name in unread if name.endswith(".eh_proj.weight"))
        unread = [name for name in unread if not SKIPPED_TENSORS.fullmatch(name)]
        if extra := [name for name in unread if not name.startswith(mtp_layers)]:
            raise ModelError(
                f"the checkpoint has {len(extra)} tensors that this {self._spec.family} config has no use for, "
                f"such as {extra[0]}"
            )
        return self._checkpoint.digest()

    def _mlp(self, prefix: str, up: tuple[str, ...], down: str, size: int, norm: Norm | None) -> MlpWeights:
        spec = self._spec
        parts = [self._module(prefix + name, size, spec.hidden_size, spec.mlp_bias) for name in up]
        return self._sharded_mlp(parts, self._module(prefix + down, spec.hidden_size, size, spec.mlp_bias), norm)

    def _sharded_mlp(self, up: list[Module], down: Module, norm: Norm | None) -> MlpWeights:
        shard = self._ranks.shard_slice(down.weight.shape[1])
        fused = self._linear([part.outputs(shard) for part in up], norm)
        activated = replace(fused, activation=self._spec.activation, gated=self._spec.gated_mlp)
        return MlpWeights(activated, self._row_parallel(down, shard))

    def _stacked_experts(self, prefix: str, experts: MoESpec) -> Iterator[MlpWeights]:
        """Read experts that are stacked in 3D tensors, as they are in transformers and in a trainer's `state_dict`."""
        hidden = self._spec.hidden_size
        ups = self._checkpoint.stacked_weights(f"{prefix}gate_up_proj", experts.count, 2 * experts.size, hidden)
        downs = self._checkpoint.stacked_weights(f"{prefix}down_proj", experts.count, hidden, experts.size)
        for up, down in zip(ups, downs, strict=True):
            halves = [Module(prefix, up[: experts.size]), Module(prefix, up[experts.size :])]
            yield self._sharded_mlp(halves, Module(prefix, down), None)

    def _mla(self, index: int, latent: MLASpec) -> MLAWeights:
        spec = self._spec
        prefix = f"{self._names.layer}.{index}."
        heads = len(self._ranks.shard_range(spec.heads))
        hidden = spec.hidden_size
        key_dim = latent.nope_dim + latent.rope_dim

        def module(name: str, outputs: int, inputs: int) -> Module:
            return self._module(f"{prefix}self_attn.{name}", outputs, inputs, biased=False)

        def by_heads(name: str, width: int, inputs: int) -> Module:
            return module(name, spec.heads * width, inputs).outputs(self._ranks.shard_slice(spec.heads, width))

        def norm(name: str, width: int) -> Norm:
            return Norm(self._tensor(f"{prefix}self_attn.{name}.weight", width), None, LATENT_NORM_EPS, centered=False)

        q_lora = latent.q_lora_rank
        queries = by_heads("q_b_proj" if q_lora else "q_proj", key_dim, q_lora or hidden)
        queries = _deinterleave_rope(queries, heads, latent)
        kv = _deinterleave_rope(module("kv_a_proj_with_mqa", latent.kv_lora_rank + latent.rope_dim, hidden), 1, latent)
        first = module("q_a_proj", q_lora, hidden) if q_lora else queries
        expansion = by_heads("kv_b_proj", latent.nope_dim + latent.value_dim, latent.kv_lora_rank)
        return MLAWeights(
            qkv=self._linear([first, kv], self._norm(prefix + self._names.attention_norm, hidden)),
            attention=AttentionSpec(heads, 1, key_dim, spec.layers[index].attention_scale),
            out=self._attention_output(f"{prefix}self_attn.o_proj", latent.value_dim, biased=False),
            latent=latent,
            query=self._linear([queries], norm("q_a_layernorm", q_lora)) if q_lora else None,
            latent_norm=norm("kv_a_layernorm", latent.kv_lora_rank),
            expansion=fuse_dense([expansion.weight], self._device, self._dtype),
        )

    def _by_token(self, name: str) -> Weight:
        return self._checkpoint.weight(name, self._spec.vocab_size, self._spec.hidden_size)

    def _module(self, name: str, outputs: int, inputs: int, biased: bool) -> Module:
        weight = self._checkpoint.weight(name, outputs, inputs, self._names.transposed)
        return Module(name, weight, self._checkpoint.read(f"{name}.bias", (outputs,)) if biased else None)

    def _linear(self, modules: list[Module], norm: Norm | None = None) -> LinearSpec:
        """Fuse the modules' outputs into one layer on the device."""
        weight = fuse([self._quantized(module, norm) for module in modules], self._device, self._dtype)
        biases = [module.bias for module in modules if module.bias is not None]
        return LinearSpec(weight, fuse_dense(biases, self._device, self._dtype) if biases else None, norm)

    def _row_parallel(self, module: Module, inputs: slice) -> LinearSpec:
        """Shard a module's inputs. The caller all-reduces the outputs.

        The whole module is quantized first, so that its values do not depend on the number of ranks.
        """
        shard = take_inputs(self._quantized(module), inputs)
        return self._linear([Module(module.name, shard, self._ranks.on_leader(module.bias))])

    def _attention_output(self, name: str, head_dim: int, biased: bool) -> LinearSpec:
        spec = self._spec
        module = self._module(name, spec.hidden_size, spec.heads * head_dim, biased)
        return self._row_parallel(module, self._ranks.shard_slice(spec.heads, head_dim))

    def _quantized(self, module: Module, norm: Norm | None = None) -> Weight:
        scheme = self._recipe.scheme_of(module.name) if self._recipe else None
        if scheme and isinstance(module.weight, Tensor):
            return quantize(module.weight, scheme, norm.weight if norm else None)
        return module.weight

    def _qkv_outputs(self, sizes: list[int]) -> list[slice] | list[Tensor]:
        """Return the outputs of a fused QKV module that are its queries, its keys and its values."""
        if self._names.qkv_by_head:
            by_head = torch.arange(sum(sizes)).view(self._spec.heads, 3, -1)
            return [outputs.flatten() for outputs in by_head.unbind(1)]
        return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def _norm(self, name: str, width: int) -> Norm:
        centered = self._spec.centered_norm
        bias = self._tensor(f"{name}.bias", width) if centered else None
        return Norm(self._tensor(f"{name}.weight", width), bias, self._spec.norm_eps, centered)

    def _tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return fuse_dense([self._checkpoint.read(name, shape)], self._device, dtype or self._dtype)


def _are_equal(first: Weight, second: Weight, dtype: torch.dtype) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    chunks = zip(first.split(COMPARED_ROWS), second.split(COMPARED_ROWS), strict=True)
    return all(torch.equal(one.to(dtype), other.to(dtype)) for one, other in chunks)


def _deinterleave_rope(module: Module, heads: int, latent: MLASpec) -> Module:
    """Reorder each head's RoPE outputs from interleaved pairs to the two halves that the kernels rotate."""
    if not latent.interleaved:
        return module
    nope, rope = torch.arange(module.weight.shape[0]).view(heads, -1).tensor_split([-latent.rope_dim], dim=1)
    return module.outputs(torch.cat((nope, rope[:, 0::2], rope[:, 1::2]), dim=1).flatten())
