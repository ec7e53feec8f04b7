"""The tuned back end: one decoder, on kvrelay's own kernels, for every family that it implements."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.cache.windows import SlidingWindow
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Batch, BatchTables, Rotary, Span, Table, upload
from kvrelay.kernels.interface import Attention, Kernels, LayerParts, LinearSpec, Norm
from kvrelay.kernels.lora import Adapter
from kvrelay.kernels.reference_steps import normalize
from kvrelay.models.checkpoint import Tensors
from kvrelay.models.config import read_spec
from kvrelay.models.graphs import GraphSizes, StepGraphs
from kvrelay.models.hidden_attention import HiddenAttention, RopeTable
from kvrelay.models.mla import MLAAttention
from kvrelay.models.mlp import Mlp, MoE
from kvrelay.models.model import SCORED_AT_ONCE, Fingerprint, LayerWatcher, Model, ScoredRows
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.quantization.config import served_quantization
from kvrelay.models.serialization import tuned_config_hash
from kvrelay.models.spec import DeepSeekSpec, ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup, cached_heads
from kvrelay.models.weights import AttentionWeights, MLAWeights, MlpWeights, Weights, open_checkpoint
from kvrelay.results import PoolForm


class DecoderLayer:
    qkv: Callable[..., Tensor]
    kv: Callable[..., Tensor]
    attention: Attention
    query_norm: Norm | None = None

    def __init__(self, weights: Weights, index: int, kernels: Kernels, options: ModelOptions, rope: RopeTable) -> None:
        attention, form = weights.attention(index), options.pool_form
        if options.kv_cache_dtype == "fp8":
            attention = replace(attention, attention=replace(attention.attention, fp8_cache=True))
        if isinstance(attention, MLAWeights):
            self._use_torch_attention(MLAAttention(attention, kernels))
        elif form != "kv":
            self._use_torch_attention(HiddenAttention(attention, kernels, rope, fp8=form == "hidden-fp8"))
        else:
            spec = attention.attention
            projection = _without_key_bias(attention, rope.width) if spec.fp8_cache else attention.qkv
            self.qkv = qkv = kernels.linear(projection)
            self.kv = qkv.last_outputs(2 * spec.kv_heads * spec.head_dim)
            self.attention = kernels.attention(spec)
            self.query_norm = spec.query_norm
            self.state = LayerState(spec.kv_heads, 2, spec.head_dim, spec.cache_dtype(kernels.dtype))
        self.out = kernels.linear(attention.out)
        mlp = weights.mlp(index)
        self.mlp = Mlp(mlp, kernels) if isinstance(mlp, MlpWeights) else MoE(mlp, kernels)

    def _use_torch_attention(self, attention: MLAAttention | HiddenAttention) -> None:
        self.attention = attention
        self.qkv = attention.qkv
        self.kv = attention.kv
        self.state = attention.state

    def parts(self) -> LayerParts:
        assert isinstance(self.mlp, Mlp)
        return LayerParts(self.attention, self.qkv, self.out, self.mlp.up, self.mlp.down)


class Decoder(Model):
    backend = "tuned"
    spec: ModelSpec
    graph_sizes = GraphSizes()

    def __init__(
        self,
        folder: Path,
        kernels: Kernels,
        options: ModelOptions = DEFAULT_OPTIONS,
        tensors: Tensors | None = None,
        ranks: TensorParallelGroup | None = None,
        spec: ModelSpec | None = None,
    ) -> None:
        """Load `tensors` if given, and otherwise the folder's checkpoint. With `ranks`, load one rank's shard."""
        self.spec = spec = spec or read_spec(folder)
        self.kernels = kernels
        self.ranks = ranks = ranks or TensorParallelGroup()
        self.slices = min(ranks.degree, cached_heads(spec))
        self.options, form = options, options.pool_form
        self.quantization = served_quantization(spec.quantization, options.quantization)
        self._uses_only_kernels = form == "kv" and not isinstance(spec, DeepSeekSpec)
        self.replayable = self._uses_only_kernels and kernels.new_recorder is not None
        self.runs_stages = form == "kv" and ranks.degree == 1 and len(spec.layers) > 1
        self.cannot_compact = _obstacle_to_compaction(spec, form, ranks.degree)
        _check_pool_form(spec, form, kernels.dtype)
        windows = {index: layer.window for index, layer in enumerate(spec.layers) if layer.window}
        if windows and form == "kv" and (size := max(windows.values())) < spec.max_positions:
            self.window, self.windowed = SlidingWindow(size), frozenset(windows)
        self.adapters: dict[str, Adapter] = {}
        """The LoRA adapters by their digests. Every version of the weights shares this dict."""
        with kernels.loading(folder):
            self._load_weights(folder, tensors)

    def with_weights(self, folder: Path) -> Self:
        updated = copy.copy(self)
        with self.kernels.loading(folder):
            updated._load_weights(folder)
        return updated

    def without_ranks(self) -> "Decoder":
        alone = Decoder.__new__(Decoder)
        vars(alone).update(vars(self), ranks=TensorParallelGroup())
        return alone

    def _load_weights(self, folder: Path, tensors: Tensors | None = None) -> None:
        self.folder = folder
        spec, kernels, options = self.spec, self.kernels, self.options
        tensors = tensors or open_checkpoint(folder, spec)
        recipe = None if spec.quantization else self.quantization
        weights = Weights(tensors, spec, kernels.device, kernels.dtype, self.ranks, recipe)
        # The LM head is the largest tensor. Loading it first keeps its temporary copies from raising peak memory.
        head, tied = weights.head()
        self._head = kernels.linear(head)
        del head  # The kernels may have packed a copy of their own.
        self._embedding = None if tied else kernels.keep(weights.embedding())
        self._positions = None if spec.rotary else weights.learned_positions()
        rope = RopeTable(spec.rotary or Rotary(), kernels.device)
        self._layers = [DecoderLayer(weights, index, kernels, options, rope) for index in range(len(spec.layers))]
        self._stack = None
        self._graphs: StepGraphs | None = None
        if self._uses_only_kernels and self.ranks.degree == 1:
            self._stack = kernels.stack([layer.parts() for layer in self._layers], spec.parallel_residual)
        self.states = [layer.state for layer in self._layers]
        if options.pool_form == "kv":  # The other pool forms are already no larger than hidden states.
            self.hidden_states = [LayerState(1, 1, spec.hidden_size, kernels.dtype)] * (len(spec.layers) - 1)
        self.fingerprint = Fingerprint(
            dtype=str(kernels.dtype).removeprefix("torch."),
            config=tuned_config_hash(spec, options),
            weights=weights.finish(),
        )

    def batch(self, spans: Sequence[Span]) -> Batch:
        return Batch(spans, self.spec.rotary or Rotary(), self.kernels.device, adapters=self.adapters)

    def embed(self, tokens: Sequence[int] | Tensor, batch: Batch) -> Tensor:
        """Return the first layer's input, [rows, hidden_size]."""
        ids = self._on_device(tokens)
        if self.ranks.degree == 1:
            hidden = self._embedding_rows(ids)
        else:
            shard = self.ranks.shard_range(self.spec.vocab_size)
            clamped = ids.clamp(shard[0], shard[-1])
            in_shard = (clamped == ids)[:, None]
            hidden = self.ranks.all_reduce(self._embedding_rows(clamped - shard[0]) * in_shard)
        return hidden if self._positions is None else hidden + self._positions[batch.token_positions]

    @torch.inference_mode()
    def capture_graphs(self, pages: Sequence[Tensor]) -> None:
        def layers(tokens: Tensor, batch: Batch) -> Tensor:
            return self._through_layers(self.embed(tokens, batch), batch, pages, range(batch.rows))

        if self.replayable and self.kernels.new_recorder:
            hidden = torch.empty(0, self.spec.hidden_size, dtype=self.kernels.dtype, device=self.kernels.device)
            rotary, recorder = self.spec.rotary or Rotary(), self.kernels.new_recorder()
            self._graphs = StepGraphs(layers, pages, hidden, rotary, recorder, self.graph_sizes)

    @torch.inference_mode()
    def forward(
        self,
        tokens: Sequence[int] | Tensor,
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        scored: ScoredRows | None = None,
    ) -> Tensor:
        """Every rank computes the leader's tokens. Either all ranks have a watcher, or none has."""
        ids = self.ranks.broadcast(self._on_device(tokens))
        hidden = None
        if self._graphs and self._graphs.pages is pages and not (watcher or any(span.prefix for span in spans)):
            tables = BatchTables(spans)
            hidden, span_table = self._graphs.replay(ids, tables), tables.spans
        if hidden is None:
            batch = self.batch(spans)
            wanted, span_table = range(batch.rows) if scored else predict, batch.span_table
            hidden = self._through_layers(self.embed(ids, batch), batch, pages, wanted, watcher)
        if scored:
            self._score(hidden, span_table, scored)
        if not predict:
            return torch.empty(0, self.spec.vocab_size)
        if len(predict) < len(hidden):
            hidden = hidden[upload(_last_rows(span_table, predict), hidden.device)]
        return self._logits(hidden)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.gather(self._head(hidden), self.spec.vocab_size)

    def _score(self, hidden: Tensor, span_table: Table, scored: ScoredRows) -> None:
        """`hidden` is the last layer's output for every row of the batch."""
        for span, (first_row, count) in enumerate(zip(span_table[:, 0].tolist(), scored.counts, strict=True)):
            rows = hidden[first_row : first_row + count]
            for done in range(0, count, SCORED_AT_ONCE):
                # The copy is aligned as any other input is, so Triton need not compile a kernel for it.
                scored.on_logits(span, done, self._logits(rows[done : done + SCORED_AT_ONCE].clone()))

    @torch.inference_mode()
    def forward_stage(
        self, inputs: Sequence[int] | Tensor, span: Span, pages: Sequence[Tensor], layers: range, watcher: LayerWatcher
    ) -> Tensor:
        """Write these layers' KV cache, and return their output, which has no rows if they include the last layer.

        `inputs` are the span's tokens if the layers include the first, and otherwise its hidden states.
        """
        batch = self.batch([span])
        hidden = inputs.to(batch.device) if isinstance(inputs, Tensor) else self.embed(inputs, batch)
        return self._through_layers(hidden, batch, pages, (), watcher, layers)

    @torch.inference_mode()
    def watch_queries(
        self, tokens: Sequence[int], span: Span, pages: Sequence[Tensor], on_queries: Callable[[int, Tensor], None]
    ) -> None:
        """Write the span's KV cache, and pass on each layer's index and queries [rows, heads, head_dim] before RoPE."""

        def on_qkv(index: int, qkv: Tensor) -> None:
            queries = qkv[:, : self.spec.heads * self.spec.head_dim].unflatten(1, (self.spec.heads, -1))
            on_queries(index, normalize(queries, self._layers[index].query_norm))

        batch = self.batch([span])
        self._through_layers(self.embed(tokens, batch), batch, pages, (), on_qkv=on_qkv)

    def _through_layers(
        self,
        hidden: Tensor,
        batch: Batch,
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        layers: range | None = None,
        on_qkv: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Write the layers' KV cache, and return their output. The last layer's is only for the spans in `predict`."""
        ranks, layers = self.ranks, layers or range(len(self._layers))
        drops_rows = len(predict) < batch.rows and layers.stop == len(self._layers)
        stacked = range(0)
        if self._stack and not on_qkv:
            stacked = layers[:-1] if drops_rows else layers
            if watcher:
                for index in stacked:
                    layer_input, hidden = hidden, self._run_stack(hidden, batch, pages, range(index, index + 1))
                    watcher(index, layer_input)
            else:
                hidden = self._run_stack(hidden, batch, pages, stacked)
        for index in layers[len(stacked) :]:
            layer, layer_pages = self._layers[index], pages[index]
            qkv = layer.qkv(hidden, None, batch.adapters)
            layer.attention.store(qkv, self._for_layer(index, batch), layer_pages)
            if on_qkv:
                on_qkv(index, qkv)
            if watcher:
                watcher(index, hidden)
            if layer is self._layers[-1] and drops_rows:
                # The KV cache is complete, so the rest of the last layer runs only on rows that need logits.
                if not predict:
                    ranks.barrier(batch.device)
                    return hidden[:0]
                rows = upload(_last_rows(batch.span_table, predict), batch.device)
                chosen = [batch.spans[index] for index in predict]
                batch = self.batch([structs.replace(span, start=span.end - 1) for span in chosen])
                hidden, qkv = hidden[rows], qkv[rows]
            mixed = layer.attention.attend(qkv, self._for_layer(index, batch), layer_pages)
            attended = layer.out(mixed, ranks.on_leader(hidden), batch.adapters)
            if self.spec.parallel_residual:
                hidden = ranks.all_reduce(layer.mlp(hidden, attended, batch.adapters))
            else:
                hidden = ranks.all_reduce(
                    layer.mlp(ranks.all_reduce(attended), ranks.on_leader(attended), batch.adapters)
                )
        return hidden

    def _run_stack(self, hidden: Tensor, batch: Batch, pages: Sequence[Tensor], layers: range) -> Tensor:
        assert self._stack
        for _, group in groupby(layers, self.windowed.__contains__):
            run = list(group)
            hidden = self._stack(hidden, self._for_layer(run[0], batch), pages, range(run[0], run[-1] + 1))
        return hidden

    def _for_layer(self, index: int, batch: Batch) -> Batch:
        return batch.windowed if index in self.windowed else batch

    @torch.inference_mode()
    def project_layer(self, index: int, hidden: Tensor, batch: Batch, pages: Sequence[Tensor]) -> None:
        """Write one layer's KV cache from its input hidden states, as `forward` would have."""
        layer = self._layers[index]
        layer.attention.store(layer.kv(hidden, None, batch.adapters), self._for_layer(index, batch), pages[index])

    def project(
        self, tokens: Sequence[int], spans: Sequence[Span], pages: Sequence[Tensor], inputs: Iterable[Tensor]
    ) -> None:
        """Write every layer's KV cache from hidden states, without running attention or MLPs.

        `inputs` has the input of each layer after the first. The leader's values are broadcast to the other ranks.
        """
        batch = self.batch(spans)
        for index, hidden in enumerate(chain([self.embed(tokens, batch)], map(self.ranks.broadcast, inputs))):
            self.project_layer(index, hidden, batch, pages)
        self.ranks.barrier(batch.device)

    def _on_device(self, tokens: Sequence[int] | Tensor) -> Tensor:
        return tokens if isinstance(tokens, Tensor) else upload(np.array(tokens, np.int32), self.kernels.device)

    def _embedding_rows(self, rows: Tensor) -> Tensor:
        return self._head.weight_rows(rows) if self._embedding is None else self._embedding[rows]


def _without_key_bias(weights: AttentionWeights, rotated: int) -> LinearSpec:
    """Return the QKV projection with no bias on the part of each key after its first `rotated` values.

    That bias adds the same to all of a query's scores, so softmax cancels it. Pythia's is far larger than the rest of
    its keys, and would use up FP8's precision.
    """
    spec, qkv = weights.attention, weights.qkv
    if qkv.bias is None or spec.key_norm:
        return qkv
    bias = qkv.bias.clone()
    bias.view(-1, spec.head_dim)[spec.heads : spec.heads + spec.kv_heads, rotated:] = 0
    return replace(qkv, bias=bias)


def _last_rows(span_table: Table, chosen: Sequence[int]) -> Table:
    first_row, start, end, _ = span_table[list(chosen)].T
    return np.asarray(first_row + end - start - 1)


def _obstacle_to_compaction(spec: ModelSpec, form: PoolForm, degree: int) -> str | None:
    if isinstance(spec, DeepSeekSpec):
        return "its KV cache is MLA's latent, and not keys and values for each head"
    if any(layer.window and layer.window < spec.max_positions for layer in spec.layers):
        return "it has layers with a sliding window"
    if form != "kv":
        return f"--pool-form {form} keeps no keys or values"
    return "its KV heads are divided among tensor-parallel ranks" if degree > 1 else None


def _check_pool_form(spec: ModelSpec, form: PoolForm, dtype: torch.dtype) -> None:
    if isinstance(spec, DeepSeekSpec) and form != "kv":
        raise SetupError(f"pool_form {form} is not for MLA, whose KV cache is already a compressed latent")
    kv_bytes = len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * dtype.itemsize
    hidden_bytes = len(spec.layers) * spec.hidden_size * (1 if form == "hidden-fp8" else dtype.itemsize)
    if form != "kv" and hidden_bytes >= kv_bytes:
        raise SetupError(
            f"pool_form {form} would save no memory on this model: it takes {hidden_bytes:,} bytes a token, "
            f"and the KV cache takes {kv_bytes:,}"
        )
