"""A worker's links. It accepts peers that fetch its KV cache, and connects to the peers that it fetches from."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.errors import LinkError
from kvrelay.kernels.interface import Kernels
from kvrelay.models.model import Model
from kvrelay.results import Requirement
from kvrelay.timing import best_s
from kvrelay.transport.buffers import Buffer, DeviceBuffer, HostBuffer
from kvrelay.transport.channel import Channel, Listener, connect
from kvrelay.transport.handshake import HANDSHAKE_S
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.interfaces import public_address
from kvrelay.transport.mapping import MappedPools, export_pool
from kvrelay.transport.outbound import KVSource, OutboundLink, RateLimiter
from kvrelay.transport.pipe import Pipe, StampedPipe, TcpPipe
from kvrelay.transport.rdma import unmet_requirement
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import (
    MAX_PAYLOAD_BYTES,
    FromReceiver,
    FromSource,
    Hello,
    Identity,
    Peer,
    PoolHandle,
    Refusal,
    Welcome,
)
from kvrelay.version import VERSION

UCX_TRIAL_S = 5.0
"""The time that UCX has to carry a new link's first message."""
DIRECT_BYTES = 1 << 20
"""A probe of this size goes directly from GPU to GPU. UCX copies smaller messages through the host."""
STAGING_WINS_BELOW = 0.8
"""Staging must take under this share of the direct path's time. In a tie, the direct path spares the host's work."""
TIMED_TRIES = 3

log = logging.getLogger(__name__)


class _UcxFailure(LinkError):
    on_device = False
    """Whether UCX was using GPU memory when it failed."""


