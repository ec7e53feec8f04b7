"""Decides what of a sequence goes to the host and disk tiers, and pins it until it has been copied."""

from typing import NamedTuple

from kvrelay.cache.groups import Allocation
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.pool import BlockTable
from kvrelay.cache.resume import EndForm


class PinnedState(NamedTuple):
    """A part of a prefix's end state: the windowed layers of the sequence's block number `block`, or its snapshot."""

    form: EndForm
    block: int
    pin: BlockTable


class OffloadPins(NamedTuple):
    first: int
    """The blocks before this one were offloaded earlier."""
    blocks: BlockTable
    end_states: list[PinnedState]


def is_offloaded(cache: KVCacheManager, allocation: Allocation) -> bool:
    """A worker offloads only what it computes, with its prefix. KV cache from a peer is in that peer's tiers."""
    return bool(cache.tiers) and allocation.shareable and allocation.access != "receive"


def pin_for_offload(cache: KVCacheManager, allocation: Allocation, is_ending: bool) -> OffloadPins | None:
    """Pin the sealed blocks, and the end states of new reuse points, if any of these are not yet offloaded."""
    if not is_offloaded(cache, allocation):
        return None
    first, table = allocation.offloaded_blocks, allocation.tables["kv"]
    if is_ending:
        cache.expect_reuse(allocation, table.sealed * cache.block_tokens)
    end_states = _pin_end_states(cache, allocation) if allocation.reuse_points else []
    if not (table.sealed > first or end_states):
        return None
    allocation.offloaded_blocks = table.sealed
    return OffloadPins(first, cache.pool.pin(table.blocks[: table.sealed]), end_states)


def _pin_end_states(cache: KVCacheManager, allocation: Allocation) -> list[PinnedState]:
    keys, sealed = allocation.tokens.keys, allocation.tables["kv"].sealed * cache.block_tokens
    reached = {point for point in allocation.reuse_points - allocation.offloaded_points if point <= sealed}
    allocation.offloaded_points |= reached
    parts: dict[tuple[EndForm, int], None] = {}
    for point in sorted(reached):
        end_state = cache.rule.end_state(point // cache.block_tokens)
        if all(keys[block] in cache.groups[form].pool for form, block in end_state):
            parts |= dict.fromkeys(end_state)
    return [PinnedState(form, block, cache.groups[form].pool.allocate([keys[block]], 1)) for form, block in parts]
