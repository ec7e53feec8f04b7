"""Gets a sequence its missing state, with the link and the processor working at once.

The processor recomputes from the front while the link loads the rest, a short run of blocks at a time. The
division is planned again whenever either finishes something, and on a timer in case the link has gone quiet,
so they stop where they meet however wrong the first plan was.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form, blocks_for
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Projection, Sequence, Work
from kvrelay.protocol.job import Activity, Fetched, Offered
from kvrelay.results import RestoreMethod
from kvrelay.routing.costs import PIECE_S, StateSizes
from kvrelay.routing.restore import RestoreInputs, assign_blocks, plan_restore
from kvrelay.transport.fetcher import KVFetcher, Transfer

TICK_S = 0.025
STALL_S = 5.0
"""How long a link that owes us state may be silent before it is given up."""


class Restoration:
    """Each missing block is unclaimed, in a transfer, waiting to be projected, or in the running step.

    Unclaimed blocks always lie before those in transfers, so the first of them can always be recomputed.
    """

    def __init__(
        self,
        engine: Engine,
        sequence: Sequence,
        offer: Offered,
        sizes: StateSizes,
        on_fetched: Callable[[Fetched], None],
        on_complete: Callable[[], None],
        forms: Mapping[int, Form] | None = None,
    ) -> None:
        """`forms` is for a source that has each block in one form only. It is read as it is, with no encoding."""
        self._forms = forms
        self._on_fetched = on_fetched
        self.end = offer.tokens
        self.complete = False
        self._engine = engine
        self._sequence = sequence
        self._sizes = sizes
        self._on_complete = on_complete
        self._restore_method = sequence.job.restore_method
        self._offer = offer.job
        self._hidden_end = offer.hidden if sizes.hidden_is_smaller or self._restore_method == "hidden" else 0
        self._ready_end = offer.ready
        self._ready_at = time.monotonic() + offer.ready_in_s

        self._link: KVFetcher | None = None
        self._unclaimed = list(range(sequence.computed // BLOCK_TOKENS, blocks_for(self.end)))
        self._transfers: dict[Transfer, float] = {}
        """When each began: when it was asked for, or last seen waiting for the source to compute its first layer."""
        self._projections: list[Projection] = []
        self._to_recompute = 0
        self._hidden_blocks_requested = 0
        self._working: dict[Activity, int] = {}
        """Its tokens in the running step."""
        self._step_began_at = 0.0
        self._owed_since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

        self._received: Counter[Form] = Counter()
        self._wire_bytes: Counter[Form] = Counter()
        self._compressed = False
        self._problem: str | None = None
        self._reported = False
        sequence.restorer = self

    @property
    def receiver(self) -> KVFetcher | None:
        return self._link if self._engine.store.device.type == "cpu" else None

    def use(self, link: KVFetcher | None) -> None:
        """Start, with no link if it is still being dialled."""
        self._link = link
        self._replan()

    def source_finished(self) -> None:
        if not self._owed():
            self._owed_since = time.monotonic()
        self._ready_end, self._ready_at = self.end, 0.0
        self._replan()

    def give_up_source(self, problem: str) -> None:
        if not self._reported:
            self._problem, self._restore_method = problem, "recompute"
            self._take_back(list(self._transfers))
            self._replan()

    def cancel(self) -> None:
        self.complete = self._reported = True
        self._take_back(list(self._transfers))
        if self._timer:
            self._timer.cancel()

    def take_work(self, budget: int) -> Work | None:
        # Projections go first in a step, so they are in place for any later tokens that it recomputes.
        projections, self._projections = tuple(self._projections), []
        wanted = min(self._to_recompute, budget // BLOCK_TOKENS, len(self._unclaimed))
        count = next((i for i in range(wanted) if self._unclaimed[i] != self._unclaimed[0] + i), wanted)
        start, end = self._tokens_of(self._unclaimed[:count]) if count else (0, 0)
        del self._unclaimed[:count]
        self._to_recompute = 0
        shares: dict[Activity, int] = {
            "projection": sum(p.end - p.start for p in projections),
            "recompute": end - start,
        }
        self._working = {activity: tokens for activity, tokens in shares.items() if tokens}
        self._step_began_at = time.monotonic()
        return Work(self._sequence, start, end, projections=projections) if self._working else None

    def finish_work(self) -> None:
        for activity, tokens in self._working.items():
            self._sequence.spans.add(activity, self._step_began_at, tokens)
        self._working = {}
        self._replan()

    def _replan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.complete:
            return
        self._transfers |= {
            t: time.monotonic() for t in self._transfers if t.end > self._ready_end and not t.wire_bytes
        }
        if self._restore_method != "recompute" and self._link and self._link.problem:
            self._problem, self._restore_method = self._link.problem, "recompute"
        if self._restore_method == "recompute":
            self._recompute_rest()
        elif self._silence_s() > STALL_S:
            self._give_up_silent_link()
            return
        elif self._link:
            self._divide(self._link)
        elif self._restore_method == "auto":
            # There is no telling when a dial will end, so computing gets as much time as waiting has had.
            worth_s = self._silence_s() / (1 + self._engine.batcher.held_up_by(self._sequence))
            self._to_recompute = int(worth_s / self._engine.costs.prefill_s(0, BLOCK_TOKENS))

        if self._restore_method == "recompute" or not self._needs_link:
            self._report()
        if self._needs_link or self._projections or self._working:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._replan)
            self._engine.wake()
        else:
            self.complete = True
            self._on_complete()

    @property
    def _needs_link(self) -> bool:
        """Whether anything is left that the link could bring."""
        return bool(self._unclaimed or self._transfers)

    def _recompute_rest(self) -> None:
        self._take_back(list(self._transfers))
        self._to_recompute = len(self._unclaimed)

    def _divide(self, link: KVFetcher) -> None:
        situation = self._situation(link)
        self._to_recompute = 0
        if self._unclaimed:
            plan = plan_restore(situation, self._restore_method)
            ways = assign_blocks(plan, self._unclaimed, blocks_for(self._hidden_end), self._ready_blocks())
            if forms := self._forms:
                loaded = (block for block, restore_method in ways.items() if restore_method != "recompute")
                ways.update({block: "hidden" if forms[block] == "hidden" else "kv" for block in loaded})
            self._to_recompute = self._next_chunk(plan.recompute)
            self._request(link, ways)
        elif self._restore_method == "auto" and self._transfers and not self._working:
            self._take_over(situation, link)

    def _situation(self, link: KVFetcher) -> RestoreInputs:
        engine, sizes, costs = self._engine, self._sizes, link.costs
        # A piece that is late shows that the link is no faster than this, without waiting for it to arrive.
        byte_s = max(costs.byte_s, (self._silence_s() - TICK_S) / link.piece_bytes)
        state_byte_s = byte_s * self._encoding(link)[1]
        start = self._unclaimed[0] * BLOCK_TOKENS if self._unclaimed else 0
        tokens = min(len(self._unclaimed) * BLOCK_TOKENS, self.end - start)
        to_project: list[Projection | Transfer] = [
            *self._projections,
            *(transfer for transfer in self._transfers if transfer.form == "hidden"),
        ]
        projecting_s = engine.costs.project_s * sum(part.end - part.start for part in to_project)
        situation = RestoreInputs(
            start=start,
            tokens=tokens,
            compute=engine.costs,
            kv_token_s=sizes.kv * costs.kv_share * state_byte_s,
            hidden_token_s=sizes.hidden * state_byte_s,
            hidden_tokens=max(0, min(tokens, self._hidden_end - start)),
            link_wait_s=link.pending_bytes * byte_s + costs.message_s,
            processor_wait_s=engine.wait_s(self._sequence) + projecting_s + link.pending_bytes * costs.receiving_byte_s,
            source_wait_s=max(0.0, self._ready_at - time.monotonic()),
            streams=engine.batcher.held_up_by(self._sequence),
            receiving_share=costs._replace(byte_s=byte_s).receiving_share(),
            snapshot_s=sizes.snapshot * byte_s,
        )
        if forms := self._forms:
            hidden = sum(forms[block] == "hidden" for block in self._unclaimed) / max(len(self._unclaimed), 1)
            return situation.as_stored(hidden)
        return situation

    def _next_chunk(self, tokens: int) -> int:
        """Blocks for the next step. A step cannot be cut short, so a long one leaves some of its share undecided."""
        costs = self._engine.costs
        worth_splitting = tokens * costs.token_s > 16 * costs.step_s
        return blocks_for(tokens * 3 // 4 if worth_splitting else tokens)

    def _request(self, link: KVFetcher, ways: dict[int, RestoreMethod]) -> None:
        """Ask for enough to keep the link busy, and for all that the source has yet to compute."""
        encoding, ratio = self._encoding(link)
        costs, ready_blocks = link.meter.costs, self._ready_blocks()
        room = 2 * (PIECE_S + costs.message_s) / costs.byte_s - sum(t.pending_bytes for t in self._owed())
        requested: set[int] = set()
        for form, blocks in self._runs(ways, link):
            if blocks[0] < ready_blocks and room <= 0:
                continue
            if not self._owed():
                self._owed_since = time.monotonic()
            if form == "kv":
                store, places = self._engine.store, self._sequence.lease.blocks[blocks[0] : blocks[-1] + 1]
            else:
                self._hidden_blocks_requested += len(blocks)
                model = self._engine.model
                store, places = model.new_store(model.hidden_states, len(blocks), touch=False), list(range(len(blocks)))
            transfer = Transfer(
                self._offer, form, *self._tokens_of(blocks), store, places, self._on_end, encoding, ratio
            )
            self._fetch(link, transfer)
            requested.update(blocks)
            room -= transfer.pending_bytes
        self._unclaimed = [block for block in self._unclaimed if block not in requested]

    def _fetch(self, link: KVFetcher, transfer: Transfer) -> None:
        self._transfers[transfer] = time.monotonic()
        link.fetch(transfer)

    def _runs(self, ways: dict[int, RestoreMethod], link: KVFetcher) -> Iterator[tuple[Form, list[int]]]:
        """The link's blocks in order, as runs of neighbours in one form that take it at most about a piece's time."""
        ready_blocks = self._ready_blocks()
        loaded = [block for block, restore_method in ways.items() if restore_method != "recompute"]
        taken = 0
        while taken < len(loaded):
            first = loaded[taken]
            form: Form = "hidden" if ways[first] == "hidden" else "kv"
            longest = link.blocks_per_fetch(self._engine.store if form == "kv" else self._engine.hidden.store)
            if form == "hidden":
                # Projecting cannot start before the first run has come, nor end before the last, so those are short.
                longest = min(longest, 1 + self._hidden_blocks_requested, 1 + (len(loaded) - taken) // 3)
            run = [first]
            for block in loaded[taken + 1 : taken + longest]:
                if abs(block - run[-1]) != 1 or ways[block] != form or (block < ready_blocks) != (first < ready_blocks):
                    break
                run.append(block)
            taken += len(run)
            yield form, sorted(run)

    def _take_over(self, situation: RestoreInputs, link: KVFetcher) -> None:
        """With nothing left unclaimed, the processor takes the first blocks in transfers if it would be sooner."""
        transfers = sorted(self._transfers, key=lambda transfer: transfer.start)
        tokens = sum(transfer.end - transfer.start for transfer in transfers)
        own_s = situation.link_wait_s * sum(t.pending_bytes for t in transfers) / link.pending_bytes
        outstanding = situation._replace(
            start=transfers[0].start,
            tokens=tokens,
            kv_token_s=own_s / tokens,
            link_wait_s=situation.link_wait_s - own_s,
            processor_wait_s=max(0.0, situation.processor_wait_s - situation.receiving_share * own_s),
        )
        plan = plan_restore(outstanding)
        if plan.recompute and plan.cost_s < 0.9 * plan_restore(outstanding, "kv").cost_s:
            self._to_recompute = min(self._next_chunk(plan.recompute), blocks_for(situation.compute.chunk_tokens))
            while transfers and len(self._unclaimed) < self._to_recompute:
                self._take_back([transfers.pop(0)])

    def _take_back(self, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            if self._link:
                self._link.withdraw(transfer)
            self._forget(transfer, arrived_tokens=0)
            self._unclaimed += range(transfer.start // BLOCK_TOKENS, blocks_for(transfer.end))
        self._unclaimed.sort()

    def _on_end(self, transfer: Transfer, problem: str | None) -> None:
        if problem:
            self.give_up_source(problem)
            return
        self._forget(transfer, arrived_tokens=transfer.end - transfer.start)
        self._received[transfer.form] += transfer.end - transfer.start
        self._compressed |= transfer.encoding == "lossless"
        self._sequence.private |= transfer.encoding in ("int8", "fp8")
        if transfer.form == "hidden":
            self._projections.append(Projection(transfer.start, transfer.end, transfer.store))
        self._replan()

    def _forget(self, transfer: Transfer, arrived_tokens: int) -> None:
        assert self._link
        self._sequence.spans.add("transfer", self._transfers.pop(transfer), arrived_tokens, self._link.transport)
        self._wire_bytes[transfer.form] += transfer.wire_bytes
        if transfer.wire_bytes:
            self._engine.note_progress()

    def _give_up_silent_link(self) -> None:
        problem = f"nothing arrived for {STALL_S:g} s"
        if self._link:
            self._link.close(problem)  # so that the next request dials anew
        self.give_up_source(problem)

    def _report(self) -> None:
        if not self._reported:
            self._reported, got, sizes = True, self._received, self._wire_bytes
            fetched = Fetched(
                job=self._sequence.job.id,
                kv=got["kv"],
                hidden=got["hidden"],
                transport=self._link.transport if self._link and sizes.total() else "",
                wire_bytes=sizes.total(),
                hidden_bytes=sizes["hidden"],
                compressed=self._compressed,
                problem=self._problem,
                unfinished=self._unfinished(),
            )
            self._on_fetched(fetched)

    def _unfinished(self) -> tuple[Activity, ...]:
        waiting: dict[Activity, int] = {"projection": len(self._projections), "recompute": len(self._unclaimed)}
        return tuple(activity for activity, count in waiting.items() if count or activity in self._working)

    def _encoding(self, link: KVFetcher) -> tuple[Encoding, float]:
        if self._forms:
            return "plain", 1.0
        codec = self._sequence.job.codec if self._sizes.value_bytes > 1 else "exact"
        ratio = self._sizes.wire_ratio(codec != "exact", link.meter.costs, len(self._engine.batcher.streams))
        return codec if codec != "exact" else "lossless" if ratio < 1 else "plain", ratio

    def _owed(self) -> list[Transfer]:
        """The transfers that only the link is holding up."""
        return [transfer for transfer in self._transfers if transfer.end <= self._ready_end]

    def _silence_s(self) -> float:
        if self._link is None:
            return time.monotonic() - self._owed_since
        return time.monotonic() - max(self._owed_since, self._link.last_arrival_at) if self._owed() else 0.0

    def _ready_blocks(self) -> int:
        return blocks_for(self._ready_end)

    def _tokens_of(self, blocks: list[int]) -> tuple[int, int]:
        return blocks[0] * BLOCK_TOKENS, min((blocks[-1] + 1) * BLOCK_TOKENS, self.end)
