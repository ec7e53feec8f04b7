"""A simulated worker's pools and tiers. They are the server's own, with keys but no tokens and no tensors."""

from collections.abc import Iterable, Mapping
from functools import partial

from kvrelay.cache.capacity import least_window_blocks, stream_blocks
from kvrelay.cache.keys import BLOCK_TOKENS, StoredForm, TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.resume import state_key
from kvrelay.cache.tree import NO_PARENT, BlockTree
from kvrelay.engine.events import Offload
from kvrelay.planner.simulator.cluster import WorkerPrices
from kvrelay.planner.simulator.traffic import KEY_END
from kvrelay.routing.costs import StateSizes
from kvrelay.routing.prefixes import Level, PrefixIndex


class TraceTokens(TokenChain):
    """A trace has no tokens. It gives a length, and the keys of the first blocks, which others may share."""

    def __init__(self, length: int, keys: list[bytes]) -> None:
        self.length = length
        self.keys = keys

    def extend(self, tokens: Iterable[int]) -> None:
        self.length += len(list(tokens))

    def append(self, token: int) -> None:
        self.length += 1

    def slice(self, start: int, end: int) -> tuple[int, ...]:
        return ()


class FullyKeyedTokens(TraceTokens):
    """Windows and snapshots are cached by their block's key. So here every full block has one, shared or not."""

    def __init__(self, length: int, keys: list[bytes], job: str, block_tokens: int) -> None:
        super().__init__(length, list(keys))
        self._job = job
        self._block_tokens = block_tokens
        self._add_keys()

    def extend(self, tokens: Iterable[int]) -> None:
        super().extend(tokens)
        self._add_keys()

    def append(self, token: int) -> None:
        super().append(token)
        self._add_keys()

    def _add_keys(self) -> None:
        for block in range(len(self.keys), self.length // self._block_tokens):
            self.keys.append(f"block {block} of {self._job}".encode() + KEY_END)


def new_cache(
    worker: str, prices: WorkerPrices, block_tokens: int, indexes: Mapping[Level, PrefixIndex]
) -> KVCacheManager:
    """Return a worker's cache, which keeps the router's `indexes` up to date."""
    sizes, blocks = prices.sizes, prices.pool_tokens // block_tokens
    cache = KVCacheManager(
        blocks,
        hidden_blocks=blocks if sizes.hidden_is_smaller else 0,
        hidden_is_smaller=sizes.hidden_is_smaller,
        snapshot_slots=prices.snapshot_slots if sizes.snapshot else 0,
        window=sizes.resume_rule.window,
        window_blocks=min(blocks, _window_blocks(prices, block_tokens)),
        chunk_tokens=prices.compute.chunk_tokens,
        tiers={
            tier: BlockTree(tier_prices.capacity_bytes, partial(_index_change, indexes[tier], worker))
            for tier, tier_prices in prices.tiers.items()
        },
        block_tokens=block_tokens,
    )
    cache.watch(partial(indexes["pool"].note, worker))
    return cache


def write_through(cache: KVCacheManager, sizes: StateSizes, offload: Offload) -> None:
    """Write blocks and their end states to every tier. That takes no simulated time."""
    keys, block_tokens = offload.keys, cache.block_tokens
    form: StoredForm = "full" if cache.windows else "kv"
    block_bytes = block_tokens * (sizes.kv - sizes.windowed)
    if sizes.tiers_store_hidden(len(keys) * block_tokens):
        form, block_bytes = "hidden", block_tokens * sizes.hidden
    window_tokens = min(block_tokens, sizes.window.most_tokens) if sizes.window else 0
    state_bytes = {"window": window_tokens * sizes.windowed, "snapshot": sizes.snapshot}
    for tree in cache.tiers.values():
        stored = tree.matched_blocks(keys)
        if stored > offload.first:
            tree.touch(keys[stored - 1], offload.cost)
        for block in range(stored, len(keys)):
            tree.add(keys[block], keys[block - 1] if block else NO_PARENT, form, block_bytes, offload.cost)
        for state in offload.end_states:
            parent = keys[state.block]
            if (key := state_key(parent, state.form)) in tree.entries:
                tree.touch(key, offload.cost)
            elif parent in tree.entries and not tree.has_state(parent, state.form):
                tree.add(key, parent, state.form, state_bytes[state.form], offload.cost)


def _window_blocks(prices: WorkerPrices, block_tokens: int) -> int:
    """Return a window pool that holds as many streams as the server's, though its blocks may exceed a window."""
    if not (window := prices.sizes.resume_rule.window):
        return 0
    server_blocks = (prices.window_tokens or prices.pool_tokens) // BLOCK_TOKENS
    blocks = server_blocks * stream_blocks(window, block_tokens) // stream_blocks(window)
    return max(blocks, least_window_blocks(window, prices.compute.chunk_tokens, block_tokens))


def _index_change(index: PrefixIndex, worker: str, key: bytes, _: object, held: bool) -> None:
    index.note(worker, key, held)
