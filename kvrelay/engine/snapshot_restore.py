"""Restores a model with recurrent layers, whose KV cache and snapshot are of no use without each other."""

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.events import Fetch, LinkState
from kvrelay.engine.restore_types import ReceiverLoad
from kvrelay.engine.whole_restore import WholeRestoreState
from kvrelay.routing.restore import RestoreInputs


class SnapshotRestoreState(WholeRestoreState):
    """The snapshot is fetched last, because the source has it only once its prefill has ended."""

    _snapshot_requested = False

    @property
    def _needs_source(self) -> bool:
        return super()._needs_source or (self._missing_tokens > 0 and not self._snapshot_requested)

    def _on_arrival(self, fetch: Fetch) -> None:
        if fetch.form != "snapshot":
            super()._on_arrival(fetch)
            return
        # In a model with no full-attention layers, the snapshot stands for the tokens that no fetch has brought.
        self._close_fetch(fetch, arrived_tokens=self._skipped_tokens)

    def _request_rest(self, link: LinkState, load: ReceiverLoad) -> None:
        super()._request_rest(link, load)
        if not (self._unclaimed or self._snapshot_requested) and self.source.ready >= self.end:
            self._snapshot_requested = True
            snapshot = Fetch(self._job.id, "snapshot", 0, BLOCK_TOKENS, self.blocks, "plain", 1.0)
            self._fetch(snapshot, self._sizes.snapshot)

    def _whole_inputs(self, link: LinkState, load: ReceiverLoad) -> RestoreInputs:
        whole = super()._whole_inputs(link, load)
        return whole._replace(snapshot_s=link.costs.message_s) if self._snapshot_requested else whole
