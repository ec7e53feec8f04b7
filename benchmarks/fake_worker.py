"""A worker with no model, for timing the gateway alone."""

import asyncio
import itertools
import os
import time
from collections.abc import Iterator, Sequence

from kvrelay.protocol import messages
from kvrelay.protocol.job import PrefillStats, Sampled, Token
from kvrelay.protocol.messages import (
    QueryResult,
    ToWorker,
    WeightsRelease,
    WeightVersions,
    WorkerInfo,
    WorkerState,
    WorkerUpdate,
)
from kvrelay.routing.costs import Compression, ComputeCosts, StateSizes
from kvrelay.routing.views import WorkerLoad
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.wire import Identity, Peer

HOST = "127.0.0.1"
RELEASE = WeightsRelease(0, "none")
STATE = WorkerState("decode", WeightVersions(RELEASE, (RELEASE.version,)))


class FakeWorker:
    """A fake worker speaks the control protocol, and sends one token for each of its jobs at every step."""

    def __init__(self, name: str, secret: bytes, step_s: float, text: Sequence[int]) -> None:
        self._name = name
        self._step_s = step_s
        self._text = text
        self._costs = ComputeCosts(step_s, 1e-5, 1e-9, 1e-4, 1e-8, 1e-6)
        self._answers: dict[str, Iterator[Token]] = {}
        self._listener = Listener(self._serve, ToWorker, secret)

    async def start(self) -> WorkerInfo:
        return WorkerInfo(
            role="decode",
            peer=Peer(self._name, "", HOST, 0),
            control_port=await self._listener.start(HOST),
            identity=Identity("", "", "", ""),
            pid=os.getpid(),
            device="none",
            kernels="none",
            cores=(),
            has_ucx=False,
            blocks=1 << 20,
            release=RELEASE,
            costs=self._costs,
            sizes=StateSizes(1, 1, 1, Compression(1.0, 1.0)),
        )

    async def _serve(self, channel: Channel[ToWorker]) -> None:
        stepping = asyncio.create_task(self._step(channel))
        try:
            while True:
                match await channel.receive():
                    case messages.Attach() | messages.Ping():
                        channel.send([WorkerUpdate(STATE, WorkerLoad(), self._costs, {}, {}, {}, {})])
                    case messages.OpenLink(query):
                        channel.send([QueryResult(query)])
                    case messages.Generate(job):
                        self._answers[job.id] = self._answer(job.id, job.tokens_left)
                    case messages.Free(name):
                        self._answers.pop(name, None)
        finally:
            stepping.cancel()

    async def _step(self, channel: Channel[ToWorker]) -> None:
        for due_at in itertools.count(time.monotonic(), self._step_s):
            await asyncio.sleep(due_at - time.monotonic())
            if tokens := [token for answer in self._answers.values() if (token := next(answer, None))]:
                channel.send(tokens)

    def _answer(self, job: str, length: int) -> Iterator[Token]:
        for count, token in enumerate(itertools.islice(itertools.cycle(self._text), length), 1):
            sampled = Sampled(token, "length" if count == length else None)
            yield Token(job, sampled, PrefillStats() if count == 1 else None)
