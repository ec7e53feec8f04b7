"""Maps each family's tensor names to the tuned decoder's fused layers, and shards them for tensor parallelism."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.interface import AttentionSpec, LinearSpec, Norm
from kvrelay.models.checkpoint import Checkpoint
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
HEAD = "lm_head.weight"
LATENT_NORM_EPS = 1e-6
"""MLA's two latent RMSNorms use this epsilon, whatever the config's `rms_norm_eps` is."""

# Older checkpoints store attention masks and RoPE frequencies, which kvrelay derives from the config.
DERIVED_TENSORS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
# Trainers save heads for other tasks beside the model, such as TRL's v_head. The logits do not depend on them.
OTHER_HEADS = re.compile(r"(?!lm_head\.)(\w+_heads?|score|classifier)\..+")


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


class Tensors(Protocol):
    """A source of tensors: a Checkpoint, or the GPU check's random weights."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def unread(self) -> list[str]: ...

    def digest(self) -> str: ...


def open_checkpoint(folder: Path, spec: ModelSpec) -> Checkpoint:
    return Checkpoint(folder, WEIGHT_MAPS[spec.family].prefix)


class Weights:
    """Reads a checkpoint a layer at a time, so that loading needs little more memory than the model.

    A tensor-parallel rank keeps only its shard of the heads, of the vocabulary and of each MLP's width.
    """

    def __init__(
        self, checkpoint: Tensors, spec: ModelSpec, device: torch.device, dtype: torch.dtype, ranks: TensorParallelGroup
    ) -> None:
        self._ranks = ranks
        self._spec = spec
        self._names = WEIGHT_MAPS[spec.family]
        self._checkpoint = checkpoint
        self._device = device
        self._dtype = dtype

    def embedding(self) -> Tensor:
        return self._vocab_shard(f"{self._names.embedding}.weight")

    def learned_positions(self) -> Tensor:
        return self._tensor("wpe.weight", self._spec.max_positions, self._spec.hidden_size)

    def head(self) -> tuple[LinearSpec, bool]:
        """Return the LM head, and whether its weight is also the embedding.

        As in transformers, a head that was saved with values of its own is not tied, whatever the config says.
        """
        # A state_dict from transformers calls the head `lm_head` in every family.
        spec = self._spec
        name = HEAD if HEAD in self._checkpoint else f"{self._names.head}.weight"
        if name not in self._checkpoint and not spec.tied_embedding:
            raise ModelError(f"the checkpoint lacks {name}, and config.json does not set tie_word_embeddings")
        weight = self._vocab_shard(name) if name in self._checkpoint else self.embedding()
        tied = spec.tied_embedding
        if tied and name in self._checkpoint and f"{self._names.embedding}.weight" in self._checkpoint:
            tied = torch.equal(weight, self.embedding())
        norm = self._norm(self._names.final_norm, spec.hidden_size)
        return LinearSpec(weight, norm=norm, float_output=True), tied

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
            ordered = map(self._ungroup, fused) if names.qkv_by_head else fused
            parts = list(zip(*(tensor.split(sizes) for tensor in ordered), strict=True))
        head_norms = [
            self._norm(f"{prefix}self_attn.{name}", spec.head_dim) if spec.query_key_norm else None
            for name in ("q_norm", "k_norm")
        ]
        layer = spec.layers[index]
        heads, kv_heads, _ = (len(self._ranks.shard_range(count)) for count in counts)
        return AttentionWeights(
            qkv=LinearSpec(*self._column_parallel(parts, shards), self._norm(prefix + names.attention_norm, hidden)),
            attention=AttentionSpec(heads, kv_heads, spec.head_dim, layer.attention_scale, layer.window, *head_norms),
            out=self._row_parallel(prefix + names.out, spec.heads, spec.head_dim, spec.out_bias),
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
        return MoEWeights(
            spec=experts,
            norm=norm,
            router=self._tensor(f"{prefix}mlp.gate.weight", experts.count, spec.hidden_size, dtype=torch.float32),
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
        unread = [name for name in unread if not (DERIVED_TENSORS.fullmatch(name) or OTHER_HEADS.fullmatch(name))]
        if extra := [name for name in unread if not name.startswith(mtp_layers)]:
            raise ModelError(
                f"the checkpoint has {len(extra)} tensors that this {self._spec.family} config has no use for, "
                f"such as {extra[0]}"
            )
        return self._checkpoint.digest()

    def _mlp(self, prefix: str, up: tuple[str, ...], down: str, size: int, norm: Norm | None) -> MlpWeights:
        spec = self._spec
        parts = [self._module(prefix + name, size, spec.hidden_size, spec.mlp_bias) for name in up]
        joined = self._column_parallel(parts, [self._ranks.shard_slice(size)] * len(up))
        return MlpWeights(
            up=LinearSpec(*joined, norm=norm, activation=spec.activation, gated=spec.gated_mlp),
            down=self._row_parallel(prefix + down, size, 1, spec.mlp_bias),
        )

    def _stacked_experts(self, prefix: str, experts: MoESpec) -> Iterator[MlpWeights]:
        """Read experts that are stacked in 3D tensors, as they are in transformers and in a trainer's `state_dict`."""
        hidden = self._spec.hidden_size
        shard = self._ranks.shard_slice(experts.size)
        ups = self._checkpoint.read(f"{prefix}gate_up_proj", (experts.count, 2 * experts.size, hidden))
        downs = self._checkpoint.read(f"{prefix}down_proj", (experts.count, hidden, experts.size))
        for up, down in zip(ups, downs, strict=True):
            joined = self._column_parallel([(half,) for half in up.chunk(2)], [shard, shard])
            gated = LinearSpec(*joined, activation=self._spec.activation, gated=True)
            yield MlpWeights(gated, LinearSpec(self._copy(down[:, shard])))

    def _mla(self, index: int, latent: MLASpec) -> MLAWeights:
        spec = self._spec
        prefix = f"{self._names.layer}.{index}."
        heads = len(self._ranks.shard_range(spec.heads))
        hidden = spec.hidden_size
        key_dim = latent.nope_dim + latent.rope_dim

        def by_heads(name: str, width: int, inputs: int) -> Tensor:
            whole = self._checkpoint.read(f"{prefix}self_attn.{name}.weight", (spec.heads * width, inputs))
            return self._copy(whole[self._ranks.shard_slice(spec.heads, width)])

        def matrix(name: str, outputs: int, inputs: int) -> Tensor:
            return self._tensor(f"{prefix}self_attn.{name}.weight", outputs, inputs)

        def norm(name: str, width: int) -> Norm:
            return Norm(self._tensor(f"{prefix}self_attn.{name}.weight", width), None, LATENT_NORM_EPS, centered=False)

        q_lora = latent.q_lora_rank
        queries = by_heads("q_b_proj" if q_lora else "q_proj", key_dim, q_lora or hidden)
        queries = _deinterleave_rope(queries, heads, latent)
        kv = _deinterleave_rope(matrix("kv_a_proj_with_mqa", latent.kv_lora_rank + latent.rope_dim, hidden), 1, latent)
        first = matrix("q_a_proj", q_lora, hidden) if q_lora else queries
        return MLAWeights(
            qkv=LinearSpec(torch.cat((first, kv)), norm=self._norm(prefix + self._names.attention_norm, hidden)),
            attention=AttentionSpec(heads, 1, key_dim, spec.layers[index].attention_scale),
            out=self._row_parallel(f"{prefix}self_attn.o_proj", spec.heads, latent.value_dim, biased=False),
            latent=latent,
            query=LinearSpec(queries, norm=norm("q_a_layernorm", q_lora)) if q_lora else None,
            latent_norm=norm("kv_a_layernorm", latent.kv_lora_rank),
            expansion=by_heads("kv_b_proj", latent.nope_dim + latent.value_dim, latent.kv_lora_rank),
        )

    def _vocab_shard(self, name: str) -> Tensor:
        size = self._spec.vocab_size
        return self._copy(self._checkpoint.read(name, (size, self._spec.hidden_size))[self._ranks.shard_slice(size)])

    def _module(self, name: str, outputs: int, inputs: int, biased: bool) -> tuple[Tensor, ...]:
        """Return a module's weight [outputs, inputs], and its bias if it has one. Both are views of the file."""
        read = self._checkpoint.read
        if self._names.transposed:
            weight = read(f"{name}.weight", (inputs, outputs)).T
        else:
            weight = read(f"{name}.weight", (outputs, inputs))
        return (weight, read(f"{name}.bias", (outputs,))) if biased else (weight,)

    def _column_parallel(self, modules: list[tuple[Tensor, ...]], shards: list[slice]) -> tuple[Tensor, Tensor | None]:
        """Fuse this rank's shard of each module's outputs into one weight and one bias."""
        weight, *bias = (
            self._concatenated([tensor[shard] for tensor, shard in zip(tensors, shards, strict=True)])
            for tensors in zip(*modules, strict=True)
        )
        return weight, bias[0] if bias else None

    def _concatenated(self, stored: list[Tensor]) -> Tensor:
        """Copy each tensor straight to its place. `torch.cat` would need a converted copy of each first."""
        rows = [len(tensor) for tensor in stored]
        joined = torch.empty(sum(rows), *stored[0].shape[1:], dtype=self._dtype, device=self._device)
        for place, tensor in zip(joined.split(rows), stored, strict=True):
            place.copy_(tensor)
        return joined

    def _row_parallel(self, name: str, count: int, width: int, biased: bool) -> LinearSpec:
        """Shard a module's inputs, which are `count` groups of `width`. The caller all-reduces the outputs."""
        weight, *bias = self._module(name, self._spec.hidden_size, count * width, biased)
        shard = self._copy(weight[:, self._ranks.shard_slice(count, width)])
        return LinearSpec(shard, self._ranks.on_leader(self._copy(bias[0])) if bias else None)

    def _ungroup(self, qkv: Tensor) -> Tensor:
        """Reorder a fused QKV weight's outputs from [head, q/k/v] to [q/k/v, head]."""
        return torch.unflatten(qkv, 0, (self._spec.heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    def _norm(self, name: str, width: int) -> Norm:
        centered = self._spec.centered_norm
        bias = self._tensor(f"{name}.bias", width) if centered else None
        return Norm(self._tensor(f"{name}.weight", width), bias, self._spec.norm_eps, centered)

    def _tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._copy(self._checkpoint.read(name, shape), dtype)

    def _copy(self, stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copy a tensor, since a view of the file would change under a running model if the file were overwritten."""
        return stored.to(self._device, dtype or self._dtype, copy=True, memory_format=torch.contiguous_format)


def _deinterleave_rope(weight: Tensor, heads: int, latent: MLASpec) -> Tensor:
    """Reorder each head's RoPE outputs from interleaved pairs to the two halves that the kernels rotate."""
    if not latent.interleaved:
        return weight
    nope, rope = weight.unflatten(0, (heads, -1)).tensor_split([-latent.rope_dim], dim=1)
    return torch.cat((nope, rope[:, 0::2], rope[:, 1::2]), dim=1).flatten(0, 1)
