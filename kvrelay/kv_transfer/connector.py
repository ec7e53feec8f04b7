"""The KV connector. It carries out the scheduler's I/O requests and reports their progress, and decides nothing."""

import time
from collections.abc import Callable

from kvrelay.distributed.followers import Followers
from kvrelay.engine import events
from kvrelay.engine.engine import Engine
from kvrelay.kv_transfer.offloader import Offloader
from kvrelay.kv_transfer.receiver import KVReceiver
from kvrelay.kv_transfer.sender import KVSender
from kvrelay.kv_transfer.tier_reader import TierReader
from kvrelay.protocol.job import residual_id
from kvrelay.results import TierName
from kvrelay.routing.costs import LinkCosts
from kvrelay.transport.meter import LinkMeter

UNMEASURED_TIER = LinkCosts(message_s=1e-4, byte_s=1e-9)
SLOW_TIER_RETRY_S = 60.0
"""A tier that is avoided for being slow gets no reads to show that it has recovered, so its price is then reset."""


class KVConnector:
    def __init__(self, engine: Engine, followers: Followers) -> None:
        self.senders: dict[str, KVSender] = {}
        """Outbound links look up the job that a peer's fetch names here."""
        self.offloader = Offloader(engine)
        self._engine = engine
        self._followers = followers
        self._receivers: dict[str, KVReceiver] = {}
        self._tiers = {tier.name: tier for tier in engine.tiers}
        self._tier_meters = {name: LinkMeter() for name in self._tiers}
        for meter in self._tier_meters.values():
            meter.costs = UNMEASURED_TIER
        engine.connector = self

    def open_receiver(self, job: str, offer: str | None = None) -> KVReceiver:
        """Prepare for a job's restore. The caller attaches a link to the receiver once it has one."""
        self._receivers[job] = KVReceiver(self._engine, job, offer or job)
        return self._receivers[job]

    def handle(self, request: events.IORequest) -> None:
        match request:
            case events.Export():
                self.senders[request.job] = KVSender(request, self._engine.storage, self._followers)
            case events.ExportComplete(job):
                self.senders[job].complete()
            case events.OpenStage(job, tokens):
                self.open_receiver(job)  # The first stage has no link, but its restore is polled all the same.
                self._engine.storage.open_stage(job, tokens)
            case events.ExportProgress(job, tokens, blocks):
                self.senders[job].on_layers_written(tokens, blocks)
            case events.OpenTier(job, name):
                tier, meter = self._tiers[name], self._tier_meters[name]
                promotes = tier is not self._engine.tiers[0]
                self.open_receiver(job).link = TierReader(tier, meter, request, self._engine.storage, promotes)
            case events.Fetch():
                self._receivers[request.job].start(request)
            case events.Withdraw(fetch):
                self._receivers[fetch.job].withdraw(fetch)
            case events.Poll(job, after_s):
                self._receivers[job].poll(after_s)
            case events.CloseLink(job, problem):
                if link := self._receivers[job].link:
                    link.close(problem)
            case events.CloseRestore(job, completed, residual_follows):
                receiver = self._receivers.pop(job)
                receiver.close()
                if residual_follows:
                    self.open_receiver(residual_id(job), offer=job).link = receiver.link
                if completed and isinstance(receiver.link, TierReader):
                    self.offloader.promote(receiver.link.opened, receiver.link.blocks_read())
            case events.Offload():
                self.offloader.submit(request)
            case events.Ended(job):
                self._receivers.pop(job, None)  # The job may have ended before its restore could begin.
                if sender := self.senders.pop(job, None):
                    sender.close()
            case events.Freed(job):
                self._engine.storage.received_hidden.pop(job, None)
                self._engine.storage.captured_hidden.pop(job, None)
                self._engine.storage.stage_hidden.pop(job, None)

    def on_layer_written(self, job: str, layer: int, tokens: int) -> None:
        if sender := self.senders.get(job):
            sender.on_layer_written(layer, tokens)

    def receiving_stopwatch(self) -> Callable[[], float]:
        shares_cores = self._engine.storage.kv.device.type == "cpu"
        links = {receiver.link for receiver in self._receivers.values() if receiver.link and shares_cores}
        before_s = sum(link.processor_s() for link in links)
        return lambda: sum(link.processor_s() for link in links) - before_s

    def tier_costs(self) -> dict[TierName, LinkCosts]:
        for meter in self._tier_meters.values():
            is_stale = time.monotonic() - meter.last_arrival_at > SLOW_TIER_RETRY_S
            if is_stale and meter.costs.byte_s > 100 * UNMEASURED_TIER.byte_s:
                meter.costs = UNMEASURED_TIER
        return {name: meter.costs for name, meter in self._tier_meters.items()}

    async def purge(self, keys: list[bytes]) -> None:
        """Forget these blocks and all that descend from them, in the pool and in every tier."""
        await self._engine.purge(keys)
        await self.offloader.purge(keys)
