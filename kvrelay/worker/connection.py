"""A worker's side of its connection to one gateway: it carries out each command that the gateway sends."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from kvrelay.decode_worker.reservation import Reservation
from kvrelay.engine.grammars import CompiledGrammar
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import LinkError
from kvrelay.prefill_worker.offer import Offer
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, residual_id
from kvrelay.protocol.messages import QueryResult, ToWorker
from kvrelay.transport.channel import Channel
from kvrelay.transport.speedtest import SpeedTest
from kvrelay.transport.wire import Peer
from kvrelay.worker.compiler import GrammarCompiler
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.diagnostics import run_checks
from kvrelay.worker.outbox import Outbox

SILENT_GATEWAY_S = 20.0
COMMAND_SHARE = 0.25
"""Commands hold the GIL, so a burst of them gets only this share of the time while a step runs."""
COMMAND_BURST_S = 0.04


class GatewayConnection:
    """Whatever the gateway has started on this worker ends when the connection does."""

    def __init__(self, context: WorkerContext, channel: Channel[ToWorker]) -> None:
        self._context = context
        self._channel = channel
        self._jobs: set[str] = set()
        self._reservations: dict[str, Reservation] = {}
        self._offers: dict[str, Offer] = {}
        self._speed_tests: dict[str, SpeedTest] = {}
        self._uploads: set[str] = set()
        self._setup_tasks: dict[str, asyncio.Task[None]] = {}
        """Each task prepares a speed test, an upload or a job, and is cancelled if that is freed first."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._compiler = GrammarCompiler(context.engine.executor.grammars)
        self._grammars: dict[str, CompiledGrammar] = {}
        """These references keep each job's grammar compiled for as long as a step may need to copy it."""
        self._commands_paid_at = 0.0
        self._outbox = Outbox(context, channel, self._jobs.__contains__)

    async def run(self) -> None:
        try:
            self._outbox.send_update()
            while True:
                async with asyncio.timeout(SILENT_GATEWAY_S):
                    command = await self._channel.receive()
                began_s = time.thread_time()
                self._handle(command)
                await self._leave_time_for_steps(time.thread_time() - began_s)
        finally:
            self._outbox.close()
            self._compiler.close()
            for task in self._tasks:
                task.cancel()
            for name in [*self._jobs, *self._speed_tests, *self._uploads]:
                self._free(name)
            self._context.weight_loader.expire_later(self)

    async def _leave_time_for_steps(self, command_s: float) -> None:
        """Pace commands with a leaky bucket, so that hundreds of new or cancelled jobs do not pause the streams."""
        now = time.monotonic()
        self._commands_paid_at = max(self._commands_paid_at, now) + command_s / COMMAND_SHARE
        if (owed_s := self._commands_paid_at - now) > COMMAND_BURST_S:
            self._outbox.send_update()  # The gateway's pings may be queued behind the burst.
            await asyncio.sleep(owed_s if self._context.engine.scheduler.running_step else 0)
            self._commands_paid_at = 0.0

    def _handle(self, command: ToWorker) -> None:
        context, send = self._context, self._outbox.send
        match command:
            case messages.Ping():
                self._outbox.send_update()
            case messages.Generate() | messages.Reserve() | messages.Prefill() | messages.Lend():
                self._accept_job(command)
            case messages.SetVocabulary(vocabulary):
                self._compiler.set_vocabulary(vocabulary)
            case messages.Restore(source, offer):
                self._reservations[offer.job].restore(context.links, source, offer)
            case messages.Resume(job, first_token):
                self._reservations[job].resume(first_token)
            case messages.Settle(job):
                self._reservations[job].settle()
            case messages.HoldWhileIdle(job):
                self._offers[job].hold_while_idle()
            case messages.Free(name):
                self._free(name)
            case messages.GetStatus(query):
                send(context.status(query))
            case messages.SetState(query, role, draining):
                draining = context.state.draining if draining is None else draining
                context.change_state(role=role or context.state.role, draining=draining)
                send(QueryResult(query))
            case messages.RunChecks(query):
                send(QueryResult(query, checks=tuple(run_checks(context.peer.worker, context.engine, context.ucx))))
            case messages.Purge(query, keys):
                self._reply_later(query, self._purge(query, keys))
            case messages.Reset(query, link_bytes_per_s, evict):
                context.rate_limiter.bytes_per_s = link_bytes_per_s
                if evict:
                    context.engine.cache.evict_idle()
                send(QueryResult(query))
            case messages.MeasureLink(source):
                self._reply_later("", self._measure_link(source))
            case messages.OpenLink(query, source):
                self._reply_later(query, self._open_link(query, source))
            case messages.OpenSpeedTest(query, test):
                self._setup_tasks[test] = self._reply_later(query, self._open_speed_test(command))
            case messages.RunSpeedTest(query, test, size):
                self._reply_later(query, self._run_speed_test(query, self._speed_tests[test], size))
            case messages.KeepVersions(release, versions, adapters):
                context.weight_loader.record_releases(release, adapters)
                context.weight_loader.retain(self, versions)
            case messages.SwitchAdapters(query, adapters):
                send(QueryResult(query, refused=not context.weight_loader.switch_adapters(adapters)))
            case messages.PutWeights(query, upload) | messages.LoadUpload(query, upload):
                self._uploads.add(upload)
                self._setup_tasks[upload] = self._reply_later(query, context.weight_loader.handle(command))
            case messages.LendWeights() | messages.FetchWeights() | messages.LoadWeights() | messages.EraseWeights():
                self._reply_later(command.query, context.weight_loader.handle(command))

    def _accept_job(self, command: messages.StartJob) -> None:
        """A job waits here for its grammar, and for the conversion of blocks that an earlier release stored.

        Until the job's first event, a gateway sends nothing for it but Free.
        """
        job, grammar = command.job, command.job.sampling.grammar
        if isinstance(command, messages.Reserve) and job.codec == "progressive":
            self._jobs.add(residual_id(job.id))  # The scheduler may start this job, and the gateway always frees it.
        conversion = self._context.disk_upgrade.start(job)
        if grammar is None and conversion is None:
            self._start_job(command)
        else:
            self._setup_tasks[job.id] = self._run_task(self._prepare_and_start(command, conversion))

    async def _prepare_and_start(self, command: messages.StartJob, conversion: asyncio.Task[None] | None) -> None:
        job = command.job
        if conversion:
            await asyncio.wait([conversion])  # If the job is freed, the conversion goes on for later jobs.
        try:
            if job.sampling.grammar is not None:
                self._grammars[job.id] = await self._compiler.compile(job, job.sampling.grammar)
            self._start_job(command)
        except ValueError as error:
            self._outbox.send(Failed(job.id, f"its grammar cannot be compiled: {error}"))
        except Exception as error:  # Nothing awaits this task, so the gateway would otherwise wait for ever.
            self._outbox.send(Failed(job.id, f"it could not be started: {error!r}", retriable=True))

    def _start_job(self, command: messages.StartJob) -> None:
        job, send = command.job, self._outbox.send
        engine, connector = self._context.engine, self._context.connector
        if not all(map(self._context.weight_loader.is_loaded, filter(None, (job.version, job.adapter)))):
            raise LinkError("the gateway has not heard that those weights are gone")  # The gateway then reconnects.
        match command:
            case messages.Generate():
                engine.submit(job, Purpose.GENERATE, send)
            case messages.Reserve():
                self._reservations[job.id] = Reservation(engine, connector, job, send)
            case messages.Prefill():
                self._offers[job.id] = Offer(engine, connector, job, Purpose.OFFER, send)
            case messages.Lend():
                self._offers[job.id] = Offer(engine, connector, job, Purpose.LEND, send)
        self._jobs.add(job.id)

    def _free(self, name: str) -> None:
        for owned in (self._reservations, self._offers, self._setup_tasks, self._speed_tests):
            if name in owned:
                owned.pop(name).cancel()
        self._grammars.pop(name, None)
        if name in self._jobs:
            self._jobs.remove(name)
            self._context.engine.cancel(name)
        if name in self._uploads:
            self._uploads.remove(name)
            self._context.weight_loader.forget_upload(name)

    async def _purge(self, query: str, keys: list[bytes]) -> QueryResult:
        async with self._context.disk_upgrade.converting:
            await self._context.connector.purge(keys)
        return QueryResult(query)

    async def _measure_link(self, source: Peer) -> QueryResult:
        link = await self._context.links.link_to(source)
        await link.refresh()
        return QueryResult("")

    async def _open_link(self, query: str, source: Peer) -> QueryResult:
        await self._context.links.link_to(source)
        return QueryResult(query)

    async def _open_speed_test(self, command: messages.OpenSpeedTest) -> QueryResult:
        context, storage = self._context, self._context.engine.storage
        ucx = context.ucx if command.use_ucx else None
        store = storage.largest_pool if storage.kv_bytes else storage.snapshots
        shares_pool = command.times_pool and context.shares_pool
        test = await asyncio.to_thread(
            SpeedTest, store.states, command.largest, context.rate_limiter, context.secret, shares_pool
        )
        self._speed_tests[command.test] = test
        if command.source is None:
            return QueryResult(command.query, peer=await test.offer(context.peer.worker, context.peer.host, ucx))
        await test.connect(context.peer.worker, context.peer.host, ucx, command.source)
        return QueryResult(command.query)

    async def _run_speed_test(self, query: str, test: SpeedTest, size: int) -> QueryResult:
        return QueryResult(query, results=tuple(await test.measure(size)))

    def _reply_later(self, query: str, work: Coroutine[Any, Any, QueryResult]) -> asyncio.Task[None]:
        async def reply() -> None:
            try:
                self._outbox.send(await work)
            except LinkError as error:
                self._outbox.send(QueryResult(query, problem=str(error)))

        return self._run_task(reply())

    def _run_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
