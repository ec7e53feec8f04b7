"""Cuts a prompt's layers into stages for several workers, and predicts how long that pipeline takes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvrelay.routing.views import ClusterView, WorkerView

MAX_STAGES = 8
SETUP_S = 0.01
"""Each stage is reserved, linked and freed by messages of its own, which take about this long."""


class Stage(NamedTuple):
    worker: str
    layers: range
    compute_s: float


class Pipeline(NamedTuple):
    """A prefill of the first `tokens` tokens. The last stage's worker ends with their whole KV cache."""

    stages: tuple[Stage, ...]
    tokens: int
    seconds: float


def plan_pipeline(
    workers: Sequence[WorkerView], alone_s: Sequence[float], start: int, tokens: int, cluster: ClusterView
) -> Pipeline | None:
    """Give each worker, in order, layers in proportion to its speed. Return None if one would get no layer.

    `alone_s` is each worker's time for all layers. The last worker lacks the tokens from `start` on.
    """
    sizes, speeds = cluster.sizes, [1 / seconds for seconds in alone_s]
    cuts = [round(sizes.layers * speed / sum(speeds)) for speed in accumulate(speeds, initial=0.0)]
    stages = [
        Stage(worker.id, range(first, end), seconds * (end - first) / sizes.layers)
        for worker, seconds, (first, end) in zip(workers, alone_s, pairwise(cuts), strict=True)
    ]
    if not all(stage.layers for stage in stages):
        return None
    busy_s, waits_s = [stages[0].compute_s], 0.0
    for source, receiver in pairwise(stages):
        link = cluster.link(source.worker, receiver.worker)
        size = sizes.state_bytes(start, tokens) * source.layers.stop / sizes.layers
        size += (tokens - start) * sizes.hidden_layer
        busy_s += [size * link.costs.byte_s, receiver.compute_s + size * link.costs.receiving_byte_s]
        waits_s += link.backlog_s + link.costs.message_s + SETUP_S
    # The slowest stage or link is busy throughout. Each of the others adds its time for one chunk.
    chunks = max(1.0, (tokens - start) / max(worker.compute.chunk_tokens for worker in workers))
    return Pipeline(tuple(stages), tokens, waits_s + max(busy_s) + (sum(busy_s) - max(busy_s)) / chunks)
