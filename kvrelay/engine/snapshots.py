"""State of a fixed size, as recurrent layers keep it.

It cannot be cut at a token, so a prefix is reusable only up to a block at whose end a snapshot was taken. Snapshots
have a pool of their own, under those blocks' keys. Each admitted sequence works in one more slot of that pool.
"""

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import PageStore
from kvrelay.cache.pool import BlockPool
from kvrelay.engine.sequence import Purpose, Sequence
from kvrelay.models.model import Model

USUAL_SLOTS, FEWEST_SLOTS = 128, 4


class Snapshots:
    """For a model that has no such state, every method leaves things as they are."""

    def __init__(self, model: Model, blocks: BlockPool, slots: int) -> None:
        self.needed = bool(model.snapshot_states)
        self.pool = BlockPool(slots * self.needed)
        self.store = model.new_store(model.snapshot_states, self.pool.size + self.needed)  # the last is scratch
        self.size_bytes = self.store.bytes_per_token * BLOCK_TOKENS
        self._blocks = blocks

    @property
    def has_room(self) -> bool:
        """For one more sequence, and the snapshot that it starts from."""
        return not self.needed or self.pool.available >= 2

    def usable_keys(self, keys: list[bytes]) -> list[bytes]:
        if not self.needed:
            return keys
        depth = len(self._blocks.find(keys))
        while depth and not self.pool.find([keys[depth - 1]]):
            depth -= 1
        return keys[:depth]

    def attach(self, sequence: Sequence) -> None:
        """Give a sequence that has just got its blocks a slot, with the state of what they already hold."""
        if not self.needed:
            return
        keys, done = sequence.reusable_keys(), sequence.lease.sealed
        start, slot = self.pool.lease(keys[:done][-1:], min(done, 1)), self.pool.lease([], 1)
        assert start and slot
        sequence.slot = slot
        for snapshot in start.blocks:
            _copy(self.store, snapshot, self.store, slot.blocks[0])
        self.pool.release(start)
        # Where it parts from earlier prompts, others are likely to, and its own end is where a next turn goes on.
        sequence.stops = {len(self._blocks.find(keys)) * BLOCK_TOKENS, len(keys) * BLOCK_TOKENS}
        sequence.stops.add(sequence.job.fork.next_block * BLOCK_TOKENS)

    def restored(self, sequence: Sequence, tokens: int) -> int:
        """How many tokens it has the state of, now that it has the blocks of so many."""
        arrived, sequence.arrived = sequence.arrived, None
        if not self.needed:
            return min(tokens, len(sequence.tokens) - 1)
        if arrived is None or tokens >= len(sequence.tokens):  # its last token must be computed, for the logits
            return sequence.computed
        _copy(arrived, 0, self.store, sequence.slot.blocks[0])
        return tokens

    def keep(self, sequence: Sequence) -> None:
        """Take a snapshot if the sequence stands where one is wanted. Of an answer's, only the latest is kept."""
        blocks, within = divmod(sequence.computed, BLOCK_TOKENS)
        prompt_tokens = len(sequence.job.prompt)
        if not self.needed or within or not blocks:
            return
        passing = sequence.computed < prompt_tokens and sequence.purpose is not Purpose.RECEIVE
        if passing and sequence.computed not in sequence.stops:
            return
        [key] = sequence.keys.keys(sequence.tokens, blocks - 1, blocks)
        if sequence.computed - BLOCK_TOKENS > prompt_tokens:
            self.pool.forget(sequence.keys.keys(sequence.tokens, blocks - 2, blocks - 1)[0])
        if lease := self.pool.lease([key], 1):
            if not lease.sealed:
                _copy(self.store, sequence.slot.blocks[0], self.store, lease.blocks[0])
                self.pool.seal(lease, [key])
            self.pool.release(lease)

    def drop_orphans(self) -> None:
        """Forget the snapshots whose blocks are gone."""
        for key in self.pool.findable_keys():
            if not self._blocks.find([key]):
                self.pool.forget(key)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.slot)


def _copy(source: PageStore, block: int, target: PageStore, slot: int) -> None:
    for old, new in zip(source.layers, target.layers, strict=True):
        new[slot].copy_(old[block])
