"""Estimates of a worker's load, read from its scheduler's sequences: for restores, and for the gateways' routers."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.admission import awaits_prefix
from kvrelay.engine.restore_types import ReceiverLoad
from kvrelay.engine.sequence import COMPUTES, DECODES, Precedence, Sequence, State
from kvrelay.engine.stage_restore import StageRestoreState
from kvrelay.routing.costs import ComputeCosts
from kvrelay.routing.prefixes import PromptSet
from kvrelay.routing.views import WorkerLoad


class RunningStep(NamedTuple):
    began_at: float
    predicted_s: float
    queued_s: float | None = None
    """The predicted time of the step that is queued behind this one, if there is one."""


def prefill_left_s(sequence: Sequence, costs: ComputeCosts, start: int) -> float:
    """Return the time to compute a sequence's prompt from slot `start`, including any segments that it lacks."""
    end = sequence.tokens.length
    compaction_s = costs.compaction_s(sequence.job.segments, start, end)
    return costs.prefill_s(start, end) + max(0.0, compaction_s - sequence.compacted * costs.token_s)


def wait_s(
    sequence: Sequence, admitted: list[Sequence], costs: ComputeCosts, step: RunningStep | None, now: float
) -> float:
    """Return how long it is until a step could take up this sequence's work. The prefills ahead of it go first."""
    prefilling = State.PREFILLING
    in_line = [other for other in admitted if other.state is prefilling or other.job.stage or other is sequence]
    in_line.sort(key=attrgetter("precedence"))
    running_s = now - step.began_at if step else 0.0
    prefills_s = 0.0
    for other in in_line[: in_line.index(sequence)]:
        prefills_s += _stage_s(other, costs) if other.job.stage else prefill_left_s(other, costs, other.computed)
        prefills_s -= running_s if other.scheduled else 0.0
    return max(prefills_s, step.predicted_s + (step.queued_s or 0.0) - running_s if step else 0.0, 0.0)


def receiver_load(
    receiver: Sequence,
    admitted: list[Sequence],
    waiting: Iterable[Sequence],
    costs: ComputeCosts,
    step: RunningStep | None,
    now: float,
) -> ReceiverLoad:
    """Every stream waits for whatever a restore computes, and so do the prompts behind it."""
    states = list(map(attrgetter("state"), admitted))
    streams = states.count(State.DECODING)
    # With no prefill under way, waiting prompts wait for blocks, which they get sooner if the restore ends sooner.
    if State.PREFILLING not in states:
        return ReceiverLoad(costs, wait_s(receiver, [receiver], costs, step, now), streams, streams)
    behind = [other for other in admitted[admitted.index(receiver) + 1 :] if other.state is State.PREFILLING]
    behind += (other for other in waiting if other.purpose in COMPUTES and not awaits_prefix(other))
    prompts = sum(1 for other in behind if receiver.job.background or not other.job.background)
    return ReceiverLoad(costs, wait_s(receiver, admitted, costs, step, now), streams, streams + prompts)


def worker_load(
    sequences: list[Sequence], slots: int, costs: ComputeCosts, idle_s: float, is_own: Callable[[str], bool]
) -> WorkerLoad:
    """`is_own` tells the ids of the gateway's own jobs, which it counts itself from the moment that it places them."""
    others = [sequence for sequence in sequences if not is_own(sequence.job.id)]
    streams = [sequence for sequence in others if _will_decode(sequence)]
    prompts = [sequence for sequence in others if sequence.has_prompt_left and sequence.precedence is Precedence.NORMAL]
    held = PromptSet()
    for sequence in others:
        held.add(sequence.tokens.keys)
    return WorkerLoad(
        slots=slots,
        first_end_steps=min((_steps_left(s) for s in sequences if s.state is not State.WAITING), default=0),
        idle_s=idle_s,
        other_jobs=len(others),
        other_tokens=sum(sequence.tokens.length for sequence in others),
        other_shared_tokens=held.shared_blocks * BLOCK_TOKENS,
        other_streams=len(streams),
        other_context_tokens=sum(sequence.tokens.length for sequence in streams),
        other_backlog_s=sum(prefill_left_s(s, costs, max(s.computed, s.stats.cached)) for s in prompts)
        + sum(_stage_s(sequence, costs) for sequence in others),
        other_behind_window_tokens=sum(costs.sparsity.behind_window(stream.tokens.length) for stream in streams),
    )


def _stage_s(sequence: Sequence, costs: ComputeCosts) -> float:
    return sequence.restore.left_s(costs) if isinstance(sequence.restore, StageRestoreState) else 0.0


def _will_decode(sequence: Sequence) -> bool:
    return sequence.purpose in DECODES and sequence.job.tokens_left > 1


def _steps_left(sequence: Sequence) -> int:
    """An answer that may stop early is expected to go on for as long again as it has run."""
    if not _will_decode(sequence):
        return 0
    generated = sequence.tokens.length - sequence.allocation.prompt_length
    allowed = sequence.job.tokens_left - generated
    return min(allowed, generated) if sequence.job.sampling.stop_tokens else allowed