class TransferAgent:
    """Opens and accepts links. Payloads go over UCX if both ends have it and it works, and over TCP otherwise.

    UCX does not encrypt, so between two hosts it is used only if both addresses are private.
    On one host, the receiver also maps the source's pools, and plain KV cache needs no payloads.
    """

    def __init__(
        self,
        identity: Identity,
        secret: bytes,
        find_source: Callable[[str], KVSource | None],
        rate_limiter: RateLimiter,
        probe_buffer: Buffer | None = None,
        required: Requirement | None = None,
        device: Kernels | None = None,
    ) -> None:
        """`probe_buffer` is for speed tests. Without it, each link has a buffer of MAX_PAYLOAD_BYTES for its probes.

        With `device`, payloads stay in GPU memory on every link that supports it, unless staging them is faster.
        The two ends may differ, because UCX can transfer between any two kinds of memory.
        """
        self.links: dict[Peer, InboundLink] = {}
        self.files: dict[str, Path] = {}
        """The files that peers may read, by the name that they ask for."""
        self.identity = identity
        self._pools: dict[Form, PageStore] = {}
        self._secret = secret
        self._required = required
        self._device = device
        self._rate_limiter = rate_limiter
        self._probe_buffer = probe_buffer
        self._find_source = find_source
        self._boot_id = secrets.token_hex(16)
        self._listener = Listener(self._accept, FromReceiver, secret)
        self._connect_locks: WeakValueDictionary[Peer, asyncio.Lock] = WeakValueDictionary()
        self._ucx: Ucx | None = None

    async def start(self, worker: str, host: str, ucx: Ucx | None) -> Peer:
        self.host = host
        self._ucx = ucx
        return Peer(worker, self._boot_id, host, await self._listener.start(host))

    def share_pool(self, pool: PageStore, form: Form = "kv") -> None:
        """Let peers on this host map the pool that this form of KV cache is offered from, and map theirs to fill it.

        The pool's last block must be scratch.
        """
        if pool.is_mappable:
            self._pools[form] = pool

    async def link_to(self, peer: Peer) -> InboundLink:
        """Return the open link to a peer. Connect first if there is none or it has failed."""
        try:
            # The deadline includes the wait for the lock, so callers do not queue up behind a silent peer.
            async with asyncio.timeout(HANDSHAKE_S), self._connect_locks.setdefault(peer, asyncio.Lock()):
                for dead in [other for other, link in self.links.items() if not link.alive]:
                    del self.links[dead]
                if peer not in self.links:
                    self.links[peer] = await self._connect_best(peer)
                return self.links[peer]
        except TimeoutError as error:
            raise LinkError(f"no answer from {peer.worker} at {peer.host}:{peer.port} in {HANDSHAKE_S:g} s") from error

    def close(self) -> None:
        self._listener.close()
        for link in self.links.values():
            link.close()

    async def _connect_best(self, peer: Peer) -> InboundLink:
        try:
            return await self._connect_ucx(peer)
        except _UcxFailure as error:
            if self._required:
                raise
            link = await self._connect(peer, None)
            link.fallback = "; ".join(filter(None, [link.fallback, str(error)]))
            log.warning("KV cache from %s will travel over TCP: %s", peer.worker, error)
            return link

    async def _connect_ucx(self, peer: Peer) -> InboundLink:
        if self._ucx and (public := public_address(self.host, peer.host)):
            raise _UcxFailure(f"UCX does not encrypt, and {public} is a public address; start Ray on private ones")
        try:
            link = await self._connect(peer, self._ucx)
        except _UcxFailure as error:
            if not error.on_device:
                raise
            link = await self._connect(peer, self._ucx, staged=True)
            log.warning("KV cache from %s will be staged through host memory: %s", peer.worker, error)
            return link
        if isinstance(link.buffer, DeviceBuffer) and not link.mapped:
            return await self._staged_if_faster(peer, link)
        return link

    async def _staged_if_faster(self, peer: Peer, direct: InboundLink) -> InboundLink:
        """Open a staged link too, and keep the faster. Without GPUDirect, UCX copies GPU memory in small parts."""
        size = direct.piece_bytes
        with ExitStack() as close_direct, ExitStack() as close_staged:
            close_direct.callback(direct.close)
            direct_s = await _best_probe_s(direct, size)
            try:
                async with asyncio.timeout(UCX_TRIAL_S):  # A slow trial must not use up the working link's deadline.
                    staged = await self._connect(peer, self._ucx, staged=True)
                    close_staged.callback(staged.close)
                    # The receiver copies each piece to the GPU before it takes the next. The source's copy overlaps.
                    copy_s = best_s(lambda: direct.buffer.put(0, staged.buffer.get(0, size)), TIMED_TRIES)
                    staged_s = await _best_probe_s(staged, size) + copy_s
            except (LinkError, TimeoutError):
                staged_s = math.inf
            if staged_s >= STAGING_WINS_BELOW * direct_s:
                close_direct.pop_all()
                return direct
            close_staged.pop_all()
        log.warning(
            "KV cache from %s will be staged through host memory, which is %.1f times as fast as UCX on GPU memory",
            peer.worker,
            direct_s / staged_s,
        )
        return staged

    async def _connect(self, peer: Peer, ucx: Ucx | None, staged: bool = False) -> InboundLink:
        with ExitStack() as on_failure:
            channel: Channel[FromSource] = await connect(peer.host, peer.port, FromSource, self._secret)
            on_failure.callback(channel.close)
            tag = secrets.randbits(63)
            maps_pool = bool(self._pools) and peer.host == self.host
            channel.send(Hello(peer.boot_id, self.identity, ucx.address if ucx else None, tag, staged, maps_pool))
            answer = await channel.receive()
            if not isinstance(answer, Welcome):
                reason = answer.reason if isinstance(answer, Refusal) else f"it sent {answer}"
                raise LinkError(f"{peer.worker} refused to pair: {reason}")
            if ucx and answer.ucx_address:
                link = await self._try_ucx(ucx, channel, answer.ucx_address, tag, staged)
            else:
                link = self._inbound(channel, TcpPipe(channel), None)
            on_failure.callback(link.close)
            if problem := unmet_requirement(link.transport, self._required):
                raise LinkError(problem)
            await link.calibrate()
            if self._pools and answer.pools is not None:
                _map_pools(link, answer.pools, self._pools)
            on_failure.pop_all()
        return link

    async def _try_ucx(
        self, ucx: Ucx, channel: Channel[FromSource], address: bytes, tag: int, staged: bool
    ) -> InboundLink:
        device = None
        with ExitStack() as on_failure:
            try:
                async with asyncio.timeout(UCX_TRIAL_S):
                    pipe = await ucx.pipe(address, tag)
                    device = self._device_for(pipe, staged)
                    link = self._inbound(channel, pipe, device)
                    on_failure.callback(link.close)
                    await link.probe(0)
                    if device:
                        await link.probe(DIRECT_BYTES)
            except (LinkError, TimeoutError) as error:
                problem = str(error) or f"nothing arrived in {UCX_TRIAL_S:g} s"
                failure = _UcxFailure(f"UCX does not work on {ucx.devices} (UCX_NET_DEVICES): {problem}")
                failure.on_device = device is not None
                raise failure from error
            on_failure.pop_all()
        return link

    async def _accept(self, channel: Channel[FromReceiver]) -> None:
        with ExitStack() as cleanup:
            async with asyncio.timeout(HANDSHAKE_S):
                hello = await channel.receive()
                if not isinstance(hello, Hello):
                    return
                if reason := self._refusal_reason(hello):
                    channel.send(Refusal(reason))
                    return
                channel.send(Welcome(self._ucx.address if self._ucx else None, self._pools_for(hello)))
                pipe: Pipe = TcpPipe(channel)
                if self._ucx and hello.ucx_address:
                    pipe = await self._ucx.pipe(hello.ucx_address, hello.ucx_tag)
                cleanup.callback(pipe.close)
            new_buffer = partial(_new_buffer, self._device_for(pipe, hello.staged))
            probe_buffer = self._probe_buffer or new_buffer(MAX_PAYLOAD_BYTES)
            await OutboundLink(
                channel, StampedPipe(pipe), self._find_source, self._rate_limiter, probe_buffer, new_buffer, self.files
            ).run()

    def _inbound(self, channel: Channel[FromSource], pipe: Pipe, device: Kernels | None) -> InboundLink:
        return InboundLink(channel, StampedPipe(pipe), self._probe_buffer or _new_buffer(device, MAX_PAYLOAD_BYTES))

    def _device_for(self, pipe: Pipe, staged: bool) -> Kernels | None:
        return self._device if pipe.takes_device_memory and not staged else None

    def _pools_for(self, hello: Hello) -> dict[Form, PoolHandle] | str | None:
        if not (self._pools and hello.maps_pool):
            return None
        try:
            return {form: export_pool(pool) for form, pool in self._pools.items()}
        except LinkError as error:
            return str(error)

    def _refusal_reason(self, hello: Hello) -> str | None:
        if not secrets.compare_digest(hello.boot_id.encode(), self._boot_id.encode()):
            return "boot_id is not this worker's, so it has restarted"
        return self.identity.difference(hello.identity)


