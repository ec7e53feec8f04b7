"""The service behind gRPC and HTTP: it admits a request, tokenizes it, and starts its `Answer`."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from kvrelay.api.answer import Answer, PreparedRequest
from kvrelay.api.auth import Authenticator, Caller
from kvrelay.api.contexts.encoder import ContextEncoder
from kvrelay.api.contexts.operations import Contexts
from kvrelay.api.contexts.writer import ContextWriter, Steps
from kvrelay.api.dashboard.history import History
from kvrelay.api.formats.tools import constrains_calls
from kvrelay.api.jobs import JobBuilder, count_prompt_logprobs
from kvrelay.api.limits.fair_limit import FairLimit
from kvrelay.api.limits.inputs import SMALL_BYTES, InputLimiter
from kvrelay.api.limits.length import LengthLimit
from kvrelay.api.lora import LoraAdapters
from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.margins.runner import NOTES_AT_ONCE, MarginsRunner
from kvrelay.api.output_buffer import LOGPROB_BYTES, MAX_HELD_ANSWER_BYTES
from kvrelay.api.request import (
    BYTES_PER_TOKEN,
    ContextOptions,
    Options,
    Prompt,
    Question,
    ReplaceOptions,
    Request,
    check_chat_options,
    check_choices,
    check_count,
    check_test_sizes,
)
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.api.update_check import UpdateCheck
from kvrelay.api.write_throttle import WriteThrottle
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import UnavailableError, invalid
from kvrelay.gateway.contexts.content import Content
from kvrelay.gateway.directory import Directory
from kvrelay.gateway.gateway import STALLED_S, Gateway
from kvrelay.gateway.weights.update import update_weights
from kvrelay.protocol.messages import CheckpointChunk, short_version
from kvrelay.results import Chunk, ClusterStatus, MarginNote, TransferResult, Usage, WeightsUpdate
from kvrelay.settings import Settings

GRACE_S = 3.0
"""How long running requests get to finish when the service stops."""
NO_WORKER_S = 300.0
"""How long a request with no deadline of its own waits when there is no worker at all."""
LONGEST_RETRY_S = 30
MAX_TOKENIZED = 1 << 20


class Admission(NamedTuple):
    """A call that is within `--max-requests`, with the one version of the weights and adapter that all its jobs use."""

    caller: Caller
    version: str
    adapter: str
    """This is the adapter's version. It and `adapter_name` are empty for the base model."""
    adapter_name: str
    deadline_at: float | None
    held: ExitStack
    """This is closed when the call ends."""


