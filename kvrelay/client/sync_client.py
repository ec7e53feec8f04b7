"""The client for threads."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, Unpack

import grpc

from kvrelay.client.connection import (
    Connection,
    OnProgress,
    Options,
    Prompt,
    ask_event,
    ask_request,
    batch_requests,
    batch_result,
    context_request,
    generate_request,
    message_of,
    translated_errors,
)
from kvrelay.client.upload import Upload, Weights
from kvrelay.protobuf import from_message
from kvrelay.results import (
    BatchResult,
    Check,
    Chunk,
    ClusterStatus,
    Completion,
    Context,
    ContextUsage,
    MarginNote,
    Role,
    TransferResult,
    WeightsUpdate,
    WorkerStatus,
)
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2 import (
    DiagnoseRequest,
    DrainRequest,
    GetStatusRequest,
    SetRoleRequest,
    StopRequest,
    TestLinksRequest,
)


class Client(Connection):
    """Connects on first use, and can be shared by threads. A `timeout` is in seconds, for the whole call."""

    _grpc = grpc

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        with translated_errors(self._address):
            return from_message(
                self._inference.Generate(generate_request(prompt, options), **self._within(timeout)), Completion
            )

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """The request is sent when iteration starts. Closing the generator cancels it."""
        call = self._inference.GenerateStream(generate_request(prompt, options), **self._within(timeout))
        try:
            with translated_errors(self._address):
                for message in call:
                    yield from_message(message, Chunk)
        finally:
            call.cancel()

    def ask(
        self,
        document: str,
        question: str,
        *,
        segment_tokens: int | None = None,
        note_tokens: int | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Generator[MarginNote | Chunk, None, None]:
        """A note after each segment of the document, and then the answer. Closing the generator stops the reading."""
        request = ask_request(document, question, segment_tokens, note_tokens, options)
        call = self._inference.Ask(request, **self._within(timeout))
        try:
            with translated_errors(self._address):
                for message in call:
                    if event := ask_event(message):
                        yield event
        finally:
            call.cancel()

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> Generator[BatchResult, None, None]:
        """Results come as they finish, after any interactive requests. Closing the generator cancels the rest."""
        with closing(self._batch(batch_requests(prompts, options))) as messages:
            yield from map(batch_result, messages)

    def _batch(self, requests: Iterable[pb.GenerateBatchRequest]) -> Generator[pb.GenerateBatchResponse, None, None]:
        call = self._inference.GenerateBatch(iter(requests), **self._within(None))
        try:
            with translated_errors(self._address):
                yield from call
        finally:
            call.cancel()

    def create_context(
        self,
        content: Prompt,
        *,
        ttl_seconds: int | None = None,
        name: str = "",
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        """Compute and store what requests can put before their prompts, as `context=ID`. It lasts a day by default."""
        call = self._contexts.CreateContext(context_request(content, ttl_seconds, name), **self._within(timeout))
        try:
            with translated_errors(self._address):
                for message in call:
                    if on_progress:
                        on_progress(message.tokens_done, message.tokens)
        finally:
            call.cancel()
        return from_message(message.context, Context)

    def list_contexts(self, *, timeout: float | None = None) -> list[Context]:
        with translated_errors(self._address):
            answer = self._contexts.ListContexts(pb.ListContextsRequest(), **self._within(timeout))
        return [from_message(context, Context) for context in answer.contexts]

    def get_context(self, id: str, *, timeout: float | None = None) -> Context:
        with translated_errors(self._address):
            answer = self._contexts.GetContext(message_of(pb.GetContextRequest, id=id), **self._within(timeout))
        return from_message(answer.context, Context)

    def extend_context(self, id: str, ttl_seconds: int, *, timeout: float | None = None) -> Context:
        """Have it expire that long from now."""
        request = message_of(pb.ExtendContextRequest, id=id, ttl_seconds=ttl_seconds)
        with translated_errors(self._address):
            answer = self._contexts.ExtendContext(request, **self._within(timeout))
        return from_message(answer.context, Context)

    def delete_context(self, id: str, *, timeout: float | None = None) -> None:
        with translated_errors(self._address):
            self._contexts.DeleteContext(message_of(pb.DeleteContextRequest, id=id), **self._within(timeout))

    def context_usage(self, *, timeout: float | None = None) -> list[ContextUsage]:
        """Return the caller's use of its quota. An operator gets a row for every tenant that has contexts."""
        with translated_errors(self._address):
            answer = self._contexts.GetContextUsage(pb.GetContextUsageRequest(), **self._within(timeout))
        return [from_message(usage, ContextUsage) for usage in answer.tenants]

    def status(self, *, timeout: float | None = None) -> ClusterStatus:
        with translated_errors(self._address):
            return from_message(self._cluster.GetStatus(GetStatusRequest(), **self._within(timeout)), ClusterStatus)

    def test_links(self, sizes: Sequence[int]) -> Iterator[TransferResult]:
        """Time transfers of these many bytes between every pair of workers. It slows their other work."""
        with translated_errors(self._address):
            for message in self._cluster.TestLinks(TestLinksRequest(sizes=sizes), **self._within(None)):
                yield from_message(message, TransferResult)

    def diagnose(self) -> Iterator[Check]:
        """Check each worker, and try a hand-off over each link."""
        with translated_errors(self._address):
            for message in self._cluster.Diagnose(DiagnoseRequest(), **self._within(None)):
                yield from_message(message, Check)

    def drain(self, worker: str, *, undo: bool = False, timeout: float | None = None) -> WorkerStatus:
        """Move a worker's requests elsewhere and give it no more, or with `undo` put it back in service."""
        with translated_errors(self._address):
            answer = self._cluster.Drain(DrainRequest(worker=worker, undo=undo), **self._within(timeout))
        return from_message(answer.worker, WorkerStatus)

    def set_role(self, worker: str, role: Role, *, timeout: float | None = None) -> WorkerStatus:
        with translated_errors(self._address):
            answer = self._cluster.SetRole(SetRoleRequest(worker=worker, role=role), **self._within(timeout))
        return from_message(answer.worker, WorkerStatus)

    def update_weights(
        self, weights: Weights, *, on_progress: OnProgress | None = None, timeout: float | None = None
    ) -> WeightsUpdate:
        """Send a checkpoint's folder on this machine, or a `state_dict`. It returns once new requests get them."""
        upload = Upload(weights, on_progress)
        call = self._cluster.UpdateWeights.future(iter(upload), **self._within(timeout))
        try:
            with upload.explaining(), translated_errors(self._address):
                return from_message(call.result(), WeightsUpdate)
        finally:
            call.cancel()

    def stop(self, *, timeout: float | None = None) -> None:
        """End the whole service."""
        with translated_errors(self._address):
            self._cluster.Stop(StopRequest(), **self._within(timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
