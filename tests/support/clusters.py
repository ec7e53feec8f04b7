"""A whole cluster on the test's own event loop: real workers, sockets and servers, but no Ray."""

import asyncio
import copy
import tempfile
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace as replace_fields

from kvrelay import AsyncClient
from kvrelay.api.listeners import listen
from kvrelay.api.server import follow_roster, new_service
from kvrelay.api.service import Service
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.cache.keys import BLOCK_TOKENS, CacheNamespace
from kvrelay.distributed.follower import Follower
from kvrelay.distributed.followers import Followers
from kvrelay.engine.engine import Engine
from kvrelay.engine.launched import LaunchedStep
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Roster
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.protocol.messages import Reset
from kvrelay.settings import Settings
from kvrelay.worker.loading import load_engine, load_shard, open_tiers
from kvrelay.worker.resources import ResourceShare
from kvrelay.worker.worker import Worker, compute_thread
from tests.support.engines import fix_costs, load

GREEDY = {"temperature": 0, "ignore_eos": True}
SPLIT = GREEDY | {"route": "remote", "restore": "kv"}
STEP_BY_STEP = {"speculation": "off"}
"""Many tests count steps, so a cluster speculates only if its test asks."""
SECRET = b"the tests' own"


@dataclass
class Front:
    """One gateway."""

    client: AsyncClient
    address: str
    url: str
    service: Service


class LocalCluster:
    """It is its gateways' directory, and has the first one's fields. Nothing restarts a worker but the test."""

    def __init__(self, stack, folder, pool_tokens, dtype, valve, ucx, link_limit, settings):
        self.workers = {}
        self.followers = {}
        self.overlap = self.shares_pools = self.pipelines = self.own_models = False
        self._infos = {}
        self._stack, self._folder, self._valve, self._ucx = stack, folder, valve, ucx
        self.state = settings.get("state_dir") or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stated = Settings(model="tiny", **STEP_BY_STEP | settings | {"state_dir": self.state})
        precision = stated.model_dump(include={"quantization", "kv_cache_dtype"}, exclude_defaults=True)
        model = load(folder, dtype, "auto", stated.pool_form, **precision)
        load_again = partial(load.__wrapped__, folder, dtype, "auto", stated.pool_form, **precision)
        own = {"model": str(folder), "dtype": dtype, "pool_tokens": pool_tokens, "link_limit": link_limit}
        self._settings = stated.model_copy(update=own)
        # A recurrent model keeps a step's drafts until they are verified, so two workers cannot step the same one.
        keeps_drafts = stated.speculation == "auto" and bool(model.snapshot_states)
        self._new_worker = lambda name, role, other, spare_bytes: Worker(
            name,
            role,
            Engine(
                other or (load_again() if self.own_models or keeps_drafts else model),
                pool_tokens,
                tiers=open_tiers(name, stated),
                speculates=stated.speculation == "auto",
                draft_model=load(Path(stated.draft_model)) if stated.draft_model else None,
            ),
            SECRET,
            self.state,
            (),
            link_limit,
            spare_bytes=spare_bytes,
        )

    async def start(self, name, model=None, spare_bytes=None):
        role = name.split("-")[0]
        alone = self._settings.degree(role) == 1
        worker = self._new_worker(name, role, model, spare_bytes) if alone else await self._new_group(name, role)
        self.workers[name] = worker
        if self.overlap:
            worker.engine.scheduler.config = worker.engine.scheduler.config._replace(overlap=True)
        await worker.start("127.0.0.1", self._ucx, self.shares_pools)
        self._stack.callback(worker.compute.shutdown)
        self._stack.callback(worker.close)
        info = replace(worker.info, processor=name) if self.pipelines else worker.info
        if self._valve and info.role == "prefill":
            port = await self._stack.enter_async_context(self._valve.in_front_of(info.peer.port))
            info = replace(info, peer=replace_fields(info.peer, port=port))
        self._infos[name] = info
        return worker

    async def _new_group(self, name, role):
        settings, addresses = self._settings, []
        share = ResourceShare("cpu", (), 64 << 30, 0.0, has_neighbours=self.shares_pools)
        self.followers[name] = []
        for rank in range(1, settings.degree(role)):
            ranks, compute = TensorParallelGroup(rank, settings.degree(role)), compute_thread(1)
            shard = partial(load_shard, settings, share, ranks)
            follower = Follower(name, ranks, shard, compute, SECRET, settings.link_limit)
            # In place of its process ending, which is what frees a leader that waits for it.
            follower.ended.add_done_callback(lambda _, r=ranks, c=compute: c.submit(setattr, r, "process_group", None))
            self._stack.callback(follower.close)
            self.followers[name].append(follower)
            addresses.append(await follower.start("127.0.0.1", self._ucx, self.shares_pools))
        followers = await Followers.connect(addresses, "127.0.0.1", SECRET)
        engine = await asyncio.to_thread(load_engine, name, settings, share, followers)
        return Worker(name, role, engine, SECRET, self.state, (), settings.link_limit, followers=followers)

    async def add_gateway(self, client_options=None, **settings):
        settings = Settings(model="tiny", grpc_port=0, http_port=0, **settings)
        service = new_service(settings, Tokenizer(self._folder), SECRET, self)
        self._stack.callback(service.gateway.close)
        await service.gateway.connect(self.roster().workers)
        self._stack.callback(asyncio.create_task(follow_roster(service.gateway, self)).cancel)
        addresses = await self._stack.enter_async_context(listen(service))
        client = await self._stack.enter_async_context(AsyncClient(addresses.grpc, **client_options or {}))
        return Front(client, addresses.grpc, addresses.http, service)

    def roster(self):
        return Roster(tuple(self._infos.values()), {})

    def contexts(self, call):
        return call(ContextStore(self.state))

    def stop(self):
        self._infos.clear()


