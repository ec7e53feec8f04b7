"""Restores state that cannot be recomputed in parts, such as a compacted segment or a recurrent layer's snapshot."""

from collections.abc import Callable

from kvrelay.cache.keys import Form, blocks_for
from kvrelay.cache.ranges import BlockRanges, split
from kvrelay.engine.events import LinkState
from kvrelay.engine.restore import RestoreState
from kvrelay.engine.restore_types import ReceiverLoad
from kvrelay.routing.restore import RestoreInputs, plan_restore


class WholeRestoreState(RestoreState):
    """The link brings everything. Otherwise the restore ends with nothing gained."""

    @property
    def _missing_tokens(self) -> int:
        return max(0, self.end - self._start)

    def _recompute_rest(self) -> None:
        """End the restore. The sequence then prefills from where it was, as any other prompt does."""
        if self._needs_source:
            for fetch in list(self._fetches):
                self._withdraw(fetch)
            self._unclaimed = BlockRanges()
            self._received_tokens.clear()
            self.end = self._start

    def _recompute_while_dialling(self, load: ReceiverLoad) -> None:
        """Recomputing a part gains nothing."""

    def _divide(self, link: LinkState, load: Callable[[], ReceiverLoad]) -> None:
        if not self._needs_source:
            return
        receiver = load()
        if self._method == "auto" and plan_restore(self._whole_inputs(link, receiver)).recompute:
            self._recompute_rest()
        else:
            self._request_rest(link, receiver)

    def _request_rest(self, link: LinkState, load: ReceiverLoad) -> None:
        runs = split(self._unclaimed.runs, [blocks_for(self.source.ready)])
        in_order: list[tuple[Form, range]] = [("kv", run) for run in runs]
        self._request(link, load, in_order)

    def _whole_inputs(self, link: LinkState, load: ReceiverLoad) -> RestoreInputs:
        """Return the inputs that weigh what the link has left to do against recomputing every missing token."""
        left = self._plan_inputs(link, load)
        return left._replace(
            start=self._start,
            tokens=self._missing_tokens,
            kv_token_s=left.kv_link_s(left.tokens) / self._missing_tokens,
            window_tokens=0,
            lead_in_s=0.0,
            # This worker computes nothing until the source's first token has come.
            processor_wait_s=max(left.processor_wait_s, left.source_wait_s),
            compaction_s=load.costs.compaction_s(self._job.segments, self._start, self.end),
        )
