"""Runs a request's choices, and merges their chunks into one output stream."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import partial

from msgspec.structs import replace as replace_fields

from kvrelay.api.choice_output import ChoiceOutput
from kvrelay.api.dashboard.history import History
from kvrelay.api.dashboard.trace import Outcome, RequestedSampling, Trace
from kvrelay.api.jobs import PreparedPrompt
from kvrelay.api.limits.fair_limit import Reservation
from kvrelay.api.output_buffer import OutputBuffer, append_chunk, join_chunks
from kvrelay.api.prompt_output import PromptOutput
from kvrelay.api.request_log import new_request_id, request_log
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.api.write_throttle import WriteThrottle
from kvrelay.errors import InvalidRequestError, KvrelayError
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.request_runner import RequestRunner
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol.job import Sampled
from kvrelay.results import Choice, Chunk, Completion, Logprob, Route, Speculation, Usage

log = logging.getLogger(__name__)

DEADLINE_SLACK = 0.02
DEADLINE_SLACK_S = 0.05
"""A client times out by its own clock, slightly before the rounded deadline that it sent passes on the server."""


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been validated and tokenized."""

    prompts: Sequence[PreparedPrompt]
    keys: Sequence[list[bytes]]
    """These are the cache keys of each prompt's blocks."""
    n: int
    generates: bool
    """This is false if the request asks only about its prompts, with `max_tokens` 0."""
    route: Route | None
    tenant: str
    arrived_at: float
    on_progress: Callable[[int], None] | None
    patience_s: float
    """How long the request may wait when there is no worker at all."""
    timeout_s: float | None
    request_id: str | None
    """The id that the caller gave, if any."""
    trace_headers: Mapping[str, str]
    adapter: str | None = None
    """The name under which the caller asked for the jobs' adapter."""