@asynccontextmanager
async def local_cluster(
    folder,
    *,
    prefill=1,
    decode=1,
    pool_tokens=4096,
    dtype="float32",
    valve=None,
    ucx=None,
    link_limit=None,
    overlap=False,
    shares_pools=False,
    pipelines=False,
    own_models=False,
    **settings,
):
    async with AsyncExitStack() as stack:
        cluster = LocalCluster(
            stack,
            folder,
            pool_tokens,
            dtype,
            valve,
            ucx,
            link_limit,
            {name: value for name, value in settings.items() if name != "client_options"},
        )
        cluster.overlap, cluster.shares_pools, cluster.pipelines = overlap, shares_pools, pipelines
        cluster.own_models = own_models  # Workers otherwise share one model, and so its LoRA adapters.
        for role, count in (("prefill", prefill), ("decode", decode)):
            for index in range(count):
                await cluster.start(f"{role}-{index}")
        vars(cluster).update(vars(await cluster.add_gateway(prefill=prefill, **settings)))
        yield cluster


class Valve:
    """A slow link: a TCP relay that lets a set number of the source's bytes through, then holds the rest."""

    def __init__(self):
        self.holding = asyncio.Event()
        self._allowance = float("inf")
        self._opened = asyncio.Event()
        self._writers = []

    def allow(self, count):
        self._allowance = count
        self._opened.clear()

    def open(self):
        self._allowance = float("inf")
        self._opened.set()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()
        self.open()

    @asynccontextmanager
    async def in_front_of(self, port):
        async def relay(from_receiver, to_receiver):
            from_source, to_source = await asyncio.open_connection("127.0.0.1", port)
            self._writers += [to_receiver, to_source]
            with suppress(asyncio.CancelledError):  # asyncio would log it when the test ends
                await asyncio.gather(
                    self._pump(from_receiver, to_source, False), self._pump(from_source, to_receiver, True)
                )

        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            self.cut()

    async def _pump(self, reader, writer, metered):
        with suppress(OSError):
            while content := await reader.read(4096):
                if metered and len(content) > self._allowance:
                    self.holding.set()
                    await self._opened.wait()
                self._allowance -= metered * len(content)
                if not writer.is_closing():
                    writer.write(content)
        writer.close()


class Brake:
    """Holds a worker's engine before each step, as a slow device would, so that a test can act mid-stream."""

    def __init__(self, worker, steps=0):
        self.holding = False
        self._steps, self._released = steps, threading.Event()
        watch_steps(worker, self._before_step)

    def _before_step(self, step):
        self._steps -= 1
        if self._steps < 0:
            self.holding = True
            self._released.wait(60)

    async def held(self):
        await eventually(lambda: self.holding, "the worker reached the brake")

    def release(self):
        self._released.set()


