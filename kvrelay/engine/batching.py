"""The batching rule: a token for every stream, and a budget of tokens that prefills, restores and compaction share."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.offload_pins import is_offloaded
from kvrelay.cache.recipe import TAIL_TOKENS
from kvrelay.cache.segments import segments_after
from kvrelay.engine.restore_types import RestoreWork
from kvrelay.engine.sequence import RUNNING, Purpose, Sequence, State
from kvrelay.engine.stage_restore import StageRestoreState
from kvrelay.engine.step import CompactionChunk, Projection, SamplerSetup, ScheduledSequence, Scoring, StageChunk
from kvrelay.routing.chunks import chunk_within, streams_go_first, tenant_allowance_s
from kvrelay.routing.costs import ComputeCosts


def plan_batch(
    ready: list[Sequence],
    admitted: list[Sequence],
    cache: KVCacheManager,
    costs: ComputeCosts,
    tpot_s: float | None,
    now: float,
) -> Iterator[tuple[Sequence, ScheduledSequence]]:
    """Yield what the next step does for each sequence. `ready` are the admitted ones that can be given work."""
    skipping = _over_allowance(ready, costs)
    in_line = []
    for sequence in ready:
        if sequence.has_sampler or sequence.state is State.DECODING:
            if sequence in skipping:
                continue
            in_flight = sequence.scheduled
            start = in_flight.end if in_flight else sequence.computed
            if sequence.has_sampler and not cache.tiers:  # Nearly every token takes this branch, so it is kept short.
                tokens = () if in_flight else sequence.tokens.slice(start, start + 1)
                job, blocks = sequence.job, sequence.stream_blocks
                yield sequence, ScheduledSequence(job.id, start, start + 1, tokens, blocks, True, None, job.adapter)
            else:
                yield sequence, _schedule_tokens(sequence, start + 1, cache)
        elif sequence.has_work:
            in_line.append(sequence)
    if not in_line:
        return

    in_line.sort(key=attrgetter("precedence"))
    first_prompt = next((sequence for sequence in in_line if sequence.state is State.PREFILLING), None)
    budget = _token_budget(admitted, first_prompt, costs, tpot_s)
    # When a step finishes a prefill, no partial chunks are added after it, which protects that request's TTFT.
    finishes_prefill = False
    for sequence in in_line:
        if sequence.restore:
            room = 0 if finishes_prefill else _restore_room(sequence, budget, cache)
            if work := sequence.restore.take_work(room, now):
                budget -= len(work.recompute)
                yield sequence, _schedule_restore(sequence, work, cache)
            continue
        if sequence.is_compacting:
            if budget > 0 and not finishes_prefill and sequence is _next_to_compact(admitted):
                yield sequence, _schedule_compaction(sequence, budget)
                budget = 0
            continue
        end = _chunk_end(sequence, budget, cache)
        is_last_chunk = end == sequence.tokens.length
        if sequence not in skipping and (is_last_chunk or (end > sequence.next_position and not finishes_prefill)):
            budget -= end - sequence.next_position
            finishes_prefill |= is_last_chunk
            yield sequence, _schedule_tokens(sequence, end, cache)


def _next_to_compact(admitted: list[Sequence]) -> Sequence | None:
    """Only one sequence compacts at a time, because a segment that is under way holds memory outside the pool."""
    compacting = [sequence for sequence in admitted if sequence.state is State.PREFILLING and sequence.is_compacting]
    if any(sequence.scheduled for sequence in compacting):
        return None
    # Taking over loses the work on a segment, so only a live request does so, from a background job.
    return min(compacting, key=lambda sequence: (sequence.job.background, not sequence.compacted, sequence.precedence))


def _token_budget(admitted: list[Sequence], prompt: Sequence | None, costs: ComputeCosts, tpot_s: float | None) -> int:
    """Return the tokens that prefills and restores may add to the next step. `prompt` is the first prefill in line."""
    decoding = State.DECODING
    streams = [sequence for sequence in admitted if sequence.state is decoding]
    context = sum(map(costs.sparsity.context, map(attrgetter("computed"), streams)))
    # A prompt waits only for streams that are older, so that newcomers cannot hold it up for ever.
    if streams and prompt and admitted.index(streams[-1]) < admitted.index(prompt):
        steps_left = max([stream.max_length - stream.computed for stream in streams])
        remaining = range(prompt.next_position, prompt.next_position + prompt.work_left)
        if streams_go_first(costs, len(streams), context, steps_left, remaining):
            return 0
    stages = [s.restore.computed for s in admitted if isinstance(s.restore, StageRestoreState)]
    return chunk_within(tpot_s, costs, len(streams), context, max([prompt.next_position if prompt else 0, *stages]))


def _chunk_end(prompt: Sequence, budget: int, cache: KVCacheManager) -> int:
    """Return where a prompt's next chunk ends: at the budget, or sooner where its blocks end or a snapshot is due."""
    start, allocation = prompt.next_position, prompt.allocation
    end = min(prompt.tokens.length, start + budget, cache.room_end(allocation, start))
    return min([end, *(point for point in allocation.reuse_points if point > start and cache.rule.has_snapshot(point))])