class Answer:
    """A running request. It starts at once and runs, whether or not anyone reads, until it ends or is closed."""

    def __init__(
        self,
        request: PreparedRequest,
        gateway: Gateway,
        tokenizer: Tokenizer,
        history: History,
        reservation: Reservation,
        write_throttle: WriteThrottle,
    ) -> None:
        # Callers may repeat an id, so job ids add a unique suffix to it.
        self.id = f"{request.request_id}-{new_request_id()}" if request.request_id else new_request_id()
        self.request_id = request.request_id or self.id
        self.prompt_tokens = sum(prompt.job.prompt_tokens for prompt in request.prompts)
        self.version = request.prompts[0].job.version
        self.adapter = request.adapter
        self._request = request
        self._gateway = gateway
        self._tokenizer = tokenizer
        self._output = OutputBuffer(reservation)
        self._write_throttle = write_throttle
        self._unfinished = len(request.prompts) * request.n
        self._history = history
        sampling = request.prompts[0].job.sampling
        self._trace = Trace(
            self.id,
            request.tenant,
            request.arrived_at,
            self.prompt_tokens,
            choices=self._unfinished,
            trace_headers=request.trace_headers,
            adapter=request.adapter,
            sampling=RequestedSampling(sampling.max_tokens, sampling.temperature, sampling.top_p, request.n),
        )
        history.begin(self._trace)
        self._first_choices: dict[int, RequestRunner] = {}
        """The runner of each prompt's first choice, by the prompt's number."""
        self._runners: list[RequestRunner] = []
        self._choice_outputs: list[ChoiceOutput] = []
        self._waiting_for_prompt: dict[int, list[Chunk]] = {}
        """The chunks of each choice whose prompt has yet to be sent, by the choice's index."""
        self._prefilled = defaultdict[int, asyncio.Event](asyncio.Event)
        self.finished = asyncio.create_task(self._run())

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return aiter(self._output)

    async def whole(self, take_logprobs: Callable[[Chunk], object] | None = None) -> Completion:
        """Return the whole answer. `take_logprobs` gets the logprobs instead, in each chunk that may have some."""
        self._output.reader_keeps_all = True
        parts: list[list[Chunk]] = [[] for _ in range(len(self._request.prompts) * self._request.n)]
        async for chunk in self:
            if take_logprobs and (chunk.logprobs or chunk.prompt_logprobs or chunk.prompt_token_ids):
                take_logprobs(chunk)
                chunk = replace(chunk, logprobs=(), prompt_logprobs=())
            append_chunk(parts[chunk.index], chunk)
        assert chunk.usage and chunk.report
        choices = []
        for whole in map(join_chunks, parts):
            choices.append(Choice(**{field.name: getattr(whole, field.name) for field in fields(Choice)}))
            await asyncio.sleep(0)
        return Completion(choices=tuple(choices), usage=chunk.usage, report=chunk.report)

    @property
    def segment_losses(self) -> tuple[float, ...]:
        """A request that reports progress has these once it has finished, if its first prompt is compacted."""
        return self._first_choices[0].attempts[-1].prefills[0].stats.segment_losses

    def describe_token(self, token: int) -> Logprob:
        """Return a token's text and bytes, with no real logprob."""
        data = self._tokenizer.token_bytes[token]
        return Logprob(token_id=token, text=data.decode(errors="replace"), logprob=0.0, token_bytes=data)

    def close(self, error: KvrelayError | None = None) -> None:
        """Stop all work. Any reader that remains gets `error`."""
        if self._unfinished and not self.finished.cancelling() and self.finished.cancel():
            if error is None and self._is_past_deadline():
                self._record_outcome("timeout", "its deadline passed")
            else:
                self._record_outcome("cancelled", str(error or "by the client"))
        error = error or KvrelayError("the request was cancelled")
        error.request_id = self.request_id
        self._output.discard(error)
        self._output.close()

    def _is_past_deadline(self) -> bool:
        timeout_s = self._request.timeout_s
        return timeout_s is not None and self._trace.age_s >= timeout_s * (1 - DEADLINE_SLACK) - DEADLINE_SLACK_S

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for number in range(len(self._request.prompts)):
                    self._tasks.create_task(self._first_choice(number))
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            if not isinstance(error, KvrelayError):
                log.exception("Request %s failed", self.id)
                error = KvrelayError(f"internal error: {error!r}")
            # A field that turns out to be wrong in mid-answer is the caller's fault, and should raise no alert.
            is_callers = isinstance(error, InvalidRequestError) and error.field is not None
            self._record_outcome("failed", str(error), counted_as="invalid" if is_callers else None)
            error = copy(error)
            error.args = (f"{error} (request {self.request_id})",)
            error.request_id = self.request_id
            self._output.end(error)

    async def _first_choice(self, number: int) -> None:
        if number:
            # Routing and sending many long prompts at once would pause other streams.
            await self._write_throttle.wait_for_turn(self.id)
        runner = self._new_runner(number, 0)
        runner.on_progress = self._request.on_progress or runner.on_progress
        self._first_choices[number] = runner
        self._trace.attempts = self._first_choices[0].attempts
        for choice in range(1, self._request.n):
            self._tasks.create_task(self._later_choice(number, choice, runner))
        await self._run_choice(runner, number, 0)

    async def _later_choice(self, number: int, choice: int, first: RequestRunner) -> None:
        """Wait for the first choice's KV cache, so that the prompt is prefilled and transferred only once."""
        holder = await asyncio.shield(first.holder)
        await self._write_throttle.wait_for_turn(self.id)
        await self._run_choice(self._new_runner(number, choice), number, choice, holder)

    def _new_runner(self, number: int, choice: int) -> RequestRunner:
        prompt = self._request.prompts[number]
        job = replace_fields(
            prompt.job,
            id=f"{self.id}-{number}-{choice}",
            sampling=replace_fields(prompt.job.sampling, choice=choice),
            prompt_logprobs=None if choice else prompt.job.prompt_logprobs,
        )
        throttle = partial(self._write_throttle.enqueue, self.id)
        runner = RequestRunner(
            self._gateway, job, self._request.keys[number], self._request.route, self._request.patience_s, throttle
        )
        self._runners.append(runner)
        return runner

    async def _run_choice(
        self, runner: RequestRunner, number: int, choice: int, beside: WorkerClient | None = None
    ) -> None:
        request, trace = self._request, self._trace
        prompt, index = request.prompts[number], number * request.n + choice
        output = ChoiceOutput(index, prompt, self._tokenizer, request.generates)
        self._choice_outputs.append(output)

        def deliver(samples: list[Sampled]) -> bool:
            if trace.ttft_s is None:
                self._gateway.metrics.first_token.observe(trace.age_s)
                self._history.note_first_token(trace)
            if prompt.output and not choice:
                self._prefilled[number].set()
            chunk, taken = output.push(samples)
            trace.output_tokens += taken
            if chunk is None:
                return True
            if index in self._waiting_for_prompt:
                append_chunk(self._waiting_for_prompt[index], chunk)
            else:
                self._send(chunk)
            return not chunk.finish_reason

        if prompt.output:
            self._waiting_for_prompt[index] = []
            self._tasks.create_task(self._send_prompt(prompt.output, number, index))
        await runner.run(deliver, beside)

    async def _send_prompt(self, output: PromptOutput, number: int, index: int) -> None:
        """Send what describes prompt `number` a part at a time, and then what choice `index` has generated so far."""
        await self._prefilled[number].wait()
        for chunk in output.chunks(index, self._first_choices[number].prompt_logprobs):
            self._output.put(chunk)
            await self._write_throttle.wait_for_turn(self.id)
        for chunk in self._waiting_for_prompt.pop(index):
            self._send(chunk)

    def _send(self, chunk: Chunk) -> None:
        self._output.put(chunk)
        if chunk.finish_reason:
            self._finish_choice()

    def _finish_choice(self) -> None:
        self._unfinished -= 1
        if self._unfinished:
            return
        cached = sum(runner.cached_tokens for runner in self._first_choices.values())
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self._trace.output_tokens,
            cached_tokens=cached,
            reasoning_tokens=sum(output.reasoning_tokens for output in self._choice_outputs),
        )
        attempts = [stats for runner in self._runners for stats in runner.attempts]
        speculation = Speculation(drafted=sum(a.drafted for a in attempts), accepted=sum(a.accepted for a in attempts))
        report = self._first_choices[0].report()
        report = replace(report, request_id=self.request_id, speculation=speculation, adapter=self.adapter)
        self._output.end((usage, report))
        self._gateway.metrics.count_usage(self._request.tenant, usage)
        self._record_outcome("finished", f"{report.route}, from {report.prefill_worker} to {report.decode_worker}")

    def _record_outcome(self, outcome: Outcome, detail: str, counted_as: str | None = None) -> None:
        self._history.end(self._trace, outcome, None if outcome == "finished" else detail)
        self._gateway.metrics.requests.labels(counted_as or outcome).inc()
        request_log.log(
            logging.WARNING if outcome == "failed" else logging.INFO,
            "Request %s of %s %s after %.0f ms, with %d tokens in and %d out: %s",
            *(self.request_id, self._request.tenant, outcome, self._trace.age_s * 1000),
            *(self.prompt_tokens, self._trace.output_tokens, detail),
        )