async def eventually(condition, what, timeout_s=30):
    """Wait for a state that is sure to come. The limit only keeps a failure from hanging the suite."""
    deadline = time.monotonic() + timeout_s
    while not await condition() if asyncio.iscoroutinefunction(condition) else not condition():
        assert time.monotonic() < deadline, f"never saw that {what}"
        await asyncio.sleep(0.01)


async def assert_clean(client):
    """Once idle, nothing is held, and a new request succeeds."""

    async def idle():
        status = await client.status()
        return not status.requests_in_flight and not any(w.blocks_held or w.requests for w in status.workers)

    await eventually(idle, "every request and block was let go")
    assert len((await client.generate([1, 2, 3], max_tokens=3, **GREEDY)).choices[0].token_ids) == 3


async def tokens(client, prompt, **options):
    return (await client.generate(prompt, **GREEDY | options)).choices[0].token_ids


async def rest_of(chunks, first):
    """A stream's tokens from this chunk on, and its report."""
    rest = [first] + [chunk async for chunk in chunks]
    return tuple(token for chunk in rest for token in chunk.token_ids), rest[-1].report


async def states(client):
    return {worker.id: worker.state for worker in (await client.status()).workers}


async def until_ready(client, timeout_s=120):
    async def ready():
        status = await client.status()
        return status.ready and all(worker.state == "ready" for worker in status.workers)

    await eventually(ready, "every worker was back", timeout_s)


async def empty_pools(cluster):
    """Leave state in the lower tiers alone, and wait until the gateway knows."""
    for name, worker in cluster.workers.items():
        await eventually(lambda pool=worker.engine.cache.pool: not pool.held, "the blocks were let go")
        await worker.connector.offloader.flush()
        await cluster.service.gateway.workers[name].call(
            partial(Reset, link_bytes_per_s=worker.rate_limiter.bytes_per_s, evict=True), 10
        )


def price_as_a_large_model(cluster):
    """Fix prices at which copies and pipelines pay. A tiny model would rather compute everything again."""
    for name, worker in cluster.workers.items():
        fix_costs(worker.engine, step_s=1e-3, token_s=1e-3, pair_s=1e-9)
        cluster.service.gateway.workers[name].costs = worker.engine.scheduler.costs


def watch_steps(worker, on_step):
    """Call `on_step` with each of a worker's steps, on its compute thread, before the step runs."""
    launch = worker.engine.executor.launch

    def watched(step, *rest):
        on_step(step)
        return launch(step, *rest)

    worker.engine.executor.launch = watched


def fail_steps(worker, reason):
    """Make each of a worker's steps fail all of its sequences."""

    def fail(step, _):
        launched = LaunchedStep(step, torch.device("cpu"))
        launched.error = reason
        return launched

    worker.engine.executor.launch = fail


def own_model(worker):
    """Give a worker a copy of its model, which a test can patch without touching the workers that share it."""
    versions = worker.engine.executor.versions
    [version] = versions
    versions[version] = copy.copy(versions[version])
    return versions[version]


def count_prompt_tokens(cluster):
    """Return a list that gets the length of every chunk of a prompt that any worker computes from now on."""
    counts = []

    def count(scheduler, step):
        lengths = {sequence.job.id: len(sequence.job.prompt) for sequence in scheduler.sequences}
        counts.extend(part.end - part.start for part in step.sequences if part.start < lengths[part.job])

    for worker in cluster.workers.values():
        watch_steps(worker, partial(count, worker.engine.scheduler))
    return counts


def pages_of(worker, prompt):
    """The bytes of the prompt's whole blocks in a worker's pool."""
    engine, count = worker.engine, len(prompt) // BLOCK_TOKENS
    blocks = engine.cache.pool.find(CacheNamespace(engine.model.fingerprint.cache_name, "anonymous").block_keys(prompt))
    assert len(blocks) == count
    return [layer[blocks].view(torch.uint8).numpy().tobytes() for layer in engine.storage.kv.layers]
