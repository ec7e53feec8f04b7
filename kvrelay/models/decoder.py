"""The tuned back end: one decoder, on kvrelay's own kernels, for every family in families/."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Self

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch, BatchTables, Rotary, Span, Table, upload
from kvrelay.kernels.interface import Kernels, Stack
from kvrelay.kernels.lora import Adapter
from kvrelay.kernels.memory import release_freed_memory
from kvrelay.kernels.reference_steps import normalize
from kvrelay.models.checkpoint import Checkpoint, Tensors
from kvrelay.models.config import read_spec
from kvrelay.models.drafts import DraftRows
from kvrelay.models.families import FAMILIES
from kvrelay.models.graphs import GraphSizes, StepGraphs, WindowedLayers
from kvrelay.models.layers.attention import PagedAttention
from kvrelay.models.layers.mixer import LayerCache
from kvrelay.models.limits import check_degree, check_pool_saves_memory, check_tuned_options, obstacle_to_compaction
from kvrelay.models.model import SCORED_AT_ONCE, Fingerprint, LayerWatcher, Model, ScoredRows
from kvrelay.models.options import DEFAULT_OPTIONS, ModelOptions
from kvrelay.models.quantization.config import served_quantization
from kvrelay.models.quantization.formats import QuantizedCheckpoint
from kvrelay.models.reading import DEFAULT_READING, Reading
from kvrelay.models.serialization import tuned_config_hash
from kvrelay.models.sites import lora_sites
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import TensorParallelGroup, cached_heads
from kvrelay.models.weights import Weights

ProjectionWatcher = Callable[[int, Tensor], None]
"""A callback that gets a layer's index, and the rows that its mixer has projected."""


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
        reading: Reading = DEFAULT_READING,
    ) -> None:
        """Load `tensors` if given, and otherwise the folder's checkpoint. With `ranks`, load one rank's shard."""
        self.spec = spec = spec or read_spec(folder)
        self.kernels = kernels
        self.ranks = ranks = ranks or TensorParallelGroup()
        self.options, form = options, options.pool_form
        check_tuned_options(spec, options)
        check_degree("the number of ranks", ranks.degree, spec, options.enable_expert_parallel)
        check_pool_saves_memory(spec, form, kernels.dtype)
        self.slices = min(ranks.degree, cached_heads(spec))
        if spec.is_recurrent:
            self.snapshot_slices = ranks.degree if spec.delta else self.slices
        if spec.experts:
            self.active_expert_share = spec.experts.active / spec.experts.count
        self.quantization = served_quantization(spec.quantization, options.quantization)
        self.cannot_compact = obstacle_to_compaction(spec, form, ranks.degree)
        # Recurrent state cannot be projected from hidden states. The other pool forms are no larger than they are.
        if form == "kv" and not spec.is_recurrent:
            self.hidden_states = [LayerState(1, 1, spec.hidden_size, kernels.dtype)] * (len(spec.layers) - 1)
        self.runs_stages = bool(self.hidden_states) and ranks.degree == 1
        self.lora_sites = lora_sites(spec, options, ranks)
        self.adapters: dict[str, Adapter] = {}
        """The LoRA adapters by their digests. Every version of the weights shares this dict."""
        with kernels.loading(folder):
            self._load_weights(folder, tensors or open_checkpoint(folder, spec, reading))
        self._describe_cache()
        self.replayable = kernels.new_recorder is not None and all(layer.mixer.replayable for layer in self._layers)

    def with_weights(self, folder: Path, reading: Reading = DEFAULT_READING) -> Self:
        updated = copy.copy(self)
        with self.kernels.loading(folder):
            updated._load_weights(folder, open_checkpoint(folder, self.spec, reading))
        return updated

    def without_ranks(self) -> "Decoder":
        alone = Decoder.__new__(Decoder)
        vars(alone).update(vars(self), ranks=TensorParallelGroup())
        return alone

    def _load_weights(self, folder: Path, tensors: Tensors) -> None:
        self.folder = folder
        spec, kernels, family = self.spec, self.kernels, FAMILIES[self.spec.family]
        sites = {name: module.site for name, module in self.lora_sites.items()}
        recipe = None if spec.quantization else self.quantization
        weights = Weights(tensors, spec, kernels.device, kernels.dtype, sites, recipe)
        # The LM head is the largest tensor. Loading it first keeps its temporary copies from raising peak memory.
        self._vocabulary = family.vocabulary.load(spec, self.ranks, weights, kernels)
        self._layers = []
        for layout, context in family.layouts(spec, self.options, self.ranks):
            self._layers.append(layout.load(context, weights, kernels))
            release_freed_memory()  # The freed copies of a MoE's many small weights would add half to its memory.
        self._stack = self._fused_layers()
        self._graphs: StepGraphs | None = None
        self._drafts: DraftRows | None = None
        self.fingerprint = Fingerprint(
            dtype=str(kernels.dtype).removeprefix("torch."),
            config=tuned_config_hash(spec, self.options),
            weights=weights.finish(),
        )

    def _fused_layers(self) -> Stack | None:
        parts = [own for layer in self._layers if (own := layer.parts())]
        if self.ranks.degree > 1 or len(parts) < len(self._layers):
            return None
        return self.kernels.stack(parts, self.spec.parallel_residual)

    def _describe_cache(self) -> None:
        mixers = [layer.mixer for layer in self._layers]
        self.states = [mixer.state for mixer in mixers if mixer.state]
        self.snapshot_states = [mixer.snapshot for mixer in mixers if mixer.snapshot]
        paged, recurrent = count(), count(len(self.states))
        self._cache_indices = [
            [next(indices) for indices, state in ((paged, mixer.state), (recurrent, mixer.snapshot)) if state]
            for mixer in mixers
        ]
        """For each layer, the indices of its tensors in `pages`."""
        windows = {own[0]: mixer.window for own, mixer in zip(self._cache_indices, mixers, strict=True) if mixer.window}
        self.windowed, self.window = frozenset(windows), next(iter(windows.values()), None)

    def batch(self, spans: Sequence[Span]) -> Batch:
        spec = self.spec
        return Batch(spans, spec.rotary or Rotary(), self.kernels.device, spec.window_rotary, self.adapters)

    def embed(self, tokens: Sequence[int] | Tensor, batch: Batch) -> Tensor:
        """Return the first layer's input, [rows, hidden_size]."""
        return self._vocabulary.embed(self._on_device(tokens), batch, self.ranks)

    @torch.inference_mode()
    def capture_graphs(self, pages: Sequence[Tensor]) -> None:
        def layers(tokens: Tensor, batch: Batch) -> Tensor:
            return self._through_layers(self.embed(tokens, batch), batch, pages, range(batch.rows))

        if not (self.replayable and self.kernels.new_recorder):
            return
        spec, rotary, windowed = self.spec, self.spec.rotary or Rotary(), None
        if indices := [own[0] for own, layer in zip(self._cache_indices, self._layers, strict=True) if layer.windowed]:
            size = max(layer.window or 0 for layer in spec.layers)
            windowed = WindowedLayers(indices, spec.window_rotary or rotary, size)
        hidden = torch.empty(0, spec.hidden_size, dtype=self.kernels.dtype, device=self.kernels.device)
        recorder = self.kernels.new_recorder()
        self._graphs = StepGraphs(
            layers, pages, hidden, rotary, recorder, self.graph_sizes, windowed, spec.is_recurrent, takes_adapters=True
        )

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
        hidden = drafts = None
        if self.snapshot_states and any(span.is_draft for span in spans):
            drafts = DraftRows(spans, self.kernels.device)
        self._drafts = drafts
        graphs = self._graphs
        if graphs and graphs.pages is pages and not (watcher or drafts or any(span.prefix for span in spans)):
            tables = BatchTables(spans)
            hidden, span_table = graphs.replay(ids, tables, self.adapters), tables.spans
        if hidden is None:
            batch = self.batch(spans)
            wanted, span_table = range(batch.rows) if scored else predict, batch.span_table
            keep = self._keep_drafts if drafts else None
            hidden = self._through_layers(self.embed(ids, batch), batch, pages, wanted, watcher, on_projected=keep)
        if scored:
            self._score(hidden, span_table, scored)
        if not predict:
            return torch.empty(0, self.spec.vocab_size)
        if len(predict) < len(hidden):
            hidden = hidden[upload(_last_rows(span_table, predict), hidden.device)]
        return self._logits(hidden)

    def _keep_drafts(self, index: int, projected: Tensor) -> None:
        if self._drafts and self._layers[index].mixer.snapshot:
            self._drafts.keep(index, projected)

    @torch.inference_mode()
    def accept_drafts(self, accepted: Sequence[int], pages: Sequence[Tensor]) -> None:
        drafts, self._drafts = self._drafts, None
        if not (drafts and any(accepted)):
            return
        batch = self.batch(drafts.accepted_spans(accepted))
        for index, projected in drafts.accepted_rows(accepted):
            self._layers[index].mixer.advance(projected, self._batch_of(index, batch), self._cache_of(index, pages))

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden, self.ranks)

    def _score(self, hidden: Tensor, span_table: Table, scored: ScoredRows) -> None:
        """`hidden` is the last layer's output for every row of the batch."""
        for span, (first_row, wanted) in enumerate(zip(span_table[:, 0].tolist(), scored.counts, strict=True)):
            rows = hidden[first_row : first_row + wanted]
            for done in range(0, wanted, SCORED_AT_ONCE):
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
            mixer = self._layers[index].mixer
            assert isinstance(mixer, PagedAttention)
            queries = qkv[:, : self.spec.heads * self.spec.head_dim].unflatten(1, (self.spec.heads, -1))
            on_queries(index, normalize(queries, mixer.spec.query_norm))

        batch = self.batch([span])
        self._through_layers(self.embed(tokens, batch), batch, pages, (), on_projected=on_qkv)

    def _through_layers(
        self,
        hidden: Tensor,
        batch: Batch,
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        layers: range | None = None,
        on_projected: ProjectionWatcher | None = None,
    ) -> Tensor:
        """Write the layers' cache, and return their output. The last layer's is only for the spans in `predict`."""
        layers = layers or range(len(self._layers))
        drops_rows = len(predict) < batch.rows and layers.stop == len(self._layers)
        if self._stack and not on_projected:
            stacked = layers[:-1] if drops_rows else layers
            hidden = self._through_stack(self._stack, hidden, batch, pages, stacked, watcher)
            layers = layers[len(stacked) :]
        for index in layers:
            layer, own_batch, cache = self._layers[index], self._batch_of(index, batch), self._cache_of(index, pages)
            projected = layer.mixer.write(hidden, own_batch, cache)
            if on_projected:
                on_projected(index, projected)
            if watcher and layer.mixer.state:
                watcher(self._cache_indices[index][0], hidden)
            if drops_rows and layer is self._layers[-1]:
                return self._finish_predicted(hidden, projected, batch, cache, predict)
            hidden = layer.finish(hidden, layer.mixer.mix(projected, own_batch, cache), batch.adapters, self.ranks)
        return hidden

    def _through_stack(
        self,
        stack: Stack,
        hidden: Tensor,
        batch: Batch,
        pages: Sequence[Tensor],
        layers: range,
        watcher: LayerWatcher | None,
    ) -> Tensor:
        if self.snapshot_states:
            pages = [pages[own] for [own] in self._cache_indices]
        if not watcher:
            return stack(hidden, batch, pages, layers)
        for index in layers:
            layer_input, hidden = hidden, stack(hidden, batch, pages, range(index, index + 1))
            if self._layers[index].mixer.state:
                watcher(self._cache_indices[index][0], layer_input)
        return hidden

    def _finish_predicted(
        self, hidden: Tensor, projected: Tensor, batch: Batch, cache: LayerCache, predict: Sequence[int]
    ) -> Tensor:
        """Finish the last layer, whose pages are written, only for the rows that need logits."""
        index, layer = len(self._layers) - 1, self._layers[-1]
        # Recurrent state needs every row.
        mixed = layer.mixer.mix(projected, self._batch_of(index, batch), cache) if layer.mixer.snapshot else None
        if not predict:
            self.ranks.barrier(batch.device)
            return hidden[:0]
        rows = upload(_last_rows(batch.span_table, predict), batch.device)
        chosen = [batch.spans[number] for number in predict]
        batch = self.batch([structs.replace(span, start=span.end - 1) for span in chosen])
        mixed = layer.mixer.mix(projected[rows], self._batch_of(index, batch), cache) if mixed is None else mixed[rows]
        return layer.finish(hidden[rows], mixed, batch.adapters, self.ranks)

    def _batch_of(self, index: int, batch: Batch) -> Batch:
        return batch.windowed if self._layers[index].windowed else batch

    def _cache_of(self, index: int, pages: Sequence[Tensor]) -> LayerCache:
        return [pages[own] for own in self._cache_indices[index]]

    @torch.inference_mode()
    def project_layer(self, index: int, hidden: Tensor, batch: Batch, pages: Sequence[Tensor]) -> None:
        """Write one layer's KV cache from its input hidden states, as `forward` would have."""
        self._layers[index].mixer.restore(hidden, self._batch_of(index, batch), self._cache_of(index, pages))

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


def open_checkpoint(folder: Path, spec: ModelSpec, reading: Reading) -> Checkpoint:
    prefixes = FAMILIES[spec.family].prefixes
    if spec.quantization:
        return QuantizedCheckpoint(folder, prefixes, spec.quantization, reading)
    return Checkpoint(folder, prefixes, reading)


def _last_rows(span_table: Table, chosen: Sequence[int]) -> Table:
    first_row, start, end, _ = span_table[list(chosen)].T
    return np.asarray(first_row + end - start - 1)
