"""Restores a sequence whose state is in part a snapshot, where neither part is of use without the other."""

import time

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.sequence import Work
from kvrelay.kv_transfer.restoration import Restoration
from kvrelay.routing.restore import plan_restore
from kvrelay.transport.fetcher import KVFetcher, Transfer


class WholeRestoration(Restoration):
    """The link brings all of it, with the snapshot last. Or else it ends with nothing, and the sequence catches up."""

    _asked_for_snapshot = False

    def take_work(self, budget: int) -> Work | None:
        return None

    @property
    def _missing(self) -> int:
        return max(0, self.end - self._sequence.computed)

    @property
    def _needs_link(self) -> bool:
        return super()._needs_link or bool(self._missing and not self._asked_for_snapshot)

    def _recompute_rest(self) -> None:
        if self._needs_link:
            self._take_back(list(self._transfers))
            self._unclaimed.clear()
            self._received.clear()
            self.end = self._sequence.computed

    def _divide(self, link: KVFetcher) -> None:
        if not self._needs_link:
            return
        if self._restore_method == "auto" and self._recomputing_is_quicker(link):
            self._recompute_rest()
            return
        if self._sizes.kv:
            self._request(link, dict.fromkeys(self._unclaimed, "kv"))
        else:
            self._unclaimed.clear()
        if not (self._unclaimed or self._asked_for_snapshot) and self._ready_end >= self.end:
            if not self._owed():
                self._owed_since = time.monotonic()
            self._asked_for_snapshot, model = True, self._engine.model
            store = model.new_store(model.snapshot_states, 1, touch=False)
            self._fetch(link, Transfer(self._offer, "snapshot", 0, BLOCK_TOKENS, store, [0], self._on_snapshot))

    def _recomputing_is_quicker(self, link: KVFetcher) -> bool:
        left = self._situation(link)
        whole = left._replace(
            start=self._sequence.computed,
            tokens=self._missing,
            kv_token_s=left.kv_token_s * left.tokens / self._missing,
            # Nothing is computed here before the source's first token has come.
            processor_wait_s=max(left.processor_wait_s, left.source_wait_s),
            snapshot_s=link.meter.costs.message_s if self._asked_for_snapshot else left.snapshot_s,
        )
        return plan_restore(whole).recompute > 0

    def _owed(self) -> list[Transfer]:
        return [t for t in self._transfers if t.form == "snapshot" or t.end <= self._ready_end]

    def _on_snapshot(self, transfer: Transfer, problem: str | None) -> None:
        if problem:
            self.give_up_source(problem)
            return
        self._forget(transfer, arrived_tokens=0 if self._sizes.kv else self._missing)
        self._received["kv"] += 0 if self._sizes.kv else self._missing
        self._sequence.arrived = transfer.store
        self._replan()
