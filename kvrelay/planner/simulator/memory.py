"""A simulated worker's pool and lower tiers: the real bookkeeping, with no tensors behind it."""

from collections.abc import Mapping
from functools import partial

from kvrelay.cache.keys import Form
from kvrelay.cache.pool import BlockPool
from kvrelay.cache.tree import NO_PARENT, BlockTree
from kvrelay.planner.simulator.cluster import WorkerPrices
from kvrelay.planner.simulator.task import Task
from kvrelay.results import TierName
from kvrelay.routing.prefixes import Level, PrefixIndex


class Memory:
    def __init__(
        self, worker: str, prices: WorkerPrices, page_tokens: int, indexes: Mapping[Level, PrefixIndex]
    ) -> None:
        self._prices = prices
        self._page_tokens = page_tokens
        self._pool = BlockPool(prices.pool_tokens // page_tokens)
        self._pool.on_change = partial(indexes["pool"].note, worker)
        self._trees = {
            name: BlockTree(tier.capacity_bytes, partial(_note, indexes[name], worker))
            for name, tier in prices.tiers.items()
        }
        self._form: Form = "hidden" if prices.sizes.hidden_is_smaller else "kv"
        self._page_bytes = page_tokens * (prices.sizes.hidden if self._form == "hidden" else prices.sizes.kv)

    def take(self, task: Task, early: bool) -> bool:
        """One that comes in early, to load while it waits, leaves half of the pool to those ahead of it."""
        pages = -(-task.room_tokens // self._page_tokens)
        if (lease := self._pool.lease(task.keys, pages, early * self._pool.size // 2)) is None:
            return False
        task.lease = lease
        task.computed = task.promised = task.cached = lease.sealed * self._page_tokens
        return True

    def stored(self, task: Task) -> tuple[TierName, int] | None:
        """The tier that has most of its prompt and how much, if that is more than the pool has."""
        if not (self._trees and task.loads):
            return None
        name = max(self._trees, key=lambda name: self._trees[name].matched_blocks(task.keys))
        pages = self._trees[name].matched_blocks(task.keys)
        return (name, pages * self._page_tokens) if pages > len(self._pool.find(task.keys)) else None

    def seal(self, task: Task) -> None:
        """Its whole pages can now be found."""
        if keys := task.keys[task.lease.sealed : task.computed // self._page_tokens]:
            self._pool.seal(task.lease, keys)

    def archive(self, task: Task) -> None:
        """Write a prompt that was computed here through to the tiers."""
        for tree in self._trees.values():
            cost, depth = self._prices.compute.relative_cost(task.prompt_tokens), tree.matched_blocks(task.keys)
            if depth:
                tree.touch(task.keys[depth - 1], cost)
            for page in range(depth, len(task.keys)):
                tree.add(
                    task.keys[page], task.keys[page - 1] if page else NO_PARENT, self._form, self._page_bytes, cost
                )

    def release(self, task: Task) -> None:
        self._pool.release(task.lease)


def _note(index: PrefixIndex, worker: str, key: bytes, _: object, held: bool) -> None:
    index.note(worker, key, held)
