"""The tensors behind the KV cache manager's blocks. The executor and the KV connector read and write them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvrelay.cache.groups import BlockCopy
from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.models.model import Model
from kvrelay.routing.costs import hidden_is_smaller

HiddenRows = dict[int, list[Tensor]]
"""For each block, its layers' inputs as [layer, token, hidden_size], in as many parts as it took steps."""


class CacheStorage:
    """The KV and snapshot stores each end in a scratch block, which no sequence is ever given."""

    def __init__(self, model: Model, blocks: int, snapshot_slots: int) -> None:
        self.blocks = blocks
        self.kv = model.new_pool(blocks + 1)

        # The hidden-state store covers as many tokens as the KV store, in no more bytes. Under tensor parallelism
        # only the leader has one. It covers that rank's share of the tokens, so that the ranks stay near one size.
        hidden_bytes = sum(state.bytes_per_token for state in model.hidden_states)
        value_bytes = model.states[0].dtype.itemsize
        self.hidden_is_smaller = hidden_is_smaller(hidden_bytes, self.kv.whole_bytes_per_token, value_bytes)
        token_bytes = max(hidden_bytes, self.kv.whole_bytes_per_token)
        self.hidden_blocks = blocks * self.kv.bytes_per_token // token_bytes if hidden_bytes else 0
        if self.hidden_is_smaller:
            self.hidden = model.new_store(model.hidden_states, self.hidden_blocks)
        else:  # Otherwise they are kept only for a request that asks for them, and take no memory until then.
            self.hidden = PageStore(model.hidden_states, self.hidden_blocks, torch.device("cpu"), touch=False)

        self.snapshot_slots = snapshot_slots if model.snapshot_states else 0
        self.snapshots = model.new_store(model.snapshot_states, self.snapshot_slots + 1 if model.snapshot_states else 0)
        self.stores: dict[Form, PageStore] = {"kv": self.kv, "hidden": self.hidden, "snapshot": self.snapshots}

        self.received_hidden: dict[str, dict[int, PageStore]] = {}
        """The connector leaves fetched hidden states here, by job and first position, for a step to project."""
        self.stage_hidden: dict[str, PageStore] = {}
        """Each stage of a pipelined prefill has a hidden state for each token. A step replaces input with output."""
        self.captured_hidden: dict[str, HiddenRows] = {}
        """A step leaves hidden states here, by job, for the connector to offload."""
        self.captures_hidden = False
        """The connector sets this while the tiers want hidden states, and have kept up with those captured."""

    def block_bytes(self, form: Form) -> int:
        return self.stores[form].whole_bytes_per_token * BLOCK_TOKENS

    @property
    def smallest_block_bytes(self) -> int:
        return self.block_bytes("hidden" if self.hidden_is_smaller else "kv")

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