class Service:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, gateway: Gateway, directory: Directory) -> None:
        self.name = settings.served_name
        self.settings = settings
        self.gateway = gateway
        self.directory = directory
        self.auth = Authenticator(settings)
        self.inputs = InputLimiter()
        self.contexts = Contexts(settings, tokenizer, gateway, directory, self.inputs)
        self._deployed_store = self.contexts.store if settings.detach else None
        self.adapters = LoraAdapters(settings, tokenizer.spec, gateway, self._deployed_store)
        self.history = History()
        self.has_chat_template = tokenizer.has_chat_template
        self.stopped = asyncio.Event()
        self._tokenizer = tokenizer
        self._jobs = JobBuilder(settings, tokenizer)
        self._answers: set[Answer] = set()
        self.choice_limit = FairLimit(settings.max_requests, "answers under way (--max-requests)", self._retry_after_s)
        self.answer_bytes = FairLimit(MAX_HELD_ANSWER_BYTES, "bytes of answers that a gateway holds at once")
        self._write_throttle = WriteThrottle()
        self._closed = False
        self._testing_links = asyncio.Lock()
        self._updating = asyncio.Lock()
        self._update_check = UpdateCheck(tokenizer)
        gateway.metrics.in_flight.set_function(lambda: len(self._answers))
        for tenant in self.auth.tenants:
            gateway.metrics.count_usage(tenant, Usage())

    @property
    def serving(self) -> bool:
        return bool(self.gateway.registry.available) and not self._closed and not self.gateway.stalled

    @property
    def max_model_len(self) -> int:
        return self._length_limit.tokens()

    @property
    def _length_limit(self) -> LengthLimit:
        """A request must fit every worker in service. If none is in service, all known workers count."""
        workers = list(self.gateway.workers.values())
        in_service = [worker for worker in workers if worker.alive and not worker.reported.draining]
        pools = (BLOCK_TOKENS * worker.info.blocks for worker in in_service or workers)
        positions = self.settings.max_model_len or self._tokenizer.max_positions
        return LengthLimit(positions, min(pools, default=positions))

    def check_capacity(self, caller: Caller) -> None:
        """Refuse a caller that is at its limit. The check reserves nothing, so it can come before the body is read."""
        self._check_open()
        self.choice_limit.check(caller.tenant, 1)

    def check_model(self, name: str | None) -> None:
        self.adapters.version_of(name)

    async def answer(self, request: Request, caller: Caller, timeout_s: float | None = None) -> Answer:
        """Validate and start a request. The caller must close the answer. Nothing invalid reaches a worker."""
        arrived_at = time.monotonic()
        choices = len(request.prompts) * request.options.n
        check_choices(len(request.prompts), request.options.n)
        if request.background:
            await self.choice_limit.wait_for_half(caller.tenant, choices)
        with ExitStack() as stack:
            admission = stack.enter_context(self._admit(request.options, choices, caller, timeout_s))
            answer = await self._start(request, admission, arrived_at)
            held = stack.pop_all()
        answer.finished.add_done_callback(lambda _: held.close())
        return answer

    async def ask(
        self, question: Question, options: Options, caller: Caller, timeout_s: float | None = None
    ) -> AsyncGenerator[MarginNote | Chunk, None]:
        """Yield margin notes, then the answer. The whole call is admitted once, so it is never refused halfway."""
        tokenizer = self._tokenizer
        with self._admit(options, max(options.n, NOTES_AT_ONCE), caller, timeout_s) as admission:
            check = partial(self._jobs.check_for_document, options)
            await self.inputs.run(caller.tenant, _options_size(options), check, _may_compile(options))
            sizes = (self.max_model_len, options.max_tokens or 1)
            size = len(question.document) + len(question.question)
            prompts = await self.inputs.run(caller.tenant, size, partial(Prompts, tokenizer, question, *sizes))
            if options.route == "auto" and any(worker.role == "prefill" for worker in self.gateway.registry.available):
                # An idle cluster would otherwise prefill the document on the worker that decodes the notes.
                options = options.model_copy(update={"route": "remote"})
            special = tokenizer.end_tokens.union(tokenizer.control_tokens)
            runner = MarginsRunner(
                prompts, options, question.note_tokens, special, partial(self._start, admission=admission)
            )
            async with aclosing(runner.run()) as events:
                async for event in events:
                    yield event

    async def create_context(self, prompt: Prompt, options: ContextOptions, caller: Caller) -> Steps:
        """Yield progress, then the context, once its KV cache is computed and its tokens are on disk."""
        with self._context_writer(caller) as writer:
            async with aclosing(writer.create(prompt, options)) as steps:
                async for step in steps:
                    yield step

    async def change_context(self, reference: str, prompt: Prompt, options: ReplaceOptions, caller: Caller) -> Steps:
        """Append to a context if the options are `AppendOptions`, or else replace its content. Yield as above."""
        with self._context_writer(caller) as writer:
            async with aclosing(writer.change(reference, prompt, options)) as steps:
                async for step in steps:
                    yield step

    async def tokenize(self, prompt: Prompt, options: Options, caller: Caller, add_bos: bool = True) -> list[int]:
        """Return the tokens that a request with this prompt would send to the model."""
        self.check_model(options.model)
        check_chat_options(options, prompt.is_chat)
        if options.context:
            raise invalid("context", "is not tokenized; its own count is in its description")
        encode = partial(self._tokenizer.encode, prompt, MAX_TOKENIZED, add_bos, options)
        return await self.inputs.run(caller.tenant, prompt.size + _options_size(options), encode)

    async def detokenize(self, tokens: list[int], caller: Caller) -> str:
        """Return the text of these tokens, with special tokens spelled out."""
        check_count("tokens", tokens, MAX_TOKENIZED)
        self._tokenizer.check_tokens("tokens", tokens)
        size = len(tokens) * BYTES_PER_TOKEN
        return await self.inputs.run(caller.tenant, size, partial(self._tokenizer.decode, tokens))

    async def token_pieces(self, tokens: list[int], caller: Caller) -> list[str]:
        size = len(tokens) * BYTES_PER_TOKEN
        return await self.inputs.run(caller.tenant, size, partial(self._tokenizer.pieces, tokens))

    async def status(self) -> ClusterStatus:
        workers, links = await self.gateway.inspect()
        return replace(self._summary(), workers=workers, links=links)

    async def status_for(self, caller: Caller) -> ClusterStatus:
        """Return the status that the caller may see. A tenant sees only the model, readiness and its own requests."""
        if caller.sees_cluster:
            return await self.status()
        summary = self._summary()
        missing = () if summary.ready else ("part of the cluster is not ready; an operator's key shows which",)
        return replace(summary, requests_in_flight=self.history.running(caller), missing=missing)

    def _summary(self) -> ClusterStatus:
        missing = self.missing()
        return ClusterStatus(
            model=self.name,
            max_model_len=self.max_model_len,
            block_tokens=BLOCK_TOKENS,
            requests_in_flight=len(self._answers),
            ready=not missing,
            missing=missing,
            weights_version=short_version(self.gateway.registry.release.version),
            adapters=self.adapters.loaded,
        )

    def missing(self) -> tuple[str, ...]:
        if self._closed:
            return ("the server is shutting down",)
        registry = self.gateway.registry
        missing = registry.missing() or ([] if registry.available else ["no worker is in service"])
        missing += self.adapters.missing()
        if self.gateway.stalled:
            missing.append(f"requests are waiting, and no worker has made progress for {STALLED_S:g} s")
        return tuple(missing)

    async def test_links(self, sizes: list[int]) -> AsyncGenerator[TransferResult, None]:
        check_test_sizes(sizes)
        if sum(worker.healthy for worker in self.gateway.workers.values()) < 2:
            raise UnavailableError("a link test needs two workers")
        if self._testing_links.locked():
            raise UnavailableError("a link test is already running")
        async with self._testing_links, aclosing(self.gateway.test_links(sizes)) as results:
            async for result in results:
                yield result

    async def update_weights(self, chunks: AsyncIterator[CheckpointChunk]) -> WeightsUpdate:
        self._check_open()
        async with self._updating, aclosing(self._update_check.checked(chunks)) as checked:
            return await update_weights(self.gateway, checked, self._deployed_store)

    async def stop(self) -> None:
        """Stop the workers, and then this gateway."""
        await self.close()
        await self.gateway.versions.erase()
        self.gateway.close()
        try:
            await asyncio.to_thread(self.directory.stop)
        finally:
            self.stopped.set()

    async def close(self) -> None:
        """Take no more requests, and end those that are still running after GRACE_S."""
        self._closed = True
        self.gateway.registry.notify()
        if self._answers:
            await asyncio.wait([answer.finished for answer in self._answers], timeout=GRACE_S)
        for answer in self._answers:
            answer.close(UnavailableError("the server is shutting down"))

    @contextmanager
    def _admit(self, options: Options, choices: int, caller: Caller, timeout_s: float | None) -> Iterator[Admission]:
        self._check_open()
        adapter = self.adapters.version_of(options.model)
        self._check_route(options)
        with ExitStack() as held:
            held.enter_context(closing(self.choice_limit.hold(caller.tenant, choices)))
            version = held.enter_context(self.gateway.versions.pinned())
            if adapter:
                held.enter_context(self.gateway.versions.pinned(adapter))
            deadline_at = None if timeout_s is None else time.monotonic() + timeout_s
            yield Admission(caller, version, adapter, str(options.model) if adapter else "", deadline_at, held)

    @contextmanager
    def _context_writer(self, caller: Caller) -> Iterator[ContextWriter]:
        with self._admit(Options(), 1, caller, None) as admission:
            encoder = ContextEncoder(self._tokenizer, self._length_limit)
            start = partial(self._start, admission=admission)
            yield ContextWriter(self.contexts, encoder, self.inputs, start, caller, admission.version)

    def _retry_after_s(self) -> int:
        wait_s = min((worker.load_tracker.prompts.seconds for worker in self.gateway.registry.available), default=5)
        return min(max(1, math.ceil(wait_s / 2)), LONGEST_RETRY_S)

    async def _start(self, request: Request, admission: Admission, arrived_at: float | None = None) -> Answer:
        arrived_at = arrived_at or time.monotonic()
        name = request.options.context
        tenant = admission.caller.tenant
        read = partial(self.contexts.read, weights=admission.version, held=admission.held, adapter=admission.adapter)
        context = (await read(name, tenant)).content if name else None
        context_size = len(context.tokens) * BYTES_PER_TOKEN if context else 0
        size = sum(context_size + prompt.size for prompt in request.prompts) + _options_size(request.options)
        prepare = partial(self._prepare, request, context, admission, arrived_at)
        prepared = await self.inputs.run(tenant, size, prepare, _may_compile(request.options))
        # The gateway gathers a prompt's logprobs during its prefill, before any of them enters the answer's buffer.
        gathered_bytes = count_prompt_logprobs(prepared.prompts) * LOGPROB_BYTES
        if request.background and gathered_bytes:
            await self.answer_bytes.wait_for_half(tenant, gathered_bytes)
        self._check_open()
        gathered = self.answer_bytes.hold(tenant, gathered_bytes, SMALL_BYTES)
        reservation = self.answer_bytes.hold(tenant, exempt=SMALL_BYTES)
        answer = Answer(prepared, self.gateway, self._tokenizer, self.history, reservation, self._write_throttle)
        self._answers.add(answer)
        answer.finished.add_done_callback(lambda _: self._answers.discard(answer))
        answer.finished.add_done_callback(lambda _: gathered.close())
        return answer

    def _check_open(self) -> None:
        # The limit on a request's length is unknown until a worker has registered.
        if self._closed or not self.gateway.workers:
            why = "the server is shutting down" if self._closed else "no worker has started; `kvrelay status` says more"
            raise UnavailableError(f"no request can be served: {why}")

    def _check_route(self, options: Options) -> None:
        has_prefill = self.settings.prefill or any(worker.role == "prefill" for worker in self.gateway.workers.values())
        if options.route in ("remote", "stay") and not has_prefill:
            raise invalid("route", f"{options.route} needs a prefill worker, and this server runs with --prefill 0")

    def _prepare(
        self, request: Request, context: Content | None, admission: Admission, arrived_at: float
    ) -> PreparedRequest:
        options = request.options
        caller, version, adapter, adapter_name, deadline_at, _ = admission
        timeout_s = None if deadline_at is None else deadline_at - arrived_at
        prompts = self._jobs.build(request, context, caller.tenant, version, self._length_limit, adapter)
        if any(prompt.job.sampling.grammar for prompt in prompts):
            self.gateway.vocabulary = self._tokenizer.vocabulary
        return PreparedRequest(
            prompts=prompts,
            keys=[self.gateway.router.keys(prompt.job) for prompt in prompts],
            n=options.n,
            generates=options.max_tokens != 0,
            route=None if options.route == "auto" else options.route,
            tenant=caller.tenant,
            arrived_at=arrived_at,
            on_progress=request.on_progress,
            # The wait outlasts the caller's own deadline, so the caller gets a timeout and not "unavailable".
            patience_s=NO_WORKER_S if timeout_s is None else timeout_s + 1,
            timeout_s=timeout_s,
            request_id=caller.request_id,
            trace_headers=caller.trace_headers,
            adapter=adapter_name or None,
        )


def _options_size(options: Options) -> int:
    rendered = (options.chat_template_kwargs, [(tool.description, tool.parameters) for tool in options.tools])
    return sum(map(len, options.stop)) + len(msgspec.json.encode(rendered))


def _may_compile(options: Options) -> bool:
    return options.structured_outputs is not None or constrains_calls(options)
