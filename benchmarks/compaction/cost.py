"""Measures the time and the memory that compacting takes."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.compaction.records import Cost, Results, Subject
from benchmarks.compaction.states import DocumentPool, load_model
from benchmarks.machine_limits import peak_bytes
from kvrelay.timing import best_s

WARM_UP_TOKENS = 64


def measure_cost(subject: Subject, tokens: list[int], ratio: int, results: Results) -> None:
    if not any(record.ratio == ratio for record in results.of(Cost, subject)):
        # A new process has no freed memory that compacting could reuse unseen.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results.add(process.submit(_measure, subject, tokens, ratio).result())


def _measure(subject: Subject, tokens: list[int], ratio: int) -> Cost:
    model = load_model(subject.model)
    warm_up = DocumentPool(model, tokens[:WARM_UP_TOKENS])  # The first call of each kind loads its libraries.
    warm_up.whole()
    warm_up.compacted(ratio)
    pool = DocumentPool(model, tokens)
    prefill_s = best_s(pool.whole, tries=1)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak to its present size.
    before = peak_bytes(os.getpid())
    compact_s = best_s(lambda: pool.compacted(ratio), tries=1)
    whole_bytes = len(tokens) * pool.store.bytes_per_token
    return Cost(subject, ratio, prefill_s, compact_s, peak_bytes(os.getpid()) - before, whole_bytes)
