"""Describes an engine's slots, blocks and queue to a gateway's router."""

from collections.abc import Callable

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose, Sequence
from kvrelay.routing.prefixes import PromptSet
from kvrelay.routing.views import WorkerLoad


def measure_load(engine: Engine, is_own: Callable[[str], bool]) -> WorkerLoad:
    """`is_own` tells the ids of the gateway's own jobs, which it counts itself from the moment that it places them."""
    batcher = engine.batcher
    others = [sequence for sequence in batcher.admitted + batcher.waiting if not is_own(sequence.job.id)]
    streams = [sequence for sequence in others if _will_decode(sequence)]
    prompts = [sequence for sequence in others if sequence.has_prompt_left and not sequence.rank]
    held = PromptSet()
    for sequence in others:
        held.add(sequence.whole_keys())
    return WorkerLoad(
        slots=batcher.slots,
        first_end_steps=min(map(_steps_left, batcher.admitted), default=0),
        idle_s=engine.idle_s,
        other_jobs=len(others),
        other_tokens=sum(len(sequence.tokens) for sequence in others),
        other_shared_tokens=held.shared_blocks * BLOCK_TOKENS,
        other_streams=len(streams),
        other_context_tokens=sum(len(sequence.tokens) for sequence in streams),
        other_backlog_s=sum(engine.costs.prefill_s(max(s.computed, s.cached), len(s.tokens)) for s in prompts),
    )


def _will_decode(sequence: Sequence) -> bool:
    return sequence.purpose in (Purpose.GENERATE, Purpose.RECEIVE) and sequence.job.tokens_left > 1


def _steps_left(sequence: Sequence) -> int:
    """An answer that may stop early is expected to go on for as long again as it has run."""
    if not _will_decode(sequence):
        return 0
    generated = len(sequence.tokens) - len(sequence.job.prompt)
    allowed = sequence.job.tokens_left - generated
    return min(allowed, generated) if sequence.job.sampling.stop_tokens else allowed
