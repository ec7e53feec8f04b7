"""The two ends of a decoder: the token embedding and the LM head. The ranks divide the vocabulary."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Kernels, Linear
from kvrelay.models.quantization.layout import Weight, fuse_dense, is_quantized
from kvrelay.models.spec import ModelSpec
from kvrelay.models.stored_weight import StoredWeight
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.models.weights import Module, Projection, Stored, Weights

HEAD = "lm_head"
"""A state_dict from transformers has this name for the head in every family."""
COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Vocabulary:
    size: int
    head: Linear
    embedding: Tensor | None
    """This is None if the head's weight is also the embedding."""
    embedding_scale: float
    positions: Tensor | None

    def embed(self, ids: Tensor, batch: Batch, ranks: TensorParallelGroup) -> Tensor:
        if ranks.degree == 1:
            hidden = self._rows(ids)
        else:
            shard = ranks.shard_range(self.size)
            clamped = ids.clamp(shard[0], shard[-1])
            in_shard = (clamped == ids)[:, None]
            hidden = ranks.all_reduce(self._rows(clamped - shard[0]) * in_shard)
        if self.embedding_scale != 1:
            hidden = hidden * self.embedding_scale
        return hidden if self.positions is None else hidden + self.positions[batch.token_positions]

    def logits(self, hidden: Tensor, ranks: TensorParallelGroup) -> Tensor:
        return ranks.gather(self.head(hidden), self.size)

    def _rows(self, rows: Tensor) -> Tensor:
        return self.head.weight_rows(rows) if self.embedding is None else self.embedding[rows]


@dataclass(frozen=True, kw_only=True)
class VocabularyLayout:
    """The defaults are Llama's."""

    embedding: str = "embed_tokens"
    positions: str | None = None
    """This names the learned position embedding of a model without RoPE."""
    final_norm: str = "norm"
    head: str = HEAD

    def load(self, spec: ModelSpec, ranks: TensorParallelGroup, weights: Weights, kernels: Kernels) -> Vocabulary:
        shard = ranks.shard_slice(spec.vocab_size)
        embedding = Module(self.embedding, spec.vocab_size, spec.hidden_size, kept_outputs=shard)
        stored, tied = self._stored_head(spec, embedding, weights, kernels.dtype)
        projection = Projection([replace(embedding, name=HEAD)], self.final_norm)
        head = kernels.linear(replace(weights.linear(projection, [stored]), float_output=True))
        del stored
        positions = None
        if self.positions:
            positions = weights.tensor(f"{self.positions}.weight", spec.max_positions, spec.hidden_size)
        return Vocabulary(
            size=spec.vocab_size,
            head=head,
            embedding=None if tied else kernels.keep(weights.dense(embedding)),
            # transformers rounds the scale to the model's dtype, as Gemma's training did.
            embedding_scale=torch.tensor(spec.embedding_scale).to(kernels.dtype).item(),
            positions=positions,
        )

    def _stored_head(
        self, spec: ModelSpec, embedding: Module, weights: Weights, dtype: torch.dtype
    ) -> tuple[Stored, bool]:
        """Return the LM head, and whether it is also the embedding.

        As in transformers, a head that was saved with values of its own is not tied, whatever the config says.
        """
        has_module = weights.checkpoint.has_module
        name = next(filter(has_module, (HEAD, self.head)), None)
        if name is None and not spec.tied_embedding:
            raise ModelError(
                f"the checkpoint lacks {self.head}.weight, and config.json does not set tie_word_embeddings"
            )
        head, tied = weights.stored(replace(embedding, name=name or embedding.name)), spec.tied_embedding
        if tied and name and has_module(embedding.name):
            shard = embedding.kept_outputs
            tied = _are_equal(head.weight[shard], weights.stored(embedding).weight[shard], dtype)
        return head, tied


def _are_equal(first: Weight | StoredWeight, second: Weight | StoredWeight, dtype: torch.dtype) -> bool:
    if is_quantized(first) or is_quantized(second):
        return False
    chunks = [slice(start, start + COMPARED_ROWS) for start in range(0, first.shape[0], COMPARED_ROWS)]
    values = partial(fuse_dense, device=torch.device("cpu"), dtype=dtype)
    return all(torch.equal(values([first[rows]]), values([second[rows]])) for rows in chunks)
