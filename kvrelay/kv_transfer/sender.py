"""Exposes one job's blocks to the outbound links, which send each layer to a peer as soon as it is written."""

from collections.abc import Callable

from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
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
        self._written = [export.written] * (export.stage_layers or len(storage.kv.layers))
        self._snapshot_written = [0] * len(storage.snapshots.layers)
        self._kv = storage.kv.first_layers(export.stage_layers) if export.stage_layers else storage.kv
        self._closed = False
        followers.broadcast(AddOffer(export.job, list(export.blocks.kv), export.written, export.tokens))

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        self.was_read = True
        if self._closed:
            return None
        export, store = self._export, self._storage.stores[form]
        match form:
            case "hidden" if export.stage_layers:
                store = self._storage.stage_hidden[export.job]
                return OfferedBlocks(store, range(blocks_for(export.tokens)), self._written[:1], export.tokens)
            case "kv":
                return OfferedBlocks(self._kv, export.blocks.kv, self._written, export.tokens)
            case "hidden":
                return OfferedBlocks(store, export.blocks.hidden, self._written[1:], export.hidden_end)
            case "snapshot":
                return OfferedBlocks(
                    store, export.blocks.snapshot, self._snapshot_written, BLOCK_TOKENS * len(export.blocks.snapshot)
                )

    def on_layer_written(self, layer: int, tokens: int) -> None:
        self._written[layer] = tokens
        self._notify()

    def on_layers_written(self, tokens: int, blocks: BlockIds) -> None:
        self._export = self._export._replace(blocks=blocks)
        self._written = [tokens] * len(self._written)
        self._notify()

    def complete(self) -> None:
        self._snapshot_written = [BLOCK_TOKENS] * len(self._snapshot_written)
        self._notify()

    def close(self) -> None:
        """Stop sending, because the blocks are about to be freed."""
        self._closed = True
        self._followers.broadcast(RemoveOffer(self._export.job))
        self._notify()

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()
