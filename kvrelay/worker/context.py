"""The parts of a worker that its gateway connections share, and the status that they report."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.distributed.links import Links
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import State
from kvrelay.kv_transfer.connector import KVConnector
from kvrelay.kv_transfer.disk_upgrade import DiskUpgrade
from kvrelay.protocol.messages import StatusReply, WorkerState
from kvrelay.results import LinkStatus, TierStatus
from kvrelay.routing.prefixes import Level
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import Peer
from kvrelay.worker.weights.loader import WeightLoader

CacheChanges = dict[Level, dict[bytes, bool]]
"""For each cache, the keys that a gateway has yet to hear of, and whether each is now cached."""


@dataclass
class WorkerContext:
    peer: Peer
    engine: Engine
    connector: KVConnector
    disk_upgrade: DiskUpgrade
    links: Links
    rate_limiter: RateLimiter
    ucx: Ucx | None
    shares_pool: bool
    secret: bytes
    weight_loader: WeightLoader
    state: WorkerState
    subscribers: dict[Callable[[], None], CacheChanges] = field(default_factory=dict)
    """Each connected gateway has a function that sends it an update, and the cache changes for that update."""

    def change_state(self, **changes: object) -> None:
        if (state := replace(self.state, **changes)) != self.state:
            self.state = state
            for send_update in self.subscribers:
                send_update()

    def on_cache_change(self, level: Level, key: bytes, cached: bool) -> None:
        for changes in self.subscribers.values():
            changes[level][key] = cached

    def cached_keys(self) -> CacheChanges:
        """Return all that is cached, as the changes for a gateway that has just connected."""
        engine = self.engine
        return {
            "pool": dict.fromkeys(engine.cache.findable_keys(), True),
            **{tier.name: dict.fromkeys(tier.findable_keys(), True) for tier in engine.tiers},
        }

    def status(self, query: str) -> StatusReply:
        engine = self.engine
        links = [
            LinkStatus(
                source=peer.worker,
                target=self.peer.worker,
                transport=link.transport,
                wire_bytes=link.wire_bytes,
                bytes_per_s=1 / link.meter.costs.byte_s,
                latency_s=link.meter.costs.message_s,
                fallback=link.fallback,
                receiving_byte_s=link.meter.costs.receiving_byte_s,
            )
            for peer, link in self.links.by_source.items()
            if link.alive
        ]
        tiers = [
            TierStatus(
                name=tier.name,
                tokens=tier.tree.blocks * BLOCK_TOKENS,
                bytes=tier.tree.size,
                capacity_bytes=tier.tree.capacity,
                bytes_per_s=1 / self.connector.tier_costs()[tier.name].byte_s,
                problem=tier.problem,
            )
            for tier in engine.tiers
        ]
        sequences = [*engine.scheduler.waiting, *engine.scheduler.admitted]
        return StatusReply(
            query=query,
            requests=len(sequences),
            prompts=sum(sequence.has_prompt_left for sequence in sequences),
            streams=sum(sequence.state is State.DECODING for sequence in sequences),
            calibration=engine.calibration,
            blocks_held=engine.cache.pool.held,
            blocks_cached=engine.cache.pool.idle,
            links=links,
            tiers=tiers,
        )
