"""The reference queries of a segment, which stand for the queries of the requests that will attend to it.

Each token gives a KV head the queries of its whole group from the repetition, which look text up as a quotation does.
It also gives one query from the prefill, which reads as new text does. RoPE moves them to positions after the segment.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.cache.segments import Segment
from kvrelay.kernels.batch import Rotary
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.reference_steps import rotate
from kvrelay.models.compaction.matching import Queries, in_parts
from kvrelay.models.decoder import Decoder

PREFILL_WEIGHT = 2.0
"""The prefill's queries count this many times as much as the repetition's."""
MAX_SHIFT = 4
"""A query is moved past the segment's end by up to this many times the segment's length. Most move far less."""
NEARBY_TOKENS = 32
"""A query is taken to attend also to its own run of this many tokens, and to the run before."""
MASKED = -1e30


class ReferenceQueries:
    def __init__(self, model: Decoder, segment: Segment, prefix: CompactedPrefix | None) -> None:
        """`prefix` has the segments before this one."""
        self._spec = spec = model.spec
        self._prefix = prefix
        self._group = group = spec.heads // spec.kv_heads
        length, device, rotary = segment.length, model.kernels.device, spec.rotary or Rotary()
        shape = (len(spec.layers), length, spec.kv_heads, group + 1, spec.head_dim)
        self._vectors = torch.empty(shape, dtype=model.kernels.dtype, device=device)
        # A query with a learned position cannot be moved, so the prefill's would only find their own neighbours.
        prefill_weight = PREFILL_WEIGHT * math.sqrt(group) if spec.rotary else 0.0
        self._weights = torch.tensor([1.0] * group + [prefill_weight], device=device).repeat(length)
        self._first_entries = prefix.first_entries.tolist() if prefix else []
        self._elsewhere: dict[int, Tensor] = {}

        generator = torch.Generator().manual_seed(0)
        self._order = torch.randperm(len(self._weights), generator=generator).to(device)
        max_shift = min(MAX_SHIFT * length, spec.max_positions - 1 - segment.end)
        shifts = (torch.rand(len(self._order), generator=generator) ** 3 * max_shift).long()
        self._later_rope = rotary.cos_sin(segment.end + shifts.to(device))
        self._own_rope = rotary.cos_sin(torch.arange(segment.start, segment.end, device=device))

        tokens = torch.arange(length + -length % NEARBY_TOKENS, device=device).view(-1, NEARBY_TOKENS, 1)
        nearby = tokens[:, :1] + torch.arange(-NEARBY_TOKENS, NEARBY_TOKENS, device=device)
        # The first key is left out, since in a first segment it is the attention sink, which no other token resembles.
        self._nearby_mask = torch.where((nearby > 0) & (nearby <= tokens), 0, MASKED).repeat_interleave(group + 1, 1)

    def add_prefill(self, tokens: range, layer: int, queries: Tensor) -> None:
        """Keep one query of each group, from each of its heads in turn. `queries` is [token, head, head_dim]."""
        rows = torch.arange(len(tokens), device=queries.device)
        chosen = queries.unflatten(1, (-1, self._group))[rows, :, (rows + tokens.start) % self._group]
        self._vectors[layer, tokens.start : tokens.stop, :, -1] = chosen

    def add_repetition(self, tokens: range, layer: int, queries: Tensor) -> None:
        self._vectors[layer, tokens.start : tokens.stop, :, :-1] = queries.unflatten(1, (-1, self._group))

    def of_head(self, head: int, keys: Tensor, limit: int | None = None) -> Queries:
        """Return a head's queries, or a sample of `limit` of them. `head` counts the KV heads of all layers."""
        layer, kv_head = divmod(head, self._spec.kv_heads)
        vectors = self._vectors[layer, :, kv_head].float() * self._spec.layers[layer].attention_scale
        later = rotate(vectors.flatten(0, 1)[:, None], *self._later_rope)[:, 0]
        if head not in self._elsewhere:
            self._elsewhere[head] = self._on_nearby(vectors, keys).logaddexp(self._on_prefix(head, later))
        sample = self._order[:limit]
        weights = self._weights[sample] * math.sqrt(len(later) / len(sample))
        return Queries(later[sample], weights, self._elsewhere[head][sample])

    def _on_nearby(self, vectors: Tensor, keys: Tensor) -> Tensor:
        """Return the log-sum-exp of each query's scores on the tokens just before it.

        A later query has such neighbours outside the segment. Without them, local heads would keep useless keys.
        """
        padding = -len(keys) % NEARBY_TOKENS
        runs = functional.pad(rotate(vectors, *self._own_rope), (0, 0, 0, 0, 0, padding))
        nearby = functional.pad(keys, (0, 0, NEARBY_TOKENS, padding)).unfold(0, 2 * NEARBY_TOKENS, NEARBY_TOKENS)
        scores = self._nearby_mask.baddbmm(runs.view(len(nearby), -1, keys.shape[1]), nearby)
        return _log_sum_exp(scores).flatten()[: len(self._weights)]

    def _on_prefix(self, head: int, vectors: Tensor) -> Tensor:
        """Return the log-sum-exp of each query's scores on the earlier segments."""
        prefix, entries = self._prefix, self._first_entries[head : head + 2]
        if not prefix or entries[0] == entries[1]:
            return torch.full_like(self._weights, MASKED)
        keys = prefix.pool[prefix.pages[slice(*entries)], 0].float().flatten(0, 1)
        biases = prefix.biases[slice(*entries)].flatten()
        return torch.cat([_log_sum_exp(biases.addmm(part, keys.T)) for part in in_parts(vectors)])


def _log_sum_exp(scores: Tensor) -> Tensor:
    """On a CPU this is several times faster than torch's `logsumexp`."""
    return scores.amax(-1) - scores.softmax(-1).amax(-1).log()
