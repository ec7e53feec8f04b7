"""The layer group of windowed layers, which hold only the blocks that a step or a transfer can still use."""

from collections.abc import Iterable

from kvrelay.cache.capacity import front_blocks, stream_blocks
from kvrelay.cache.groups import Allocation, LayerGroup
from kvrelay.cache.pool import BlockTable
from kvrelay.cache.ranges import BlockRanges
from kvrelay.cache.resume import ResumeRule
from kvrelay.cache.warm import WarmOwner


class WindowGroup(LayerGroup):
    """A sequence's table is as long as its tokens, and names the scratch block wherever the sequence holds none.

    A prompt is admitted with the blocks of its last window, so that a peer can be told of them before they are
    written. A long prompt also gets a *front*: a window and two chunks of new blocks, which slides along with the
    prefill. Each block that the front frees pays for its next, so a prefill that cannot be preempted always goes on.

    Each block is cached under its own key. A freed block is evicted before any other, unless a reuse point needs it.
    """

    form = "window"

    def __init__(self, blocks: int, rule: ResumeRule, chunk_tokens: int) -> None:
        assert rule.window
        super().__init__(blocks, rule.block_tokens)
        self.scratch = blocks
        self.stream_blocks = stream_blocks(rule.window, rule.block_tokens)
        self.front_blocks = front_blocks(rule.window, chunk_tokens, rule.block_tokens)
        self._rule = rule

    def window_of(self, blocks: int) -> range:
        """Return the blocks that a prefix of this many needs."""
        return range(self._rule.first_window_block(blocks * self._block_tokens), blocks)

    def prompt_blocks(self, blocks: int) -> int:
        return min(blocks, self.front_blocks + self.stream_blocks)

    def growth(self, allocation: Allocation, max_blocks: int) -> int:
        return max(0, min(max_blocks, self.stream_blocks) - len(allocation.window_held))

    def fits(self, allocation: Allocation, hit: list[bytes], start: int, watermark: int) -> bool:
        """Return whether `allocate` would leave `watermark` blocks available."""
        cached = hit[self.window_of(len(hit)).start :]
        return self.pool.fits(cached, len(cached) + len(self._new_blocks(allocation, len(hit), start)) + watermark)

    def allocate(self, allocation: Allocation, hit: list[bytes], start: int) -> None:
        """`start` is the number of blocks that the sequence has once a tier has supplied what it can."""
        cached, table = self.window_of(len(hit)), allocation.tables["window"]
        table.blocks = (self.scratch,) * cached.start + self.pool.allocate(hit[cached.start :], len(cached)).blocks
        table.sealed, allocation.window_held = len(hit), BlockRanges(cached)
        for run in self._new_blocks(allocation, len(hit), start).runs:
            fitted = self.hold(allocation, run)
            assert fitted

    def hold(self, allocation: Allocation, wanted: range) -> bool:
        """Give a sequence those of these blocks that it lacks. If they do not fit, change nothing and return False."""
        missing = allocation.window_held.missing_from(wanted)
        if len(missing) > self.pool.available:
            return False
        self._add(allocation, missing)
        return True

    def grow(self, allocation: Allocation, position: int, length: int) -> bool:
        """Make room for a step at this position, and return whether that was possible. A draft may need two blocks."""
        block = position // self._block_tokens
        if not self.hold(allocation, range(block, min(block + 2, self._blocks_for(length)))):
            return False
        self._extend_front(allocation, position)
        return True

    def room_end(self, allocation: Allocation, position: int) -> int:
        """Return the position up to which a step that starts at this one has blocks to write."""
        block = position // self._block_tokens
        return next((run.stop * self._block_tokens for run in allocation.window_held.runs if block in run), position)

    def slide(self, allocation: Allocation, computed: int) -> None:
        self.free_before(allocation, self._rule.first_kept_block(computed))
        self._extend_front(allocation, computed)

    def move_front(self, allocation: Allocation, position: int, window_start: int) -> None:
        """Put the front where a restore recomputes, which may be earlier. The blocks from `window_start` on stay."""
        first = self._rule.first_window_block(position)
        end = max(first, allocation.window_retained.stop) + self.front_blocks
        self._free(allocation, range(end, window_start // self._block_tokens))
        self.free_before(allocation, first)
        self._fill(allocation, position, end)

    def free_before(self, allocation: Allocation, block: int) -> None:
        self._free(allocation, range(block))

    def share(self, owner: Allocation, allocation: Allocation, blocks: int) -> None:
        """Give a sequence the window of another's first `blocks` blocks."""
        shared, source, table = self.window_of(blocks), owner.tables["window"], allocation.tables["window"]
        table.blocks = (self.scratch,) * shared.start + self.pool.pin(source.blocks[shared.start : blocks]).blocks
        table.sealed, allocation.window_held = source.sealed, BlockRanges(shared)

    def seal(self, allocation: Allocation, computed: int) -> None:
        table, end = allocation.tables["window"], computed // self._block_tokens
        for run in allocation.window_held.within(range(table.sealed, end)):
            for index in run:
                self.pool.cache(table.blocks[index], allocation.tokens.keys[index])
        table.sealed = max(table.sealed, end)

    def keep_warm(self, keys: list[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        """A prefix needs only its last window, so earlier ones are left to expire."""
        window = self.window_of(min(marked, len(keys)))
        self.pool.keep_warm(keys[window.start :], len(window), seconds, owner, now)

    def release(self, allocation: Allocation) -> None:
        table = allocation.tables["window"]
        self.pool.release(self._table_of(table, (index for run in allocation.window_held.runs for index in run)))
        table.blocks, table.sealed, allocation.window_held, allocation.window_retained = (), 0, BlockRanges(), range(0)

    def _new_blocks(self, allocation: Allocation, hit: int, start: int) -> BlockRanges:
        new, length = BlockRanges(self.window_of(start)), allocation.tokens.length
        if allocation.access != "read":
            new.add(range(self._rule.first_kept_block(length), self._blocks_for(length)))
        if allocation.prefills:
            new.add(range(start, min(start + self.front_blocks, self._blocks_for(length))))
        new.remove(range(hit))
        return new

    def _extend_front(self, allocation: Allocation, position: int) -> None:
        if allocation.access != "read":
            self._fill(allocation, position, self._rule.first_kept_block(position) + self.front_blocks)

    def _fill(self, allocation: Allocation, position: int, end: int) -> None:
        """Give a sequence as many of its tokens' blocks from this position up to block `end` as are available."""
        end = min(end, self._blocks_for(min(allocation.tokens.length, allocation.max_length)))
        missing = allocation.window_held.missing_from(range(position // self._block_tokens, end))
        self._add(allocation, missing[: self.pool.available])

    def _add(self, allocation: Allocation, indices: list[int]) -> None:
        if not indices:
            return
        table = allocation.tables["window"]
        blocks = [*table.blocks, *[self.scratch] * (indices[-1] + 1 - len(table.blocks))]
        for index, block in zip(indices, self.pool.allocate([], len(indices)).blocks, strict=True):
            blocks[index] = block
        table.blocks = tuple(blocks)
        allocation.window_held.add(range(indices[0], indices[-1] + 1))  # It had any blocks between these already.

    def _free(self, allocation: Allocation, unwanted: range) -> None:
        table, held, retained = allocation.tables["window"], allocation.window_held, allocation.window_retained
        runs = held.within(range(unwanted.start, min(unwanted.stop, retained.start)))
        runs += held.within(range(max(unwanted.start, retained.stop), unwanted.stop))
        if not runs:
            return
        reused = BlockRanges()
        for point in allocation.reuse_points:
            end = point // self._block_tokens
            reused.add(range(self.window_of(end).start, end + 1))  # A fork copies the block after the point.
        indices = [index for run in runs for index in run]
        self.pool.release(self._table_of(table, (index for index in indices if index in reused)))
        self.pool.release(self._table_of(table, (index for index in indices if index not in reused)), evict_first=True)
        blocks = list(table.blocks)
        for run in runs:
            blocks[run.start : run.stop] = [self.scratch] * len(run)
            held.remove(run)
        table.blocks = tuple(blocks)

    def _table_of(self, table: BlockTable, indices: Iterable[int]) -> BlockTable:
        return BlockTable(tuple(table.blocks[index] for index in indices))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)
