"""The links of all of a worker's ranks to one source worker, used as one link."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import CloseLink, EndFetch, FetchHeads, QueryReply
from kvrelay.distributed.relay import Relay, relayed_name
from kvrelay.distributed.slices import RankSlice, Replicas, shares, slices_for
from kvrelay.routing.costs import LinkCosts
from kvrelay.transport.fetcher import KVFetcher, Transfer
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.wire import Peer


class FetchPlan:
    """Says where one rank gets its heads of each form that the ranks divide."""

    def __init__(self, rank: int, degree: int, source_degree: int, stores: Mapping[Form, PageStore]) -> None:
        self.rank, self.degree, self.source_degree = rank, degree, source_degree
        self.heads = {
            form: math.gcd(*(state.heads for state in store.states)) * store.slices
            for form, store in stores.items()
            if store.layers
        }
        self.slices: dict[Form, list[RankSlice]] = {
            form: list(slices_for(rank, degree, source_degree, heads)) for form, heads in self.heads.items()
        }
        self.replicas = {form: Replicas.of(rank, degree, heads) for form, heads in self.heads.items()}

    @property
    def source_ranks(self) -> list[int]:
        """The leader's first is the source's leader."""
        return list(dict.fromkeys(part.source_rank for slices in self.slices.values() for part in slices))

    @property
    def relaying_ranks(self) -> set[int]:
        return {replicas.before(self.rank) for replicas in self.replicas.values()} - {self.rank}


@dataclass
class _PendingTransfer:
    """What a transfer still waits for: its parts on this rank's links, and the followers' replies to `query`."""

    query: int
    parts: dict[Transfer, InboundLink] = field(default_factory=dict)
    awaits_followers: bool = False
    overdue_since: float | None = None
    """When the first part or reply arrived. From then on the others count as late, however busy other links are."""


class SlicedLink(KVFetcher):
    """One rank's links to a source worker, used as one link. Its speed is measured on the first of them.

    On the leader, it also starts and awaits the followers' fetches.
    """

    def __init__(
        self,
        source: Peer,
        plan: FetchPlan,
        links: dict[int, InboundLink],
        relay: Relay,
        relay_links: dict[int, InboundLink],
        followers: Followers,
    ) -> None:
        """`links` are by the source's rank. `relay_links` are by this worker's, and serve other sources too."""
        self._first = links[plan.source_ranks[0]]
        super().__init__(self._first.transport, self._first.meter)
        self.fallback = next((link.fallback for link in links.values() if link.fallback), None)
        self.on_closed: Callable[[str], None] = lambda _: None
        self._source = source
        self._plan = plan
        self._links = links
        self._relay = relay
        self._relay_links = relay_links
        self._followers = followers
        self._kv_share = shares(plan.degree, plan.source_degree, next(iter(plan.heads.values()))).busier_end
        self._pending: dict[Transfer, _PendingTransfer] = {}
        self._followers_bytes = 0
        self._replied_at = 0.0
        for link in links.values():
            link.on_closed = self.close

    @property
    def costs(self) -> LinkCosts:
        return self.meter.costs._replace(kv_share=self._kv_share)

    @property
    def last_arrival_at(self) -> float:
        times = [max(self._replied_at, *(link.last_arrival_at for link in self._links.values()))]
        for pending in self._pending.values():
            if pending.overdue_since:
                late = [link.last_arrival_at for link in pending.parts.values()]
                late += [self._replied_at] if pending.awaits_followers else []
                times.append(max(pending.overdue_since, min(late)))
        return min(times)

    @property
    def wire_bytes(self) -> int:
        """The bytes from the source to all ranks. Those that replicas pass on stay inside the worker."""
        return self._followers_bytes + sum(link.wire_bytes for link in self._links.values())

    def blocks_per_fetch(self, store: PageStore, form: Form) -> int:
        replicas = self._plan.replicas.get(form)
        return self._first.blocks_per_fetch(store, form) * (len(replicas.ranks) if replicas else 1)

    def processor_s(self) -> float:
        return sum(link.processor_s() for link in (*self._links.values(), *self._relay_links.values()))

    async def refresh(self) -> None:
        await self._first.refresh()

    def fetch(self, transfer: Transfer) -> None:
        """Fetch a form that the ranks divide in slices, on every rank. Hidden states go from leader to leader."""
        t, plan, query = transfer, self._plan, self._followers.new_query()
        if t.form in plan.heads:
            first_link, t.link_share = shares(plan.degree, plan.source_degree, plan.heads[t.form], len(t.blocks))
            t.contention = t.link_share / first_link
        self.fetch_own_heads(t, query)
        if t.form in plan.heads and self._followers:
            self._pending[t].awaits_followers = True
            command = FetchHeads(query, self._source, t.offer, t.form, t.start, t.end, list(t.blocks), t.encoding)
            replies = self._followers.call(command)
            if t.on_write:  # A follower may write the blocks until it replies, and only the leader can pin them.
                t.on_write(asyncio.wrap_future(replies))
            replies.add_done_callback(partial(self._on_replies, t))

    def fetch_own_heads(self, transfer: Transfer, query: int) -> None:
        """Start this rank's parts of a transfer. All ranks know it by the same `query`."""
        transfer.number = next(self._numbers)
        self._transfers[transfer.number] = transfer
        pending = self._pending[transfer] = _PendingTransfer(query)
        for part, link in self._parts(transfer, query):
            pending.parts[part] = link
            link.fetch(part)

    def withdraw(self, transfer: Transfer) -> None:
        self._transfers.pop(transfer.number, None)
        self._cancel_parts(transfer)

    def close(self, reason: str = "the link was closed") -> None:
        if self.alive:
            self.problem = reason
            self.on_closed(reason)
            for transfer in list(self._pending):
                self._finish(transfer, reason)
            self._followers.broadcast(CloseLink(self._source))
            for link in self._links.values():
                link.close(reason)

    def _parts(self, t: Transfer, query: int) -> Iterator[tuple[Transfer, InboundLink]]:
        """Yield this rank's parts of a transfer, each with its link, and offer the next replica those that it needs."""
        plan = self._plan
        if t.form not in plan.heads:
            yield replace(t, on_end=partial(self._on_part, t, None), parent=t), self._links[0]
            return
        replicas = plan.replicas[t.form]
        for rank in replicas.ranks:
            if not (indices := replicas.fetched_by(rank, len(t.blocks))):
                continue
            start, end = t.start + indices.start * BLOCK_TOKENS, min(t.end, t.start + indices.stop * BLOCK_TOKENS)
            is_passed_on = replicas.before(rank) != plan.rank  # The ring ends just before the rank that fetches.
            on_end = partial(self._on_part, t, rank if is_passed_on else None)
            part = replace(t, start=start, end=end, blocks=t.blocks[indices.start : indices.stop], on_end=on_end)
            if is_passed_on:
                self._relay.offer(query, rank, part, has_arrived=False)
            if rank == plan.rank:
                for source_rank, in_source, in_receiver in plan.slices[t.form]:
                    store, blocks = t.store.cut(in_receiver.count), in_receiver.block_indices(part.blocks)
                    yield replace(part, store=store, blocks=blocks, heads=in_source, parent=t), self._links[source_rank]
            else:
                name = relayed_name(query, rank)
                relayed = Transfer(name, t.form, 0, end - start, t.store, part.blocks, on_end, on_write=t.on_write)
                yield relayed, self._relay_links[replicas.before(plan.rank)]

    def _on_part(self, transfer: Transfer, fetched_by: int | None, part: Transfer, problem: str | None) -> None:
        """With `fetched_by`, the next replica waits for this part. A replica has one head, so a part is never cut."""
        pending = self._pending[transfer]
        del pending.parts[part]
        if fetched_by is not None and not problem:
            self._relay.offer(pending.query, fetched_by, part, has_arrived=True)
        self._on_progress(transfer, problem)

    def _on_replies(self, transfer: Transfer, call: Future[list[QueryReply]]) -> None:
        replies = call.result()
        size = sum(reply.wire_bytes for reply in replies)
        self._followers_bytes += size
        if broken := next((reply.problem for reply in replies if reply.link_broken), None):
            self.close(broken)
        elif transfer in self._pending:
            self._pending[transfer].awaits_followers = False
            self._replied_at = time.monotonic()
            transfer.wire_bytes += size
            self._on_progress(transfer, next((reply.problem for reply in replies if reply.problem), None))

    def _on_progress(self, transfer: Transfer, problem: str | None) -> None:
        pending = self._pending[transfer]
        pending.overdue_since = pending.overdue_since or time.monotonic()
        if problem or not (pending.parts or pending.awaits_followers):
            self._finish(transfer, problem)

    def _finish(self, transfer: Transfer, problem: str | None) -> None:
        if problem or self._plan.rank == 0:
            self._cancel_parts(transfer)
        else:  # The next replica may still need this follower's offers. The leader's EndFetch withdraws them.
            del self._pending[transfer]
        self._end(transfer.number, problem)

    def _cancel_parts(self, transfer: Transfer) -> None:
        if not (pending := self._pending.pop(transfer, None)):
            return
        for part, link in pending.parts.items():
            link.withdraw(part)
        self._relay.end(pending.query)
        if pending.awaits_followers or self._relay_links:
            self._followers.broadcast(EndFetch(pending.query))
