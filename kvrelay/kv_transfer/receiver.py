"""Runs one restore's fetches on a link or a tier, and reports their progress to the scheduler."""

import asyncio
from functools import partial
from typing import Any

from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
from kvrelay.cache.pages import PageStore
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
        self._transfers: dict[Fetch, list[Transfer]] = {}
        """A fetch of KV cache has a transfer for each pool that it writes."""
        self._unfinished: set[Transfer] = set()
        self._writes: dict[asyncio.Future[Any], Fetch] = {}
        self._timer: asyncio.Handle | None = None
        self._closed = False

    def start(self, fetch: Fetch) -> None:
        assert self.link
        self._transfers[fetch] = transfers = self._transfers_of(fetch)
        self._unfinished.update(transfers)
        for transfer in transfers:
            self.link.fetch(transfer)
        if not transfers:  # A stage's earlier layers may all be windowed, and these tokens behind the window.
            asyncio.get_running_loop().call_soon(self._report_if_arrived, fetch)

    def withdraw(self, fetch: Fetch) -> None:
        assert self.link
        if fetch in self._transfers:
            for transfer in self._transfers[fetch]:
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
        fetches = {
            fetch: FetchProgress(
                pending_bytes=sum(transfer.pending_bytes for transfer in transfers if transfer in self._unfinished),
                wire_bytes=sum(transfer.wire_bytes for transfer in transfers),
                is_writing=fetch in written,
            )
            for fetch, transfers in self._transfers.items()
        }
        if link:
            progress = RestoreProgress(self._link_state(link), fetches, arrived, problem or link.problem)
        else:
            progress = RestoreProgress(None, fetches, arrived, problem)
        if arrived:
            self._forget(arrived)
        with self._engine.commands() as scheduler:
            scheduler.on_restore_progress(self._job, progress)

    def _transfers_of(self, fetch: Fetch) -> list[Transfer]:
        storage, model, indices = self._engine.storage, self._engine.model, fetch.indices
        if fetch.form == "hidden" and fetch.stage_layers:
            return [self._transfer(fetch, "hidden", indices, storage.stage_hidden[self._job], tuple(indices))]
        if fetch.form == "hidden":  # Hidden states wait in a buffer of their own until a step projects them.
            store = model.new_store(model.hidden_states, len(indices), touch=False)
            return [self._transfer(fetch, "hidden", indices, store, tuple(range(len(indices))))]
        tables = {"kv": fetch.blocks.kv, "window": fetch.blocks.window, "snapshot": fetch.blocks.snapshot}
        transfers = []
        for form, part in fetch.targets:
            if (pool := storage.stage_pool(form, fetch.stage_layers)).bytes_per_token:
                blocks = tables[form][part.start : part.stop]
                transfers.append(self._transfer(fetch, form, part, pool, blocks))
                transfers[-1].on_write = partial(self._on_write, fetch, form, blocks)
        return transfers

    def _transfer(self, fetch: Fetch, form: Form, part: range, store: PageStore, blocks: tuple[int, ...]) -> Transfer:
        start, on_end = part.start * BLOCK_TOKENS, partial(self._on_end, fetch)
        return Transfer(self._offer, form, start, fetch.end, store, blocks, on_end, fetch.encoding, fetch.wire_ratio)

    def _link_state(self, link: KVFetcher) -> LinkState:
        stores = self._engine.storage.stores
        forms: tuple[Form, ...] = ("kv", "hidden", "window") if self._engine.cache.windows else ("kv", "hidden")
        return LinkState(
            transport=link.transport,
            costs=link.costs,
            last_arrival_at=link.last_arrival_at,
            pending_bytes=link.pending_bytes,
            piece_bytes=link.piece_bytes,
            blocks_per_fetch={form: link.blocks_per_fetch(stores[form], form) for form in forms},
            most_unready_blocks=blocks_for(self._engine.scheduler.costs.chunk_tokens),
        )

    def _on_write(self, fetch: Fetch, form: Form, blocks: tuple[int, ...], write: asyncio.Future[Any]) -> None:
        """Keep the blocks out of the pool until the write has ended, whatever becomes of the job."""
        self._writes[write] = fetch
        pinned = self._engine.scheduler.pin(blocks, form)

        def release(_: object) -> None:
            del self._writes[write]
            with self._engine.commands() as scheduler:
                scheduler.unpin(pinned, form)

        write.add_done_callback(release)

    def _on_end(self, fetch: Fetch, transfer: Transfer, problem: str | None) -> None:
        if problem:
            self.report(problem=problem)
            return
        if fetch.form == "hidden" and not fetch.stage_layers:
            self._engine.storage.received_hidden.setdefault(self._job, {})[fetch.start] = transfer.store
        self._unfinished.discard(transfer)
        self._report_if_arrived(fetch)

    def _report_if_arrived(self, fetch: Fetch) -> None:
        if fetch in self._transfers and self._unfinished.isdisjoint(self._transfers[fetch]):
            self.report(arrived=fetch)

    def _forget(self, fetch: Fetch) -> None:
        transfers = self._transfers.pop(fetch)
        self._unfinished.difference_update(transfers)
        if any(transfer.wire_bytes for transfer in transfers):
            self._engine.record_progress()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
