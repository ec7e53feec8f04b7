"""Exposes one job's blocks to the outbound links, which send each layer to a peer as soon as it is written."""

from collections.abc import Callable

from kvrelay.cache.keys import BLOCK_TOKENS, PAGED_FORMS, Form, blocks_for
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import AddOffer, RemoveOffer
from kvrelay.engine.events import Export
from kvrelay.engine.step import BlockIds
from kvrelay.engine.storage import CacheStorage
from kvrelay.transport.outbound import OfferedBlocks


class KVSender:
    """This is a `KVSource` for transport/outbound.py. Tensor-parallel followers send their own heads."""

    def __init__(self, export: Export, storage: CacheStorage, followers: Followers) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self.was_read = False
        self._export = export
        self._storage = storage
        self._followers = followers
        self._written = [export.written] * (export.stage_layers or len(storage.layout.states))
        self._is_complete = False
        self._pools = {form: storage.stage_pool(form, export.stage_layers) for form in PAGED_FORMS}
        self._closed = False
        self._tell_followers()

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        self.was_read = True
        return None if self._closed else self._offered(form)

    def on_layer_written(self, layer: int, tokens: int) -> None:
        self._written[layer] = tokens
        self._notify()

    def on_layers_written(self, tokens: int, blocks: BlockIds) -> None:
        self._export = self._export._replace(blocks=blocks)
        self._written = [tokens] * len(self._written)
        self._notify()

    def complete(self) -> None:
        self._is_complete = True
        if self._export.blocks.snapshot:
            self._tell_followers()
        self._notify()

    def close(self) -> None:
        """Stop sending, because the blocks are about to be freed."""
        self._closed = True
        self._followers.broadcast(RemoveOffer(self._export.job))
        self._notify()

    def _offered(self, form: Form) -> OfferedBlocks:
        export, storage = self._export, self._storage
        match form:
            case "hidden" if export.stage_layers:
                store = storage.stage_hidden[export.job]
                return OfferedBlocks(store, range(blocks_for(export.tokens)), self._written[:1], export.tokens)
            case "hidden":
                return OfferedBlocks(storage.hidden, export.blocks.hidden, self._written[1:], export.hidden_end)
            case "snapshot":
                slots, written = export.blocks.snapshot, BLOCK_TOKENS if self._is_complete else 0
                layers = len(storage.snapshots.layers)
                return OfferedBlocks(storage.snapshots, slots, [written] * layers, BLOCK_TOKENS * len(slots))
            case "kv":
                return OfferedBlocks(self._pools[form], export.blocks.kv, self._written_in(form), export.tokens)
            case "window":
                pool, blocks = self._pools[form], export.blocks.window
                return OfferedBlocks(pool, blocks, self._written_in(form), export.tokens, export.window_start)

    def _written_in(self, form: Form) -> list[int]:
        places = zip(self._written, self._storage.layout.places, strict=False)
        return [tokens for tokens, place in places if place[0] == form]

    def _tell_followers(self) -> None:
        if self._followers:
            export, blocks = self._export, self._export.blocks
            offer = AddOffer(
                export.job,
                list(blocks.kv),
                export.written,
                export.tokens,
                list(blocks.window),
                list(blocks.snapshot),
                has_snapshot=self._is_complete,
            )
            self._followers.broadcast(offer)

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()
