"""Restores a model with recurrent layers, whose KV cache and snapshot are of no use without each other."""

from collections.abc import Callable

from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
from kvrelay.cache.ranges import BlockRanges, split
from kvrelay.engine.events import Fetch, LinkState
from kvrelay.engine.restore import ReceiverLoad, RestoreState
from kvrelay.routing.restore import RestorePlan, plan_restore


class SnapshotRestoreState(RestoreState):
    """The link brings everything, with the snapshot last. Otherwise the restore ends with nothing gained."""

    _snapshot_requested = False

    @property
    def _missing_tokens(self) -> int:
        return max(0, self.end - self._start)

    @property
    def _needs_source(self) -> bool:
        return super()._needs_source or (self._missing_tokens > 0 and not self._snapshot_requested)

    def _on_arrival(self, fetch: Fetch) -> None:
        if fetch.form != "snapshot":
            super()._on_arrival(fetch)
            return
        # A model with no attention layers has no other fetch, so its snapshot stands for the tokens.
        tokens = 0 if self._sizes.kv else self._missing_tokens
        self._close_fetch(fetch, arrived_tokens=tokens)
        self._received_tokens["kv"] += tokens

    def _recompute_rest(self) -> None:
        """End the restore. The sequence then prefills from where it was, as any other prompt does."""
        if self._needs_source:
            for fetch in list(self._fetches):
                self._withdraw(fetch)
            self._unclaimed = BlockRanges()
            self._received_tokens.clear()
            self.end = self._start

    def _recompute_while_dialling(self, load: ReceiverLoad) -> None:
        """Recomputing a part gains nothing, because the snapshot comes whole."""

    def _divide(self, link: LinkState, load: Callable[[], ReceiverLoad]) -> None:
        if not self._needs_source:
            return
        receiver = load()
        if self._method == "auto" and self._plan_whole(link, receiver).recompute:
            self._recompute_rest()
            return
        if self._sizes.kv:
            self._request(link, receiver, self._runs_in_order())
        else:
            self._unclaimed = BlockRanges()
        if not (self._unclaimed or self._snapshot_requested) and self.source.ready >= self.end:
            self._snapshot_requested = True
            snapshot = Fetch(self._job.id, "snapshot", 0, BLOCK_TOKENS, self.blocks, "plain", 1.0)
            self._fetch(snapshot, self._sizes.snapshot)

    def _runs_in_order(self) -> list[tuple[Form, range]]:
        return [("kv", run) for run in split(self._unclaimed.runs, [blocks_for(self.source.ready)])]

    def _plan_whole(self, link: LinkState, load: ReceiverLoad) -> RestorePlan:
        """Weigh what the link has left to do against recomputing every missing token."""
        left = self._plan_inputs(link, load)
        whole = left._replace(
            start=self._start,
            tokens=self._missing_tokens,
            kv_token_s=left.kv_token_s * left.tokens / self._missing_tokens,
            # This worker computes nothing until the source's first token has come.
            processor_wait_s=max(left.processor_wait_s, left.source_wait_s),
            snapshot_s=link.costs.message_s if self._snapshot_requested else left.snapshot_s,
        )
        return plan_restore(whole)
