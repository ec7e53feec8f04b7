"""A job that this worker decodes, from a prompt that it computes itself or state that it fetches."""

import asyncio
import time
from collections.abc import Callable

from kvrelay.engine.engine import Engine
from kvrelay.engine.job import Job, JobEvent, Reserved, Restored
from kvrelay.engine.sequence import Purpose, State
from kvrelay.transport.channel import LinkError
from kvrelay.transport.inbound import InboundLink, Transfer
from kvrelay.transport.port import Port
from kvrelay.transport.wire import Peer

STALL_S = 5.0
"""How long a link may be silent, once the source has all the state, before the rest is recomputed."""


class Stream:
    """Call `generate`; or `reserve`, then `restore` if there is a source, then `resume`. Cancel at any time."""

    def __init__(self, engine: Engine, port: Port, job: Job, emit: Callable[[JobEvent], None]) -> None:
        self._engine = engine
        self._port = port
        self._job = job
        self._emit = emit
        self._sequence = engine.sequence(job, Purpose.GENERATE, emit)
        self._link: InboundLink | None = None
        self._transfer: Transfer | None = None
        self._restoring: asyncio.Task[None] | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._resumed_at: float | None = None

    def generate(self) -> None:
        self._engine.submit(self._sequence)

    def reserve(self) -> None:
        self._sequence.purpose = Purpose.RECEIVE
        self._sequence.on_admitted = self._on_reserved
        self._engine.submit(self._sequence)

    def restore(self, source: Peer) -> None:
        self._restoring = asyncio.create_task(self._fetch(source))

    def resume(self, sampled: list[int]) -> None:
        """Go on from the tokens that the source sampled. None at all means that it failed: wait for it no more."""
        self._resumed_at = time.monotonic()
        self._resuming = asyncio.create_task(self._join_batch(sampled, self._resumed_at))

    def cancel(self) -> None:
        if self._resuming:
            self._resuming.cancel()
        self._stop_fetching("the request was cancelled")
        self._engine.release(self._sequence)

    def _on_reserved(self) -> None:
        self._sequence.on_admitted = None
        self._emit(Reserved(self._job.id))

    async def _fetch(self, source: Peer) -> None:
        sequence = self._sequence
        try:
            self._link = await self._port.link_to(source)
            self._transfer = self._link.fetch(
                self._job.id, sequence.lease.blocks, sequence.computed, len(self._job.prompt)
            )
        except LinkError as error:
            self._report(str(error))
            return
        await self._transfer.over.wait()
        self._report(self._transfer.problem)

    async def _join_batch(self, sampled: list[int], resumed_at: float) -> None:
        problem = "the source failed"
        while sampled and self._restoring and not self._restoring.done():
            quiet_s = time.monotonic() - max(resumed_at, self._link.last_arrival if self._link else 0)
            if quiet_s >= STALL_S:
                problem = f"nothing arrived for {STALL_S:g} s"
                if self._link:
                    self._link.close(problem)  # so that the next request dials anew
                break
            await asyncio.wait([self._restoring], timeout=STALL_S - quiet_s)
        if self._restoring and not self._restoring.done():
            self._stop_fetching(problem)
            self._report(problem)
        if self._sequence.state is State.HOLDING:
            restored = self._transfer.whole_tokens if self._transfer else self._sequence.computed
            self._engine.resume(self._sequence, restored, sampled)

    def _stop_fetching(self, reason: str) -> None:
        """Nothing writes to the blocks after this returns."""
        if self._restoring:
            self._restoring.cancel()
        if self._link and self._transfer:
            self._link.withdraw(self._transfer, reason)

    def _report(self, problem: str | None) -> None:
        self._emit(
            Restored(
                self._job.id,
                transport=self._link.transport if self._link else "",
                wire_bytes=self._transfer.wire_bytes if self._transfer else 0,
                waited_s=0.0 if self._resumed_at is None else time.monotonic() - self._resumed_at,
                problem=problem,
            )
        )
