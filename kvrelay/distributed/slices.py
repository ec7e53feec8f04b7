"""Divides a transfer between workers of any two tensor-parallel degrees, so that each byte crosses a link once."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kvrelay.transport.wire import HeadSlice


class RankSlice(NamedTuple):
    """Some KV heads that one rank fetches, located in the source rank's KV cache and in the receiving rank's."""

    source_rank: int
    in_source: HeadSlice
    in_receiver: HeadSlice


class Replicas(NamedTuple):
    """The adjacent ranks that hold the same heads, because there are more ranks than heads. They form a ring.

    Each fetches a part of a transfer's blocks from the source, and gets the other parts from the rank before it.
    """

    ranks: range

    @classmethod
    def of(cls, rank: int, degree: int, heads: int) -> "Replicas":
        size = degree // min(degree, heads)
        first = rank - rank % size
        return cls(range(first, first + size))

    def before(self, rank: int) -> int:
        return self.ranks[self.ranks.index(rank) - 1]

    def fetched_by(self, rank: int, blocks: int) -> range:
        """Return the indices of the blocks that `rank` fetches from the source. The first rank always has some."""
        index, size = self.ranks.index(rank), len(self.ranks)
        return range(-(-index * blocks // size), -(-(index + 1) * blocks // size))


def slices_for(rank: int, degree: int, source_degree: int, heads: int) -> Iterator[RankSlice]:
    """Yield the slices that `rank` fetches. They are cut so that none spans two ranks at either end."""
    shards, source_shards = min(degree, heads), min(source_degree, heads)  # Surplus ranks hold replicas.
    replicas = source_degree // source_shards
    per_shard = math.lcm(shards, source_shards) // shards
    per_source_shard = math.lcm(shards, source_shards) // source_shards
    first = rank * shards // degree * per_shard
    for index in range(per_shard):
        source_shard, offset = divmod(first + index, per_source_shard)
        source_rank = source_shard * replicas + rank % replicas
        yield RankSlice(source_rank, HeadSlice(offset, per_source_shard), HeadSlice(index, per_shard))


class Shares(NamedTuple):
    """The fractions of a transfer's bytes that cross the leader's first link, and the busier of that link's ends."""

    first_link: float
    busier_end: float


@cache
def shares(degree: int, source_degree: int, heads: int, blocks: int | None = None) -> Shares:
    """Without a number of `blocks`, the transfer is long enough for replicas to fetch equal parts."""
    blocks = blocks or degree
    slice_count = math.lcm(min(degree, heads), min(source_degree, heads))
    received, from_leader = [], []
    for rank in range(degree):
        share = len(Replicas.of(rank, degree, heads).fetched_by(rank, blocks)) / blocks / slice_count
        sources = [part.source_rank for part in slices_for(rank, degree, source_degree, heads)]
        received.append(share * len(sources))
        from_leader.append(share * sources.count(0))
    return Shares(from_leader[0], max(sum(from_leader), received[0]))
