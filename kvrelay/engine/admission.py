"""The admission rule: which waiting sequences get blocks now. The server and the planner's simulator both run it."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from kvrelay.cache.groups import LayerGroup
from kvrelay.cache.keys import shared_blocks
from kvrelay.cache.manager import KVCacheManager
from kvrelay.engine.progressive_restore import ResidualRestoreState
from kvrelay.engine.queue import WaitingQueue
from kvrelay.engine.sequence import COMPUTES, DECODES, Precedence, Purpose, Sequence, SharedPrefix, State
from kvrelay.routing.chunks import PREFETCHED


class Admit(NamedTuple):
    """Give a sequence its blocks, of which the first are the cached ones that `hit` names."""

    sequence: Sequence
    hit: list[bytes]
    start: int
    """The sequence has this many blocks filled once a tier has supplied what it can."""


class AwaitPrefix(NamedTuple):
    """Leave a sequence in the queue until another has filled a prefix that they share."""

    sequence: Sequence
    prefix: SharedPrefix


class Blocked(NamedTuple):
    """This sequence is next and does not fit, so those behind it wait too."""

    sequence: Sequence


def decide_admissions(
    waiting: WaitingQueue, admitted: list[Sequence], cache: KVCacheManager, chunk_tokens: int, max_sequences: int
) -> Iterator[Admit | AwaitPrefix | Blocked]:
    """Go through the queue in order. The caller must carry out each decision before it asks for the next."""
    prefilling = State.PREFILLING
    prefills = [sequence for sequence in admitted if sequence.state is prefilling]
    busy_from = _first_busy_precedence(prefills, chunk_tokens)
    skipped: list[Sequence] = []
    has_priorities = waiting.has_priorities
    delayed_tenants: set[str] = set()
    for place, sequence in enumerate(list(waiting)):
        if sequence.awaited and awaits_prefix(sequence):
            continue
        # A prompt takes no blocks until its prefill can start, since more of it may be cached by then.
        # The exception is a prompt near the front that can load from a tier while it waits.
        must_wait = sequence.precedence >= busy_from and sequence.purpose in COMPUTES
        if must_wait and has_priorities:
            # A prompt may pass prefills that it outranks, but never while another tenant's prompt waits before it.
            is_first = delayed_tenants <= {sequence.job.tenant}
            must_wait = not (is_first and _can_pass(sequence, prefills, chunk_tokens))
            if must_wait:
                delayed_tenants.add(sequence.job.tenant)
        may_load = cache.tiers and not (must_wait and place >= PREFETCHED)
        stored = _blocks_in_tiers(sequence, cache) if may_load else 0
        if must_wait and not stored:
            skipped.append(sequence)
            continue
        hit = cache.prefix_hit(sequence.allocation)
        if must_wait and stored <= len(hit):
            continue
        if prefix := _prefix_to_await(sequence, len(hit), admitted, cache):
            yield AwaitPrefix(sequence, prefix)
            continue

        start, watermark = max(len(hit), stored), partial(_watermark, sequence, must_wait, admitted, skipped, cache)
        if (
            len(admitted) < max_sequences
            and cache.fits(sequence.allocation, hit, start, watermark)
            and not _exceeds_background_share(sequence, len(hit), admitted, cache)
        ):
            yield Admit(sequence, hit, start)
            if sequence.state is prefilling:
                prefills.append(sequence)
                busy_from = _first_busy_precedence(prefills, chunk_tokens)
        elif not must_wait:
            yield Blocked(sequence)
            return


def preemption_order(admitted: list[Sequence]) -> Iterator[Sequence]:
    """Yield the sequences that may be preempted: background jobs first, and the youngest of each kind first.

    A job counts as younger than any that outranks it, because `admitted` is kept in that order.
    Blocks that a peer reads or writes cannot be taken back, so offers and reservations are never preempted.
    """
    return (sequence for sequence in reversed(admitted) if sequence.purpose is Purpose.GENERATE)


def awaits_prefix(sequence: Sequence) -> bool:
    return sequence.awaited is not None and _is_filling(*sequence.awaited)


def awaits_prefill_worker(sequence: Sequence) -> bool:
    """Return whether this is a hand-off's reservation, whose prefill worker has yet to offer the KV cache."""
    return sequence.purpose is Purpose.RECEIVE and sequence.restore is None and sequence.job.tokens_left > 1


def _first_busy_precedence(prefills: list[Sequence], chunk_tokens: int) -> int:
    """Return the first precedence at which a newcomer would have a whole chunk of other prompts ahead of it."""
    tokens_ahead = 0
    for prefill in sorted(prefills, key=attrgetter("precedence")):
        tokens_ahead += prefill.work_left
        if tokens_ahead >= chunk_tokens:
            return prefill.precedence
    return Precedence.BACKGROUND + 1


def _can_pass(newcomer: Sequence, prefills: list[Sequence], chunk_tokens: int) -> bool:
    """Return whether a prompt could start now if the prefills of its tenant's last priority gave way.

    Only one priority gives way, or a tenant could have any number of prefills ahead of the next tenant's prompt.
    """
    outranked = [prefill for prefill in prefills if newcomer.job.outranks(prefill.job)]
    if not outranked:
        return False
    last = max(prefill.job.priority for prefill in outranked)
    giving_way = {prefill for prefill in outranked if prefill.job.priority == last}
    ahead = [prefill for prefill in prefills if prefill not in giving_way]
    return newcomer.precedence < _first_busy_precedence(ahead, chunk_tokens)


