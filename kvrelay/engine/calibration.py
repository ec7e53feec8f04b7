"""Times a model on its own worker, for the cost model's first prices."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.kernels.batch import Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import Model
from kvrelay.routing.costs import CHUNK_TOKENS, ComputeCosts
from kvrelay.timing import best_s

STREAMS, FAR_POSITION = 8, 2048
_best_s = partial(best_s, tries=3, patience_s=0.25)


def calibrate(model: Model, pages: Sequence[Tensor], store: PageStore, chunk_tokens: int) -> ComputeCosts:
    """Time a few steps of each kind. This overwrites blocks of `store`, and has every kernel compiled."""
    far = min(FAR_POSITION, model.spec.max_positions)
    tokens = min(max(chunk_tokens, CHUNK_TOKENS) * 3 // 8, far // 2)
    blocks = [block % len(store.layers[0]) for block in range(blocks_for(far))]
    prompt = [(7919 * index) % model.spec.vocab_size for index in range(max(tokens, STREAMS))]

    def forward_s(spans: list[Span]) -> float:
        rows = sum(span.end - span.start for span in spans)
        return _best_s(lambda: model.forward(prompt[:rows], spans, pages, range(len(spans)))[:, 0].cpu())

    store.compile_copies()
    if isinstance(model, Decoder) and not model.cannot_compact:
        model.forward(prompt[:1], [Span(blocks, 0, 1, prefix=_empty_prefix(model, store))], pages, [0])
    # The first call of each kind is slow, and the timings below take the best of only a few tries.
    model.forward(prompt[:2], [Span(blocks, 0, 2)], pages, [0])
    forward_s([Span(blocks, 0, 1)])
    project_s = _projection_s(model, store, prompt[:tokens], blocks) if isinstance(model, Decoder) else None
    one_s, several_s = (forward_s([Span(blocks, 0, 1)] * count) for count in (1, STREAMS))
    long_context_s = forward_s([Span(blocks, far - 1, far)])
    late_s, early_s = (forward_s([Span(blocks, start, start + tokens)]) for start in (far - tokens, 0))

    def difference(larger_s: float, smaller_s: float) -> float:
        """Noise can make a difference negative, and later steps can correct only a positive price."""
        return max(larger_s - smaller_s, 0.02 * larger_s)

    stream_s = difference(several_s, one_s) / (STREAMS - 1)
    step_s = difference(one_s, stream_s)
    pair_s = difference(late_s, early_s) / (tokens * (far - tokens))
    return ComputeCosts(
        step_s=step_s,
        token_s=difference(early_s, step_s) / tokens,
        pair_s=pair_s,
        stream_s=stream_s,
        context_s=max(difference(long_context_s, one_s) / far, pair_s),  # Streams share no reads of keys.
        project_s=(project_s or early_s) / tokens,
        chunk_tokens=chunk_tokens,
    )


def _empty_prefix(model: Decoder, store: PageStore) -> CompactedPrefix:
    first_entries = torch.zeros(len(model.states) * model.spec.kv_heads + 1, dtype=torch.int32, device=store.device)
    biases = torch.zeros(0, BLOCK_TOKENS, device=store.device)
    return CompactedPrefix(0, store.all_pages(), first_entries[:0], biases, first_entries)


def _projection_s(model: Decoder, store: PageStore, prompt: list[int], blocks: list[int]) -> float:
    spans = [Span(blocks, 0, len(prompt))]
    hidden = torch.ones(len(prompt), model.spec.hidden_size, dtype=model.kernels.dtype, device=store.device)

    def project() -> object:
        model.project(prompt, spans, store.layers, [hidden] * (len(store.layers) - 1))
        return store.layers[-1][0].cpu()

    # A GPU has other kernels for a single row, and they must be compiled now too.
    model.project(prompt[:1], [Span(blocks, 0, 1)], store.layers, [hidden[:1]] * (len(store.layers) - 1))
    project()  # The first call is slow.
    return _best_s(project)
