"""The tensors behind the KV cache manager's blocks. The executor and the KV connector read and write them."""

from collections.abc import Iterable
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.groups import BlockCopy
from kvrelay.cache.keys import BLOCK_TOKENS, Form, StoredForm, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.models.model import Model
from kvrelay.routing.costs import hidden_is_smaller

HiddenRows = dict[int, list[Tensor]]
"""For each block, its layers' inputs as [layer, token, hidden_size], in as many parts as it took steps."""


class CacheStorage:
    """Each of `pools` that has layers ends in a scratch block, which no sequence is ever given."""

    def __init__(self, model: Model, blocks: int, snapshot_slots: int, window_blocks: int | None = None) -> None:
        """By default, windowed layers have as many blocks as the others."""
        self.layout = model.pool_layout
        self.blocks = blocks
        self.window_blocks = (window_blocks or blocks) if model.windowed else 0
        self.snapshot_slots = snapshot_slots if model.snapshot_states else 0
        self.pools = model.new_pools(
            {
                "kv": blocks + 1,
                "window": self.window_blocks + 1 if model.windowed else 0,
                "snapshot": self.snapshot_slots + 1 if model.snapshot_states else 0,
            }
        )
        self.kv, self.windows, self.snapshots = self.pools["kv"], self.pools["window"], self.pools["snapshot"]
        self.pages = self.layout.pages(self.pools)
        self.largest_pool = max(self.kv, self.windows, key=attrgetter("bytes_per_token"))
        """This is the pool that has most of a token's KV cache."""
        self.kv_bytes = self.kv.whole_bytes_per_token + self.windows.whole_bytes_per_token
        """A token's KV cache takes this many bytes, in all layers and on all ranks."""

        # The hidden-state store covers as many tokens as the pools do, in no more bytes. Under tensor parallelism
        # only the leader has one. It covers that rank's share of the tokens, so that the ranks stay near one size.
        hidden_bytes = sum(state.bytes_per_token for state in model.hidden_states)
        self.hidden_is_smaller = hidden_is_smaller(hidden_bytes, self.kv_bytes, model.states[0].dtype.itemsize)
        pool_bytes = blocks * self.kv.bytes_per_token + self.window_blocks * self.windows.bytes_per_token
        self.hidden_blocks = pool_bytes // max(hidden_bytes, self.kv_bytes) if hidden_bytes else 0
        if self.hidden_is_smaller:
            self.hidden = model.new_store(model.hidden_states, self.hidden_blocks)
        else:  # Otherwise they are kept only for a request that asks for them, and take no memory until then.
            self.hidden = PageStore(model.hidden_states, self.hidden_blocks, torch.device("cpu"), touch=False)

        self.stores: dict[Form, PageStore] = {**self.pools, "hidden": self.hidden}

        self.received_hidden: dict[str, dict[int, PageStore]] = {}
        """The connector leaves fetched hidden states here, by job and first position, for a step to project."""
        self.stage_hidden: dict[str, PageStore] = {}
        """Each stage of a pipelined prefill has a hidden state for each token. A step replaces input with output."""
        self.captured_hidden: dict[str, HiddenRows] = {}
        """A step leaves hidden states here, by job, for the connector to offload."""
        self.captures_hidden = False
        """The connector sets this while the tiers want hidden states, and have kept up with those captured."""

    def block_bytes(self, form: StoredForm) -> int:
        """Return the size of a block in a tier."""
        token_bytes = (
            self.kv_bytes if form == "kv" else self.stores["kv" if form == "full" else form].whole_bytes_per_token
        )
        return token_bytes * BLOCK_TOKENS

    @property
    def smallest_block_bytes(self) -> int:
        return self.block_bytes("hidden" if self.hidden_is_smaller else "kv")

    def layers_in(self, form: Form, content: BlockBytes) -> BlockBytes:
        """Return one pool's part of a block that has every layer's KV cache, as a tier's `kv` block does."""
        if not self.window_blocks:
            return content
        sizes = [state.bytes_per_token * self.kv.slices * BLOCK_TOKENS for state in self.layout.states]
        layers = zip(np.split(content, np.cumsum(sizes[:-1])), self.layout.places, strict=True)
        return np.concatenate([layer for layer, place in layers if place[0] == form])

    def stage_pool(self, form: Form, stage_layers: int) -> PageStore:
        """Return a pool with only those of its layers that are among the model's first `stage_layers`, if not 0."""
        pool = self.pools[form]
        return pool.first_layers(self.layout.layers_before(form, stage_layers)) if stage_layers else pool

    def open_stage(self, job: str, tokens: int) -> None:
        """The hidden states are in host memory, because a GPU's spare memory has no room for many long prompts."""
        self.stage_hidden[job] = PageStore(self.hidden.states[:1], blocks_for(tokens), torch.device("cpu"), touch=False)

    def copy_blocks(self, copies: Iterable[BlockCopy]) -> None:
        for group, source, target in copies:
            self.stores[group].copy_block(source, target)

    def capture_hidden(self, job: str, start: int, rows: Tensor) -> None:
        """`rows` are [layer, token, hidden_size], from position `start`."""
        captured = self.captured_hidden.setdefault(job, {})
        for block in range(start // BLOCK_TOKENS, blocks_for(start + rows.shape[1])):
            offset = block * BLOCK_TOKENS - start
            captured.setdefault(block, []).append(rows[:, max(offset, 0) : offset + BLOCK_TOKENS])
