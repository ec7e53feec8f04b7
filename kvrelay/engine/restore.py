"""The state of one restore, which fills a sequence's blocks from a link and by recomputing, both at once.

The worker recomputes from the front while the link fetches from the back, a few blocks at a time. The
division is planned again at every progress report, so the two meet in the right place however wrong the first plan
was. This module does no I/O: it asks for fetches through events.

Windowed layers are fetched only for the last window. So a token before that can be recomputed only once every earlier
one has been, even those whose other layers have arrived.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvrelay.cache.keys import BLOCK_TOKENS, LOSSY_ENCODINGS, Encoding, Form, blocks_for
from kvrelay.cache.ranges import BlockRanges
from kvrelay.engine.events import CloseLink, CloseRestore, Event, Fetch, LinkState, Poll, RestoreProgress, Withdraw
from kvrelay.engine.restore_types import ReceiverLoad, RestoreSource, RestoreWork
from kvrelay.engine.stats import ActivityLog
from kvrelay.engine.step import BlockIds
from kvrelay.protocol.job import Activity, Fetched, Job
from kvrelay.routing.costs import PIECE_S, ComputeCosts, StateSizes
from kvrelay.routing.restore import RestoreInputs, RestorePlan, assign_blocks, plan_restore

POLL_S = 0.025
STALL_S = 5.0
"""A link is given up when it has been silent for this long about blocks that its source has ready."""
WITHDRAWN_WRITE_S = 1.0
"""A link is closed when the restore has waited this long for a withdrawn fetch to stop writing."""


@dataclass(slots=True)
class _FetchState:
    began_at: float
    """When it was requested, or was last seen waiting for the source to compute its first layer."""
    pending_bytes: float
    wire_bytes: int = 0
    is_writing: bool = False


class RestoreState:
    """Each missing block is unclaimed, in a fetch, waiting to be projected, or in the step in flight.

    Unclaimed blocks always lie before those in fetches, so the first of them can always be recomputed.
    Decisions are made only in `on_progress`. The other methods ask for a progress report when one is due.
    """

    def __init__(
        self,
        job: Job,
        blocks: BlockIds,
        start: int,
        source: RestoreSource,
        sizes: StateSizes,
        activities: ActivityLog,
        emit: Callable[[Event], None],
        now: float,
    ) -> None:
        self.source = source
        self.end = source.tokens
        """Once the restore is complete, the blocks hold this many tokens."""
        self.complete = False
        self.lossy = False
        self.blocks = blocks
        self.to_replace: list[tuple[Form, range]] = []
        """Withdrawn fetches may still write these parts of the block tables. The restore waits while any are listed."""
        self.withdrawn_at = now
        self._job = job
        self._start = start
        self._sizes = sizes
        self._activities = activities
        self._emit = emit
        self._method = job.restore_method
        self._now = now
        self._link: LinkState | None = None

        self._recomputed = start
        """Every layer has the tokens before this one, and the windowed layers have its window."""
        self._recomputing_to = start
        self._redone_tokens = 0
        # Nothing need be fetched for tokens that no layer keeps.
        first = start if sizes.kv > sizes.windowed else max(start, source.window_start if sizes.kv else self.end)
        self._skipped_tokens = first - start
        self._unclaimed = BlockRanges(range(blocks_for(first), blocks_for(self.end)))
        self._fetches: dict[Fetch, _FetchState] = {}
        self._to_project: list[range] = []
        self._blocks_to_recompute = 0
        self._hidden_blocks_requested = 0
        self._in_step: dict[Activity, int] = {}
        self._step_began_at = 0.0
        self._overdue_since = now

        self._received_tokens: Counter[Form] = Counter()
        self._received_tokens["hidden" if self._method == "hidden" and source.hidden else "kv"] = self._skipped_tokens
        self._wire_bytes: Counter[Form] = Counter()
        self._compressed = False
        self._problem: str | None = None
        self._source_released = False

    @property
    def has_work(self) -> bool:
        return bool(self._blocks_to_recompute or self._to_project) and not self.to_replace

    @property
    def front(self) -> int | None:
        """The position from which it is to recompute, if that needs window blocks besides those of the last window."""
        is_wanted = self._blocks_to_recompute or self._in_step.get("recompute")
        return self._recomputed if is_wanted and self._recomputed < self.source.window_start else None

    @property
    def window_start(self) -> int:
        """Once the restore is complete, the window blocks from this token on are filled."""
        return self.source.window_start if self.end == self.source.tokens else 0

    @property
    def waits_for_link(self) -> bool:
        """Whether a peer has blocks ready that are yet to arrive. Residuals give way to such a restore."""
        return not self.source.is_tier and bool(self._overdue())

    @property
    def residual_follows(self) -> bool:
        return False

    def source_finished(self, now: float) -> None:
        if not self._overdue():
            self._overdue_since = now
        self.source = self.source._replace(ready=self.end, ready_at=0.0)
        self._poll_now()

    def source_failed(self, problem: str) -> None:
        self._give_up_source(problem)
        self._poll_now()

    def lacks_window_blocks(self) -> None:
        """The pool has no room for a front. If the link cannot go on either, end with what has been recomputed."""
        if self._method == "recompute" and not (self._in_step or self.to_replace):
            self.end, self._unclaimed, self._to_project = self._recomputed, BlockRanges(), []
            self._poll_now()
        self._blocks_to_recompute = 0

    def cancel(self) -> None:
        if not self.complete:
            self.complete = True
            for fetch in self._fetches:
                self._emit(Withdraw(fetch))
            self._emit(CloseRestore(self._job.id, completed=False))

    def take_work(self, budget: int, now: float) -> RestoreWork | None:
        """Claim work for the next step, which recomputes at most `budget` tokens."""
        count = min(self._blocks_to_recompute, budget // BLOCK_TOKENS)
        recompute = range(0)
        if count and self._unclaimed:
            lead_in = self._lead_in(self._unclaimed.runs[0].start)
            blocks = (lead_in or self._unclaimed.runs[0])[:count]
            self._unclaimed.remove(blocks)
            recompute = self._tokens_of(blocks)
            self._recomputing_to = recompute.stop
            self._redone_tokens += len(recompute) if lead_in else 0
        if not (recompute or self._to_project):
            return None
        self._blocks_to_recompute = 0
        work, self._to_project = RestoreWork(recompute, self._to_project), []
        self._in_step = {"projection": sum(map(len, work.projections)), "recompute": len(recompute)}
        self._step_began_at = now
        return work

    def finish_work(self, now: float) -> None:
        for activity, tokens in self._in_step.items():
            if tokens:
                self._activities.add(activity, self._step_began_at, now, tokens)
        self._in_step, self._recomputed = {}, self._recomputing_to
        self._poll_now()

    def on_progress(self, progress: RestoreProgress, load: Callable[[], ReceiverLoad], now: float) -> Fetched | None:
        """Plan the rest again. Return a summary the first time that the source is no longer needed."""
        self._now, self._link = now, progress.link
        for fetch, state in self._fetches.items():
            if reported := progress.fetches.get(fetch):
                state.pending_bytes, state.wire_bytes, state.is_writing = reported
            if not (state.wire_bytes or self._is_ready(fetch)):
                state.began_at = now
        if progress.arrived in self._fetches:
            self._on_arrival(progress.arrived)
        if progress.problem:
            self._give_up_source(progress.problem)
        if self._method != "recompute" and self._silence_s() > STALL_S:
            problem = f"nothing arrived for {STALL_S:g} s"
            self._give_up_source(problem)
            self._emit(CloseLink(self._job.id, problem))

        if self.to_replace:
            if now - self.withdrawn_at > WITHDRAWN_WRITE_S:
                self._emit(CloseLink(self._job.id, "a write stalled"))
        elif self._method == "recompute":
            self._recompute_rest()
        elif self._link:
            self._divide(self._link, load)
        elif self._method == "auto":
            self._recompute_while_dialling(load())
        if self._blocks_to_recompute and self._unclaimed and (self._link or self._method == "recompute"):
            self._blocks_to_recompute = max(
                self._blocks_to_recompute, len(self._lead_in(self._unclaimed.runs[0].start))
            )

        if self._needs_source or self._to_project or self._in_step or self.to_replace:
            self._emit(Poll(self._job.id, POLL_S))
        else:
            self.complete = True
            self._emit(CloseRestore(self._job.id, completed=True, residual_follows=self.residual_follows))
        if self._source_released or self._holds_source:
            return None
        self._source_released = True
        return self._summary()

    @property
    def _needs_source(self) -> bool:
        """Whether anything is left that the source could send."""
        return bool(self._unclaimed or self._fetches)

    @property
    def _holds_source(self) -> bool:
        """Whether it is too early for the summary, at which the gateway frees the source.

        A fetch that is not yet withdrawn may still arrive, and the summary must say whether it was lossy.
        """
        return bool(self._fetches) or (self._needs_source and self._method != "recompute")

    def _lead_in(self, block: int) -> range:
        """Return the blocks that must be recomputed before this one, only to give the windowed layers its window."""
        return range(blocks_for(self._recomputing_to), min(block, self.source.window_start // BLOCK_TOKENS))

    def _lead_in_s(self, block: int, costs: ComputeCosts) -> float:
        blocks = self._lead_in(block)
        return costs.prefill_s(blocks.start * BLOCK_TOKENS, blocks.stop * BLOCK_TOKENS) if blocks else 0.0

    def _poll_now(self) -> None:
        if not self.complete:
            self._emit(Poll(self._job.id, 0.0))

    def _give_up_source(self, problem: str) -> None:
        if self._method != "recompute" and not self._source_released:
            self._problem, self._method = problem, "recompute"

    def _on_arrival(self, fetch: Fetch) -> None:
        self._close_fetch(fetch, arrived_tokens=fetch.end - fetch.start)
        self._received_tokens[fetch.form] += fetch.end - fetch.start
        self._compressed |= fetch.encoding == "lossless"
        self.lossy |= fetch.encoding in LOSSY_ENCODINGS
        if fetch.form == "hidden":
            self._to_project.append(range(fetch.start, fetch.end))

    def _recompute_rest(self) -> None:
        for fetch in list(self._fetches):
            self._withdraw(fetch)
        self._blocks_to_recompute = len(self._unclaimed)

    def _recompute_while_dialling(self, load: ReceiverLoad) -> None:
        """While the link connects, recompute for as long as the wait has lasted, or less if that delays others."""
        worth_s = self._silence_s() / (1 + load.delayed)
        self._blocks_to_recompute = int(worth_s / load.costs.prefill_s(0, BLOCK_TOKENS))

    def _divide(self, link: LinkState, load: Callable[[], ReceiverLoad]) -> None:
        self._blocks_to_recompute = 0
        if self._unclaimed:
            receiver = load()
            plan = plan_restore(self._plan_inputs(link, receiver), self._method)
            self._blocks_to_recompute = _next_chunk_blocks(plan.recompute, receiver.costs)
            self._request(link, receiver, self._assign(plan))
        elif self._method == "auto" and self._fetches and not self._in_step:
            self._take_over_fetches(link, load())

    def _plan_inputs(self, link: LinkState, load: ReceiverLoad) -> RestoreInputs:
        sizes, costs = self._sizes, link.costs
        # A late piece shows that the link is no faster than this, before the piece has arrived.
        byte_s = max(costs.byte_s, (self._silence_s() - POLL_S) / link.piece_bytes)
        _, kv_ratio = self._encoding("kv", link, load)
        _, hidden_ratio = self._encoding("hidden", link, load)
        start = self._unclaimed.runs[0].start * BLOCK_TOKENS if self._unclaimed else 0
        tokens = min(len(self._unclaimed) * BLOCK_TOKENS, self.end - start)
        hidden_end = min(self.source.hidden.runs[-1].stop * BLOCK_TOKENS, self.end) if self.source.hidden else 0
        to_project = sum(map(len, self._to_project))
        to_project += sum(fetch.end - fetch.start for fetch in self._fetches if fetch.form == "hidden")
        committed_s = to_project * load.costs.project_s + link.pending_bytes * costs.receiving_byte_s
        kv_byte_s = costs.kv_share * byte_s * kv_ratio
        inputs = RestoreInputs(
            start=start,
            tokens=tokens,
            compute=load.costs,
            kv_token_s=(sizes.kv - sizes.windowed) * kv_byte_s,
            hidden_token_s=sizes.hidden * byte_s * hidden_ratio,
            hidden_tokens=max(0, min(tokens, hidden_end - start)),
            link_wait_s=link.pending_bytes * byte_s + costs.message_s,
            processor_wait_s=load.wait_s + committed_s,
            source_wait_s=max(0.0, self.source.ready_at - self._now),
            streams=load.delayed,
            receiving_share=min(1.0, costs.receiving_byte_s / byte_s),
            snapshot_s=sizes.snapshot_bytes(self.end) * byte_s,
            lead_in_s=self._lead_in_s(start // BLOCK_TOKENS, load.costs),
        ).with_window(start + tokens - self.source.window_start, sizes.windowed * kv_byte_s)
        if self.source.is_tier:
            return inputs.as_stored(self._unclaimed.overlap(self.source.hidden) / max(len(self._unclaimed), 1))
        return inputs

    def _assign(self, plan: RestorePlan) -> list[tuple[Form, range]]:
        if self.source.is_tier:  # Every block that is stored as hidden states must come as hidden states.
            plan = plan._replace(hidden=plan.hidden + plan.kv, kv=0)
        return assign_blocks(plan, self._unclaimed, self.source.hidden, blocks_for(self.source.ready))

    def _request(self, link: LinkState, load: ReceiverLoad, runs: list[tuple[Form, range]]) -> None:
        """Ask for enough ready blocks to keep the link busy, and for all that the source has yet to compute."""
        busy_bytes = 2 * (PIECE_S + link.costs.message_s) / link.costs.byte_s
        room_bytes = busy_bytes - sum(self._fetches[fetch].pending_bytes for fetch in self._overdue())
        blocks_left = sum(len(run) for _, run in runs)
        for form, run in runs:
            is_ready = run[0] < blocks_for(self.source.ready)
            most = link.blocks_per_fetch[form]
            if not is_ready:
                most = min(most, link.most_unready_blocks)
            for blocks in self._cut(form, run, most, link.blocks_per_fetch.get("window", most), blocks_left):
                if is_ready and room_bytes <= 0:
                    break
                tokens = self._tokens_of(blocks)
                encoding, ratio = self._encoding(form, link, load, tokens.stop)
                fetch = self._new_fetch(form, tokens, encoding, ratio)
                size = ratio * self._plain_bytes(fetch, link)
                self._fetch(fetch, size)
                self._unclaimed.remove(blocks)
                room_bytes -= size
                if form == "hidden":
                    self._hidden_blocks_requested += len(blocks)
            blocks_left -= len(run)

    def _cut(self, form: Form, run: range, most: int, most_in_window: int, blocks_left: int) -> Iterator[range]:
        """Cut a run into fetches in its own direction. The blocks of each fetch are in ascending order."""
        while run:
            count = most
            if form == "hidden":
                # Projecting cannot start before the first fetch arrives, nor end before the last, so both are short.
                count = min(count, 1 + self._hidden_blocks_requested, 1 + blocks_left // 3)
            elif max(run[0], run[:count][-1]) * BLOCK_TOKENS >= self.source.window_start:
                count = min(count, most_in_window)
            blocks, run = run[:count], run[count:]
            blocks_left -= len(blocks)
            yield blocks if blocks.step > 0 else blocks[::-1]

    def _new_fetch(self, form: Form, tokens: range, encoding: Encoding, ratio: float, stage_layers: int = 0) -> Fetch:
        job, window_start = self._job.id, self.source.window_start
        return Fetch(job, form, tokens.start, tokens.stop, self.blocks, encoding, ratio, stage_layers, window_start)

    def _plain_bytes(self, fetch: Fetch, link: LinkState) -> float:
        sizes, tokens = self._sizes, fetch.end - fetch.start
        if fetch.form == "hidden":
            return tokens * sizes.hidden
        return (tokens * (sizes.kv - sizes.windowed) + fetch.window_tokens * sizes.windowed) * link.costs.kv_share

    def _fetch(self, fetch: Fetch, size: float) -> None:
        if not any(map(self._is_ready, self._fetches)):
            self._overdue_since = self._now
        self._fetches[fetch] = _FetchState(self._now, size)
        self._emit(fetch)

    def _take_over_fetches(self, link: LinkState, load: ReceiverLoad) -> None:
        """With nothing left unclaimed, recompute the first blocks that are in fetches if that would be sooner."""
        inputs = self._plan_inputs(link, load)
        fetches = sorted(self._fetches, key=lambda fetch: fetch.start)
        tokens = sum(fetch.end - fetch.start for fetch in fetches)
        own_bytes = sum(state.pending_bytes for state in self._fetches.values())
        own_s = inputs.link_wait_s * own_bytes / max(link.pending_bytes, own_bytes, 1)
        outstanding = inputs._replace(
            start=fetches[0].start,
            tokens=tokens,
            kv_token_s=own_s / tokens,
            window_tokens=0,
            lead_in_s=self._lead_in_s(fetches[0].indices.start, load.costs),
            link_wait_s=inputs.link_wait_s - own_s,
            processor_wait_s=max(0.0, inputs.processor_wait_s - inputs.receiving_share * own_s),
        )
        plan = plan_restore(outstanding)
        if plan.recompute and plan.cost_s < 0.9 * plan_restore(outstanding, "kv").cost_s:
            chunk_blocks = blocks_for(load.costs.chunk_tokens)
            self._blocks_to_recompute = min(_next_chunk_blocks(plan.recompute, load.costs), chunk_blocks)
            while fetches and len(self._unclaimed) < self._blocks_to_recompute:
                self._withdraw(fetches.pop(0))

    def _withdraw(self, fetch: Fetch) -> None:
        self._emit(Withdraw(fetch))
        if self._fetches[fetch].is_writing:
            self.to_replace += fetch.targets
            self.withdrawn_at = self._now
        self._close_fetch(fetch, arrived_tokens=0)
        if fetch.form != "snapshot":
            self._unclaimed.add(fetch.indices)

    def _close_fetch(self, fetch: Fetch, arrived_tokens: int) -> None:
        assert self._link
        state = self._fetches.pop(fetch)
        self._activities.add("transfer", state.began_at, self._now, arrived_tokens, self._link.transport)
        self._wire_bytes[fetch.form] += state.wire_bytes

    def _summary(self) -> Fetched:
        wire_bytes = self._wire_bytes.total()
        waiting: dict[Activity, int] = {"projection": len(self._to_project), "recompute": len(self._unclaimed)}
        # Tokens that arrived, but are recomputed for the sake of the windowed layers, count as recomputed.
        lead_in = self._lead_in(self._unclaimed.runs[0].start) if self._unclaimed else range(0)
        kv = self._received_tokens["kv"] - self._redone_tokens - len(lead_in) * BLOCK_TOKENS
        return Fetched(
            job=self._job.id,
            kv=max(kv, 0),
            hidden=max(self._received_tokens["hidden"] + min(kv, 0), 0),
            transport=self._link.transport if self._link and wire_bytes else "",
            wire_bytes=wire_bytes,
            hidden_bytes=self._wire_bytes["hidden"],
            compressed=self._compressed,
            problem=self._problem,
            lossy=self.lossy,
            unfinished=tuple(activity for activity, count in waiting.items() if count or self._in_step.get(activity)),
        )

    def _encoding(self, form: Form, link: LinkState, load: ReceiverLoad, end: int = 0) -> tuple[Encoding, float]:
        """Return the encoding for a fetch up to `end`, and the share of the bytes that it is expected to leave."""
        if self.source.is_tier:
            return "plain", 1.0
        return self._sizes.encoding(form, self._job.codec, link.costs, load.streams)

    def _is_ready(self, fetch: Fetch) -> bool:
        return fetch.form == "snapshot" or fetch.end <= self.source.ready

    def _overdue(self) -> list[Fetch]:
        """Return the fetches that the source has ready, and that only the link is holding up."""
        return list(filter(self._is_ready, self._fetches))

    def _silence_s(self) -> float:
        if self._link is None:
            return self._now - self._overdue_since
        return self._now - max(self._overdue_since, self._link.last_arrival_at) if self._overdue() else 0.0

    def _tokens_of(self, blocks: range) -> range:
        return range(blocks.start * BLOCK_TOKENS, min(blocks.stop * BLOCK_TOKENS, self.end))


def _next_chunk_blocks(tokens: int, costs: ComputeCosts) -> int:
    """A step cannot be cut short, so a long recompute leaves a quarter of its share to be decided later."""
    worth_splitting = tokens * costs.token_s > 16 * costs.pass_s(tokens)
    return blocks_for(tokens * 3 // 4 if worth_splitting else tokens)