def agent_for(
    model: Model,
    secret: bytes,
    find_source: Callable[[str], KVSource | None],
    rate_limiter: RateLimiter,
    required: Requirement | None,
) -> TransferAgent:
    device = model.kernels if model.kernels.name == "triton" else None  # The torch kernels have no copy stream.
    return TransferAgent(identity_of(model), secret, find_source, rate_limiter, required=required, device=device)


def identity_of(model: Model) -> Identity:
    return Identity(
        version=VERSION,
        quantization=model.quantization.label if model.quantization else None,
        kv_cache_dtype=model.options.kv_cache_dtype,
        **asdict(model.fingerprint),
    )


def _map_pools(link: InboundLink, offered: dict[Form, PoolHandle] | str, pools: dict[Form, PageStore]) -> None:
    try:
        if isinstance(offered, str):
            raise LinkError(offered)
        if offered.keys() != pools.keys():
            raise LinkError(f"the source offered the pools {sorted(offered)}, and not {sorted(pools)}")
        largest = max(pools, key=lambda form: pools[form].bytes_per_token)
        link.use_pools(MappedPools(offered, pools[largest].device))
        link.calibrate_pool(pools[largest], largest)
    except LinkError as error:
        link.fallback = f"the two pools are on one host, but {error}"
        log.warning("KV cache will be packed and sent over %s: %s", link.transport, link.fallback)


async def _best_probe_s(link: InboundLink, size: int) -> float:
    return min([await link.probe(size) for _ in range(TIMED_TRIES)])


def _new_buffer(device: Kernels | None, size: int) -> Buffer:
    if device:
        try:
            return DeviceBuffer(size, device)
        except torch.OutOfMemoryError:
            log.warning("The device has no room for a link's buffer, so KV cache will be staged through host memory")
    return HostBuffer(size)
