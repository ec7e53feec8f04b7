"""One job's way through the cluster, from its placement to its last token.

The gateway directs every step of a hand-off. So it alone decides which worker samples the first token,
and whatever the prefill worker or the link does wrong, the decode worker can be told to recompute.
"""

import asyncio
import time
from collections.abc import Callable

from kvrelay.cluster import messages
from kvrelay.cluster.member import Inbox, Lost, Member
from kvrelay.engine.job import Account, Failed, Job, JobEvent, Offered, Reserved, Restored, Sampled, Token
from kvrelay.errors import KvrelayError, UnavailableError
from kvrelay.results import Report, Timings, TokenSources
from kvrelay.scheduler.routes import Placement

Deliver = Callable[[Sampled], bool]
"""Takes the answer's next token, and says whether more are wanted."""


class Journey:
    """It counts as load on its workers from the moment it is made until it is closed."""

    def __init__(self, job: Job, placement: Placement, prefill: Member, decode: Member) -> None:
        self._job = job
        self._placement = placement
        self._prefill = prefill
        self._decode = decode
        self._inbox: Inbox = asyncio.Queue()
        self._accounts: dict[Member, Account] = {}
        self._restored = Restored(job.id)
        self._problem: str | None = None
        self._first_token_at = self._last_token_at = 0.0
        self.holder: asyncio.Future[Member | None] = asyncio.get_running_loop().create_future()
        """The worker that ends up with the prompt's state, as soon as it has it; None if it was left behind."""
        for member in {self._prefill, self._decode}:
            member.assign(job, self._inbox)

    async def run(self, deliver: Deliver) -> None:
        if self._prefill is self._decode:
            self._decode.send(messages.Generate(self._job))
        elif (first := await self._hand_off()) and not self._pass_on(self._prefill, first, deliver):
            return
        while True:
            member, event = await self._next_event()
            if isinstance(event, Restored):
                self._prefill.forget(self._job)
            elif member is self._decode and isinstance(event, Token) and not self._pass_on(member, event, deliver):
                return

    def close(self) -> None:
        """Stop all work on the job and free its blocks. It is safe at any time, and more than once."""
        self._prefill.forget(self._job)
        self._decode.forget(self._job)

    async def _hand_off(self) -> Token | None:
        """Get the decode worker going, with the prefill worker's token or, if that fails, without."""
        job = self._job
        if job.sampling.max_tokens == 1:
            # The answer is complete where its prompt is computed.
            self._prefill.send(messages.Generate(job))
            while self._problem is None:
                if isinstance(event := (await self._next_event())[1], Token):
                    return event
            self._decode.send(messages.Generate(job))
            return None
        # Blocks are reserved first. State computed with nowhere to go could fill the prefill worker's pool
        # and starve the very requests that the decode worker is waiting for.
        self._decode.send(messages.Reserve(job))
        while not isinstance((await self._next_event())[1], Reserved):
            pass
        self._prefill.send(messages.Prefill(job))
        all_sent = False
        while self._problem is None:
            _, event = await self._next_event()
            if isinstance(event, Offered):
                self._decode.send(messages.Restore(job.id, self._prefill.info.peer))
            elif isinstance(event, Restored):
                all_sent = True
            elif isinstance(event, Token):
                if event.sampled.finish is None:
                    self._decode.send(messages.Resume(job.id, [event.sampled.token]))
                if all_sent:
                    self._prefill.forget(job)
                return event
        self._prefill.forget(job)
        self._decode.send(messages.Resume(job.id, []))
        return None

    async def _next_event(self) -> tuple[Member, JobEvent]:
        """Trouble on the decode worker ends the job. Any other is noted."""
        member, event = await self._inbox.get()
        name = member.info.id
        match event:
            case Failed(reason=reason) if member is self._decode:
                raise KvrelayError(f"{name} failed the request: {reason}")
            case Lost() if member is self._decode:
                raise UnavailableError(f"{name} was lost while it served the request")
            case Failed(reason=reason):
                self._problem = self._problem or f"{name} failed: {reason}"
            case Lost():
                self._problem = self._problem or f"{name} was lost"
            case Restored():
                self._restored = event
                self._problem = self._problem or event.problem
        return member, event

    def _pass_on(self, member: Member, token: Token, deliver: Deliver) -> bool:
        if token.account:
            self._accounts[member] = token.account
        self._last_token_at = time.monotonic()
        self._first_token_at = self._first_token_at or self._last_token_at
        goes_on = deliver(token.sampled) and token.sampled.finish is None
        if not self.holder.done() and (member is self._decode or not goes_on):
            self.holder.set_result(member if member is self._decode or self._job.sampling.max_tokens == 1 else None)
        return goes_on

    @property
    def cached_tokens(self) -> int:
        return max((account.cached for account in self._accounts.values()), default=0)

    def report(self) -> Report:
        """What happened, once the last token has been delivered."""
        (computer, first), *_ = self._accounts.items()
        *_, (decoder, last) = self._accounts.items()
        route, reason, restored = self._placement.route, self._placement.reason, self._restored
        only_prefilled = route == "remote" and decoder is self._prefill
        if only_prefilled:
            reason += "; the first token ended the answer, so no decode worker was needed"
        elif self._problem and last.computed:
            reason += f"; {decoder.info.id} computed {last.computed} tokens itself, because {self._problem}"
        recompute_s = last.compute_s if computer is not decoder and last.computed else 0.0
        restore_s = restored.waited_s + recompute_s if computer is not decoder else 0.0
        return Report(
            route=route,
            reason=reason,
            prefill_worker=computer.info.id,
            decode_worker=None if only_prefilled else decoder.info.id,
            transport=restored.transport or None,
            wire_bytes=restored.wire_bytes,
            tokens=TokenSources(resident=last.resident, kv=last.received, computed=last.computed),
            ms=Timings(
                queue=_ms(sum(account.queue_s for account in self._accounts.values())),
                prefill=_ms(first.compute_s),
                restore=_ms(restore_s),
                decode=_ms(max(0.0, self._last_token_at - self._first_token_at - restore_s)),
            ),
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