def _restore_room(sequence: Sequence, budget: int, cache: KVCacheManager) -> int:
    """Return the tokens that a restore may recompute. Behind its last window, only its front has window blocks."""
    assert sequence.restore
    front = sequence.restore.front
    return budget if front is None else min(budget, cache.room_end(sequence.allocation, front) - front)


def _over_allowance(ready: list[Sequence], costs: ComputeCosts) -> set[Sequence]:
    """Return the sequences that skip the next step, so that their tenant does not stall another tenant's streams.

    The sequences that were stepped longest ago go first, so all of a tenant's sequences advance at one pace.
    """
    if len({sequence.job.tenant for sequence in ready}) < 2:
        return set()
    running = [sequence for sequence in ready if sequence.state in RUNNING]
    streaming = {sequence.job.tenant for sequence in running if sequence.state is State.DECODING}
    in_the_way = [sequence for sequence in running if streaming - {sequence.job.tenant}]
    spent_s: defaultdict[str, float] = defaultdict(float)
    skipping = set()
    for sequence in sorted(in_the_way, key=attrgetter("last_step")):
        if spent_s[sequence.job.tenant] >= tenant_allowance_s(costs):
            skipping.add(sequence)
        spent_s[sequence.job.tenant] += costs.row_s(sequence.computed)
    return skipping


def _schedule_tokens(sequence: Sequence, end: int, cache: KVCacheManager) -> ScheduledSequence:
    job, allocation, start = sequence.job, sequence.allocation, sequence.next_position
    samples = end >= sequence.tokens.length
    setup = None
    if samples and not sequence.has_sampler:
        history = sequence.tokens_from(0) if job.sampling.needs_history else ()
        setup = SamplerSetup(job.sampling, job.prompt_tokens - job.answered, history)
    return ScheduledSequence(
        job=job.id,
        start=start,
        end=end,
        tokens=sequence.tokens.slice(start, end),
        blocks=sequence.block_ids,
        adapter=job.adapter,
        samples=samples,
        sampler_setup=setup,
        copies_before=() if sequence.scheduled else cache.copies_before_step(allocation),
        hidden_end=allocation.hidden_end,
        offloads=_captures_hidden(sequence, end, cache),
        signals_layers=sequence.purpose is Purpose.OFFER,
        scoring=_scoring(sequence, start, end),
        reports_losses=bool(setup and job.recipe and job.reports_progress),
    )


def _captures_hidden(sequence: Sequence, end: int, cache: KVCacheManager) -> bool:
    """Hidden states cover every layer, so the tiers do not want them once a window has begun to slide."""
    allocation = sequence.allocation
    has_slid = cache.rule.first_kept_block(max(end, allocation.prompt_length)) > 0
    return is_offloaded(cache, allocation) and not (sequence.job.recipe or has_slid)


def _schedule_compaction(sequence: Sequence, budget: int) -> ScheduledSequence:
    recipe, slot, done = sequence.job.recipe, sequence.computed, sequence.compacted
    assert recipe
    index, segment, _ = next(segments_after(recipe.segments, slot))
    following = sequence.tokens.slice(recipe.slots, recipe.slots + TAIL_TOKENS)
    chunk = CompactionChunk(recipe, index, done, min(done + budget, segment.work), following)
    return ScheduledSequence(
        sequence.job.id, slot, slot, (), sequence.block_ids, adapter=sequence.job.adapter, compaction=chunk
    )


def _scoring(sequence: Sequence, start: int, end: int) -> Scoring | None:
    """Return the prompt tokens that these positions predict, unless all of them have been scored."""
    first_unscored, top_logprobs = sequence.allocation.first_unscored, sequence.job.prompt_logprobs
    end = min(end, sequence.allocation.prompt_length - 1)
    if first_unscored is None or top_logprobs is None or end <= max(start, first_unscored):
        return None
    return Scoring(sequence.tokens.slice(start + 1, end + 1), top_logprobs)


def _schedule_restore(sequence: Sequence, work: RestoreWork, cache: KVCacheManager) -> ScheduledSequence:
    tokens, start, end = sequence.tokens, work.recompute.start, work.recompute.stop
    if layers := work.layers:
        chunk = StageChunk(start, end, tokens.slice(start, end), layers.start, layers.stop, work.share)
        return ScheduledSequence(
            sequence.job.id, 0, 0, (), sequence.block_ids, adapter=sequence.job.adapter, stage=chunk
        )
    return ScheduledSequence(
        job=sequence.job.id,
        start=start,
        end=end,
        tokens=tokens.slice(start, end),
        blocks=sequence.block_ids,
        adapter=sequence.job.adapter,
        projections=tuple(
            Projection(run.start, run.stop, tokens.slice(run.start, run.stop)) for run in work.projections
        ),
        offloads=_captures_hidden(sequence, end, cache),
    )
