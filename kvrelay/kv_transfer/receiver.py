"""Runs one restore's fetches on a link or a tier, and reports their progress to the scheduler."""

import asyncio
from functools import partial
from typing import Any

from kvrelay.cache.keys import Form, blocks_for
from kvrelay.engine.engine import Engine
from kvrelay.engine.events import Fetch, FetchProgress, LinkState, RestoreProgress
from kvrelay.transport.fetcher import KVFetcher, Transfer


class KVReceiver:
    def __init__(self, engine: Engine, job: str, offer: str) -> None:
        """`offer` is the id of the job that holds the KV cache on the source."""
        self.link: KVFetcher | None = None
        self._engine = engine
        self._job = job
        self._offer = offer
        self._transfers: dict[Fetch, Transfer] = {}
        self._writes: dict[asyncio.Future[Any], Fetch] = {}
        self._timer: asyncio.Handle | None = None
        self._closed = False

    def start(self, fetch: Fetch) -> None:
        assert self.link
        first, end = fetch.indices.start, fetch.indices.stop
        storage, model = self._engine.storage, self._engine.model
        match fetch.form:
            case "kv":
                store = storage.kv.first_layers(fetch.stage_layers) if fetch.stage_layers else storage.kv
                blocks = fetch.blocks.kv[first:end]
            case "hidden" if fetch.stage_layers:
                store, blocks = storage.stage_hidden[self._job], tuple(range(first, end))
            case "snapshot":
                store, blocks = storage.snapshots, fetch.blocks.snapshot
            case "hidden":  # Hidden states wait in a buffer of their own until a step projects them.
                store = model.new_store(model.hidden_states, end - first, touch=False)
                blocks = tuple(range(end - first))
        on_end = partial(self._on_end, fetch)
        self._transfers[fetch] = transfer = Transfer(
            self._offer, fetch.form, fetch.start, fetch.end, store, blocks, on_end, fetch.encoding, fetch.wire_ratio
        )
        if fetch.form == "kv":
            transfer.on_write = partial(self._on_write, fetch, blocks)
        self.link.fetch(transfer)

    def withdraw(self, fetch: Fetch) -> None:
        assert self.link
        if transfer := self._transfers.get(fetch):
            self.link.withdraw(transfer)
            self._forget(fetch)
            for write, written in self._writes.items():
                if written is fetch:  # The restore can recompute in these blocks as soon as they are unpinned.
                    write.add_done_callback(lambda _: self.report())

    def poll(self, after_s: float) -> None:
        self._cancel_timer()
        if after_s:
            self._timer = asyncio.get_running_loop().call_later(after_s, self.report)
        else:
            self.report()

    def close(self) -> None:
        self._closed = True
        self._cancel_timer()

    def report(self, arrived: Fetch | None = None, problem: str | None = None) -> None:
        if self._closed:
            return
        link = self.link
        written = set(self._writes.values())
        fetches = {f: FetchProgress(t.pending_bytes, t.wire_bytes, f in written) for f, t in self._transfers.items()}
        if link:
            progress = RestoreProgress(self._link_state(link), fetches, arrived, problem or link.problem)
        else:
            progress = RestoreProgress(None, fetches, arrived, problem)
        if arrived:
            self._forget(arrived)
        with self._engine.commands() as scheduler:
            scheduler.on_restore_progress(self._job, progress)

    def _link_state(self, link: KVFetcher) -> LinkState:
        stores = self._engine.storage.stores
        forms: tuple[Form, ...] = ("kv", "hidden")
        return LinkState(
            transport=link.transport,
            costs=link.costs,
            last_arrival_at=link.last_arrival_at,
            pending_bytes=link.pending_bytes,
            piece_bytes=link.piece_bytes,
            blocks_per_fetch={form: link.blocks_per_fetch(stores[form], form) for form in forms},
            most_unready_blocks=blocks_for(self._engine.scheduler.costs.chunk_tokens),
        )

    def _on_write(self, fetch: Fetch, blocks: tuple[int, ...], write: asyncio.Future[Any]) -> None:
        """Keep the blocks out of the pool until the write has ended, whatever becomes of the job."""
        self._writes[write] = fetch
        pinned = self._engine.scheduler.pin(blocks)

        def release(_: object) -> None:
            del self._writes[write]
            with self._engine.commands() as scheduler:
                scheduler.unpin(pinned)

        write.add_done_callback(release)

    def _on_end(self, fetch: Fetch, transfer: Transfer, problem: str | None) -> None:
        if problem:
            self.report(problem=problem)
            return
        if fetch.form == "hidden" and not fetch.stage_layers:
            self._engine.storage.received_hidden.setdefault(self._job, {})[fetch.start] = transfer.store
        self.report(arrived=fetch)

    def _forget(self, fetch: Fetch) -> None:
        if self._transfers.pop(fetch).wire_bytes:
            self._engine.record_progress()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
