"""Scores each method's state of a document against the whole KV cache, on the model and with no server."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from benchmarks.compaction.documents import Document, Probe
from benchmarks.compaction.records import Measure, Method, Quality, Results, Subject
from benchmarks.compaction.states import DocumentPool, State, load_model
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.kernels.batch import Span
from kvrelay.models.model import ScoredRows
from kvrelay.timing import best_s

KL_RUN_TOKENS = 32
"""Neighbouring tokens' losses are correlated, so each KL score is the mean of a run of this many."""
ROUNDS = 7


def measure_quality(subject: Subject, document: Document, wanted: list[tuple[Method, int]], results: Results) -> None:
    done = [(record.method, record.ratio) for record in results.of(Quality, subject)]
    missing = [case for case in wanted if case not in done]
    if not missing:
        return
    pool = DocumentPool(load_model(subject.model), document.tokens)
    whole = pool.whole()
    exact = _following_logprobs(pool, whole, document)
    for method, ratio in missing:
        state, largest_share = whole, 0.0
        if method == "compacted":
            state = pool.compacted(ratio)
        elif method == "first and last":
            state = pool.first_and_last(ratio)
        elif method == "grown":
            state, largest_share = pool.grown(ratio)
        logprobs = exact if state is whole else _following_logprobs(pool, state, document)
        divergences = (exact.exp() * (exact - logprobs)).sum(1)
        scores: dict[Measure, list[float]] = {"KL": [float(run.mean()) for run in divergences.split(KL_RUN_TOKENS)]}
        for measure, probes in document.probes.items():
            hits = answer_hits(pool, state, probes)
            scores[measure] = [float(each.float().mean() if measure == "quotations" else each.all()) for each in hits]
        step_s, whole_step_s = _step_times(pool, (state, whole))
        sizes = (pool.bytes_of(state), pool.bytes_of(whole))
        times = (_restore_s(pool, state), step_s, whole_step_s)
        results.add(Quality(subject, method, ratio, *sizes, *times, scores, max(largest_share, sizes[0] / sizes[1])))
        print(f"Did {subject.text}: {method}, {ratio}x", file=sys.stderr)


def _following_logprobs(pool: DocumentPool, state: State, document: Document) -> Tensor:
    [logits] = _logits(pool, state, [document.following])
    return logits.log_softmax(1)


def answer_hits(pool: DocumentPool, state: State, probes: list[Probe]) -> Iterator[Tensor]:
    """Yield whether each token of an answer is the likeliest. If all are, greedy decoding gives exactly that answer."""
    inputs = [probe.prompt + probe.answer[:-1] for probe in probes]
    for probe, logits in zip(probes, _logits(pool, state, inputs), strict=True):
        yield logits[-len(probe.answer) :].argmax(1) == torch.tensor(probe.answer)


def _logits(pool: DocumentPool, state: State, inputs: list[list[int]]) -> Iterator[Tensor]:
    """Yield [token, vocabulary] for each input. Each follows the state, and sees none of the others."""
    if not inputs:
        return
    blocks_each = 1 + blocks_for(max(map(len, inputs)))
    at_once = len(pool.spare) // blocks_each
    for first in range(0, len(inputs), at_once):
        batch = inputs[first : first + at_once]
        spans = [_span(pool, state, pool.spare[number * blocks_each :], len(each)) for number, each in enumerate(batch)]
        parts: list[Tensor] = []
        scored = ScoredRows([len(each) for each in batch], lambda _span, _row, logits: parts.append(logits))  # noqa: B023
        pool.model.forward([token for each in batch for token in each], spans, pool.store.layers, [], scored=scored)
        yield from torch.cat(parts).split(list(scored.counts))


def _span(pool: DocumentPool, state: State, own: range, tokens: int) -> Span:
    """Return a span that shares the state's full blocks, and starts its own with a copy of a partial one."""
    full, partial_tokens = divmod(state.exact_tokens, BLOCK_TOKENS)
    if partial_tokens:
        pool.store.copy_block(state.exact_blocks[full], own[0])
    blocks = [*state.exact_blocks[:full], *own[: blocks_for(partial_tokens + tokens)]]
    return Span(blocks, state.exact_tokens, state.exact_tokens + tokens, prefix=state.prefix)


def _step_times(pool: DocumentPool, states: Sequence[State]) -> list[float]:
    """Return the median time of a decode step's forward pass on each state. The states take turns."""
    spans = [_span(pool, state, pool.spare[number:], 1) for number, state in enumerate(states)]
    steps = [partial(pool.model.forward, [1], [span], pool.store.layers, [0]) for span in spans]
    rounds = [[best_s(step, tries=1) for step in steps] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def _restore_s(pool: DocumentPool, state: State) -> float:
    """Time the copy of a state's blocks from host memory into the pool, and the indexing of its segments."""
    contents = {block: pool.store.read_block(block) for block in state.blocks}

    def restore() -> None:
        for block, content in contents.items():
            pool.store.write_block(block, content)
        if state.segments:
            pool.layout.prefix(state.blocks, state.segments)

    return best_s(restore, ROUNDS)
