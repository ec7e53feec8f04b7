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
from kvrelay.routing.work import Sparsity
from kvrelay.timing import best_s

STREAMS, FAR_POSITION = 8, 2048
MOST_READING_SHARE = 0.75
"""Reading the experts is priced at no more than this share of what a prompt adds to a step."""
_best_s = partial(best_s, tries=3, patience_s=0.25)


def sparsity_of(model: Model) -> Sparsity:
    layer_bytes = [state.bytes_per_token for state in model.states]
    if not any(layer_bytes):  # Every layer is recurrent, so none attends to any token.
        return Sparsity(0, 1.0, model.active_expert_share)
    windowed_share = sum(layer_bytes[layer] for layer in model.windowed) / sum(layer_bytes)
    return Sparsity(model.window.most_tokens if model.window else 0, windowed_share, model.active_expert_share)


def calibrate(model: Model, pages: Sequence[Tensor], store: PageStore, chunk_tokens: int) -> ComputeCosts:
    """Time a few steps of each kind. This overwrites blocks of `pages`, and has every kernel compiled."""
    sparsity = sparsity_of(model)
    far = min(FAR_POSITION, model.spec.max_positions)
    tokens = max(chunk_tokens, CHUNK_TOKENS)
    # In less than a whole chunk, a MoE's arithmetic would hide behind reading its experts.
    tokens = min(tokens if sparsity.experts(STREAMS) else tokens * 3 // 8, far // 2)
    block_count = min(map(len, pages[: len(model.states)]))
    blocks = [block % block_count for block in range(blocks_for(far))]
    slots = len(pages[-1]) if model.snapshot_states else 1
    prompt = [(7919 * index) % model.spec.vocab_size for index in range(max(tokens, STREAMS))]

    def forward_s(spans: list[Span], inputs: list[int] = prompt) -> float:
        rows = sum(span.end - span.start for span in spans)
        return _best_s(lambda: model.forward(inputs[:rows], spans, pages, range(len(spans)))[:, 0].cpu())

    def streams_at(positions: Sequence[int]) -> list[Span]:
        return [Span(blocks, position, position + 1, index % slots) for index, position in enumerate(positions)]

    store.compile_copies()
    if isinstance(model, Decoder) and not model.cannot_compact:
        model.forward(prompt[:1], [Span(blocks, 0, 1, prefix=_empty_prefix(model, store))], pages, [0])
    # The first call of each kind is slow, and the timings below take the best of only a few tries.
    model.forward(prompt[:2], [Span(blocks, 0, 2)], pages, [0])
    forward_s(streams_at([0]))
    project_s = None
    if isinstance(model, Decoder) and model.hidden_states and not model.snapshot_states:
        project_s = _projection_s(model, pages, prompt[:tokens], blocks)
    late_s, early_s = (forward_s([Span(blocks, start, start + tokens)]) for start in (far - tokens, 0))
    one_s, long_context_s = (forward_s(streams_at([position])) for position in (0, far - 1))
    # Equal rows are routed to the same experts, so they show a stream's price without any more experts.
    equal_s = forward_s(streams_at([0] * STREAMS), prompt[:1] * STREAMS)

    stream_s = _difference(equal_s, one_s) / (STREAMS - 1)
    step_s = _difference(one_s, stream_s)
    expert_s = 0.0
    if touched := sparsity.experts(STREAMS):
        # A trained model routes every first token alike, so these streams go on from the prompt that `early_s` wrote.
        varied_s = forward_s(streams_at([1 + index % tokens for index in range(STREAMS)]))
        expert_s = _difference(varied_s, equal_s) / touched
        # Kernels overlap reading the experts with a prompt's arithmetic, which must still have a price of its own.
        expert_s = min(expert_s, MOST_READING_SHARE * _difference(early_s, step_s) / sparsity.experts(tokens))
    arithmetic_s = _difference(early_s, step_s + expert_s * sparsity.experts(tokens))
    early_pairs = sparsity.pairs(0, tokens)
    pair_s = _difference(late_s, early_s) / max(sparsity.pairs(far - tokens, far) - early_pairs, early_pairs, 1)
    context_s = _difference(long_context_s, one_s) / max(sparsity.context(far), 1)
    return ComputeCosts(
        step_s=step_s,
        token_s=max(arithmetic_s - early_pairs * pair_s, arithmetic_s / 2) / tokens,
        pair_s=pair_s,
        stream_s=stream_s,
        context_s=max(context_s, pair_s),  # Streams share no reads of keys.
        project_s=(project_s or early_s) / tokens,
        expert_s=expert_s,
        chunk_tokens=chunk_tokens,
        sparsity=sparsity,
    )


def _difference(larger_s: float, smaller_s: float) -> float:
    """Noise can make a difference negative, and later steps can correct only a positive price."""
    return max(larger_s - smaller_s, 0.02 * larger_s)


def _empty_prefix(model: Decoder, store: PageStore) -> CompactedPrefix:
    first_entries = torch.zeros(len(model.states) * model.spec.kv_heads + 1, dtype=torch.int32, device=store.device)
    biases = torch.zeros(0, BLOCK_TOKENS, device=store.device)
    return CompactedPrefix(0, store.all_pages(), first_entries[:0], biases, first_entries)


def _projection_s(model: Decoder, pages: Sequence[Tensor], prompt: list[int], blocks: list[int]) -> float:
    spans = [Span(blocks, 0, len(prompt))]
    hidden = torch.ones(len(prompt), model.spec.hidden_size, dtype=model.kernels.dtype, device=pages[0].device)

    def project() -> object:
        model.project(prompt, spans, pages, [hidden] * len(model.hidden_states))
        return pages[-1][0].cpu()

    # A GPU has other kernels for a single row, and they must be compiled now too.
    model.project(prompt[:1], [Span(blocks, 0, 1)], pages, [hidden[:1]] * len(model.hidden_states))
    project()  # The first call is slow.
    return _best_s(project)
