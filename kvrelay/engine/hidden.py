"""Hidden states of prompts, kept so that peers can be sent them in place of keys and values.

They exist only while a layer runs, so they are saved then or never. They have a pool of their own under the
same keys, and keeping them is always optional: a sequence that finds no room goes without.
"""

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.cache.pool import BlockPool
from kvrelay.engine.sequence import Purpose, Sequence, Work
from kvrelay.models.model import Model


class HiddenCache:
    """It covers as many tokens as the pool of keys and values does, in no more bytes.

    Only a worker's first rank has one. It covers that rank's share of the tokens, so the ranks stay near one size.
    """

    def __init__(self, model: Model, kv: PageStore, kv_blocks: int) -> None:
        token_bytes = sum(state.bytes_per_token for state in model.hidden_states)
        self.smaller = 0 < token_bytes < kv.whole_bytes_per_token
        blocks = kv_blocks * kv.bytes_per_token // max(token_bytes, kv.whole_bytes_per_token, 1)
        self.pool = BlockPool(blocks if token_bytes else 0)
        # Larger ones are kept only for a request that asks for them, and take no memory until one does.
        self.store = (
            model.new_store(model.hidden_states, self.pool.size)
            if self.smaller
            else PageStore(model.hidden_states, self.pool.size, torch.device("cpu"), touch=False)
        )
        self._device = kv.device

    def usable_keys(self, sequence: Sequence) -> list[bytes]:
        """The prefix that it may reuse. An offer that must have hidden states computes those that were not kept."""
        keys = sequence.reusable_keys()
        insists = sequence.purpose is Purpose.OFFER and sequence.job.restore_method == "hidden"
        return keys[: len(self.pool.find(keys))] if insists and len(keys) < self.pool.size else keys

    def attach(self, sequence: Sequence) -> None:
        """Give a newly admitted sequence what is kept of its prefix, and room for the rest if that joins on."""
        if sequence.purpose is Purpose.RECEIVE or not (self.smaller or sequence.job.restore_method == "hidden"):
            return
        keys = sequence.reusable_keys()[: sequence.lease.sealed]
        end = len(self.pool.find(keys)) * BLOCK_TOKENS
        if end == sequence.computed and sequence.purpose is not Purpose.LEND:
            end = len(sequence.job.prompt)
        if lease := self.pool.lease(keys, blocks_for(end)):
            sequence.hidden_lease, sequence.hidden_end = lease, end

    def seal(self, sequence: Sequence) -> None:
        lease, full = sequence.hidden_lease, min(sequence.computed, sequence.hidden_end) // BLOCK_TOKENS
        if full > lease.sealed:
            self.pool.seal(lease, sequence.keys.keys(sequence.tokens, lease.sealed, full))

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.hidden_lease)
        sequence.hidden_end = 0

    def places(self, step: list[Work]) -> tuple[Tensor, Tensor] | None:
        """The rows of this step to keep, and their slots."""
        rows, slots, row = [], [], 0
        for work in step:
            blocks = work.sequence.hidden_lease.blocks
            for position in range(work.start, min(work.end, work.sequence.hidden_end)):
                rows.append(row + position - work.start)
                slots.append(blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS)
            row += work.end - work.start
        if not rows:
            return None
        return torch.tensor(rows, device=self._device), torch.tensor(slots, device=self.store.device)

    def keep(self, layer: int, hidden: Tensor, rows: Tensor, slots: Tensor) -> None:
        if layer:
            self.store.layers[layer - 1].flatten(0, 3).index_copy_(0, slots, hidden[rows].to(self.store.device))