def _blocks_in_tiers(sequence: Sequence, cache: KVCacheManager) -> int:
    has_other_source = sequence.purpose is Purpose.RECEIVE
    must_compute = sequence.job.restore_method == "recompute" or sequence.allocation.hidden_need == "required"
    return 0 if has_other_source or must_compute else max(cache.tier_hits(sequence.allocation).values())


def _watermark(
    newcomer: Sequence,
    must_wait: bool,
    admitted: list[Sequence],
    skipped: list[Sequence],
    cache: KVCacheManager,
    group: LayerGroup,
) -> int:
    """Return how many of a group's blocks a newcomer must leave available for the sequences ahead of it."""
    half_pool = group.pool.size // 2
    growing = [other for other in admitted if other.purpose in DECODES]
    if must_wait:
        return max(len(growing), half_pool)
    if newcomer.purpose is not Purpose.RECEIVE:
        return len(growing)
    # A reservation cannot be preempted, so it leaves room for the prompts that the queue has skipped.
    lacking = [cache.blocks_for(other.tokens.length - other.stats.cached) for other in skipped]
    skipped_blocks = sum(map(group.prompt_blocks, lacking))
    if Purpose.RECEIVE not in map(attrgetter("purpose"), reversed(growing)):
        return skipped_blocks + len(growing)
    # Several reservations that wait for a busy prefill worker would squeeze the streams out.
    growth = sum([group.growth(other.allocation, other.max_blocks) for other in growing])
    return skipped_blocks + min(growth, half_pool)


def _exceeds_background_share(newcomer: Sequence, hit: int, admitted: list[Sequence], cache: KVCacheManager) -> bool:
    """Background reservations cannot be preempted, so together they get half of each pool."""
    if not (newcomer.job.background and newcomer.purpose is Purpose.RECEIVE):
        return False
    others = [other.allocation for other in admitted if other.job.background and other.purpose is Purpose.RECEIVE]
    if not others:
        return False
    unshared = [len(other.tables["kv"].blocks) - other.tables["kv"].sealed for other in others]
    unshared.append(cache.blocks_for(newcomer.tokens.length) - hit)
    if sum(unshared) > cache.pool.size // 2:
        return True
    if (windows := cache.windows) and sum(min(n, windows.stream_blocks) for n in unshared) > windows.pool.size // 2:
        return True
    slots = sum(cache.rule.has_snapshot(other.prompt_length) for other in [*others, newcomer.allocation])
    return cache.recurrent is not None and slots > 1 and slots >= cache.recurrent.pool.size // 2


def _prefix_to_await(
    waiter: Sequence, hit_blocks: int, admitted: Iterable[Sequence], cache: KVCacheManager
) -> SharedPrefix | None:
    """Find an admitted sequence that is about to have more of the waiter's prefix than the pool has."""
    keys = cache.reusable_keys(waiter.allocation)
    if hit_blocks >= len(keys):
        return None
    decoding = State.DECODING
    for owner in [sequence for sequence in admitted if sequence.state is not decoding]:
        if owner.tokens.keys[hit_blocks : hit_blocks + 1] != [keys[hit_blocks]]:
            continue
        shared = shared_blocks(keys, owner.tokens.keys)
        # An owner that is past the hit can still take a snapshot where the shared prefix ends.
        needed = shared if cache.rule.has_snapshot(shared * cache.block_tokens) else hit_blocks + 1
        if not (_is_filling(owner, needed * cache.block_tokens) and _may_await(waiter, owner)):
            continue
        if owner.state is State.PREFILLING or _is_restore_worth_awaiting(owner, hit_blocks, shared, cache):
            return SharedPrefix(owner, shared * cache.block_tokens)
    return None


def _is_restore_worth_awaiting(owner: Sequence, hit_blocks: int, shared: int, cache: KVCacheManager) -> bool:
    """A restore seals no block until it ends, so most of it must be shared. It must also bring a usable end state."""
    table, length = owner.allocation.tables["kv"], owner.tokens.length
    if shared - hit_blocks < (len(table.blocks) - table.sealed) // 2:
        return False
    # A hand-off brings the whole prompt, and a prefix copy all but its last token.
    restored = owner.restore.end if owner.restore else length if awaits_prefill_worker(owner) else length - 1
    return cache.rule.restores_end_state(min(shared, restored // cache.block_tokens), restored, length)


def _is_filling(sequence: Sequence, tokens: int) -> bool:
    """Return whether a sequence is on its way to putting this many tokens in the prefix cache."""
    if sequence.computed >= tokens or not sequence.allocation.shareable:
        return False
    if sequence.state is State.HOLDING:
        return sequence.purpose is Purpose.RECEIVE or sequence.restore is not None
    return sequence.state is State.PREFILLING


def _may_await(waiter: Sequence, owner: Sequence) -> bool:
    # A residual may be slow to come, so only a job that asked for one waits for it.
    awaits_residual = isinstance(owner.restore, ResidualRestoreState) and waiter.job.codec == "progressive"
    if (owner.job.background and not waiter.job.background) or not (owner.job.codec == "exact" or awaits_residual):
        return False
    if waiter.job.outranks(owner.job):
        return False
    # A reservation with no source yet waits for another worker, which could in turn be waiting for this one.
    has_no_source = owner.purpose is Purpose.RECEIVE and owner.restore is None
    return not has_no_source or waiter.purpose is Purpose.RECEIVE
