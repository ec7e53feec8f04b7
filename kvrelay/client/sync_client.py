from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Self, Unpack

import grpc

from kvrelay.client.connection import Connection, OnProgress, ask_event, batch_result
from kvrelay.client.requests import (
    Options,
    Prompt,
    ask_request,
    batch_requests,
    context_request,
    generate_request,
    message_of,
)
from kvrelay.client.upload import AdapterUpload, Folder, Weights, WeightsUpload
from kvrelay.protobuf import chunk_from_message, from_message
from kvrelay.results import (
    BatchResult,
    Check,
    Chunk,
    ClusterStatus,
    Completion,
    Context,
    ContextUsage,
    LoraAdapter,
    MarginNote,
    Role,
    TransferResult,
    WeightsUpdate,
    WorkerStatus,
)
from kvrelay.v1 import kvrelay_pb2 as pb


class Client(Connection):
    """A client that connects on first use and can be shared by threads. A `timeout` is in seconds, for a whole call."""

    _grpc = grpc

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        answer = self._call(self._inference.Generate, generate_request(prompt, options), timeout)
        return from_message(answer, Completion)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """Yield the answer in chunks. The request is sent when iteration starts. Closing the generator cancels it."""
        with self._streaming(self._inference.GenerateStream, generate_request(prompt, options), timeout) as call:
            for message in call:
                yield chunk_from_message(message)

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
        """Yield a note after each segment of the document, then the answer. Closing the generator cancels it."""
        request = ask_request(document, question, segment_tokens, note_tokens, options)
        with self._streaming(self._inference.Ask, request, timeout) as call:
            for message in call:
                if event := ask_event(message):
                    yield event

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> Generator[BatchResult, None, None]:
        """Yield results as they finish. Interactive requests go first. Closing the generator cancels the rest."""
        with closing(self._batch(batch_requests(prompts, options))) as messages:
            yield from map(batch_result, messages)

    def _batch(self, requests: Iterable[pb.GenerateBatchRequest]) -> Generator[pb.GenerateBatchResponse, None, None]:
        with self._streaming(self._inference.GenerateBatch, iter(requests)) as call:
            yield from call

    def tokenize(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> list[int]:
        """Return the tokens that `generate` would give the model for this prompt."""
        request = pb.TokenizeRequest(request=generate_request(prompt, options))
        answer = self._call(self._inference.Tokenize, request, timeout)
        return list(answer.token_ids)

    def detokenize(self, tokens: Sequence[int], *, timeout: float | None = None) -> str:
        request = message_of(pb.DetokenizeRequest, token_ids=tokens)
        answer = self._call(self._inference.Detokenize, request, timeout)
        return str(answer.text)

    def create_context(
        self,
        content: Prompt,
        *,
        ttl_seconds: int | None = None,
        name: str = "",
        compact: float | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        """Prefill and store a prefix that requests can name with `context=`, by its id or its name.

        It lasts a day by default. `compact` makes its KV cache that many times smaller, which is lossy.
        """
        request = context_request(pb.CreateContextRequest, content, ttl_seconds=ttl_seconds, name=name, compact=compact)
        return self._write_context(self._contexts.CreateContext, request, on_progress, timeout)

    def append_context(
        self,
        id: str,
        content: Prompt,
        *,
        expected_version: int | None = None,
        on_new_line: bool = False,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        """Add to a context's end. With `expected_version`, a call that is repeated cannot append twice."""
        options = {"id": id, "expected_version": expected_version, "on_new_line": on_new_line}
        request = context_request(pb.AppendContextRequest, content, **options)
        return self._write_context(self._contexts.AppendContext, request, on_progress, timeout)

    def replace_context(
        self,
        id: str,
        content: Prompt,
        *,
        expected_version: int | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        """Swap a context's content. Only what follows the first difference is computed."""
        request = context_request(pb.ReplaceContextRequest, content, id=id, expected_version=expected_version)
        return self._write_context(self._contexts.ReplaceContext, request, on_progress, timeout)

    def list_contexts(self, *, timeout: float | None = None) -> list[Context]:
        answer = self._call(self._contexts.ListContexts, pb.ListContextsRequest(), timeout)
        return [from_message(context, Context) for context in answer.contexts]

    def get_context(self, id: str, *, timeout: float | None = None) -> Context:
        answer = self._call(self._contexts.GetContext, message_of(pb.GetContextRequest, id=id), timeout)
        return from_message(answer.context, Context)

    def extend_context(self, id: str, ttl_seconds: int, *, timeout: float | None = None) -> Context:
        """Make the context expire `ttl_seconds` from now."""
        request = message_of(pb.ExtendContextRequest, id=id, ttl_seconds=ttl_seconds)
        answer = self._call(self._contexts.ExtendContext, request, timeout)
        return from_message(answer.context, Context)

    def delete_context(self, id: str, *, timeout: float | None = None) -> None:
        self._call(self._contexts.DeleteContext, message_of(pb.DeleteContextRequest, id=id), timeout)

    def context_usage(self, *, timeout: float | None = None) -> list[ContextUsage]:
        """Return the caller's use of its quota. An operator gets a row for every tenant that has contexts."""
        answer = self._call(self._contexts.GetContextUsage, pb.GetContextUsageRequest(), timeout)
        return [from_message(usage, ContextUsage) for usage in answer.tenants]

    def status(self, *, timeout: float | None = None) -> ClusterStatus:
        answer = self._call(self._cluster.GetStatus, pb.GetStatusRequest(), timeout)
        return from_message(answer, ClusterStatus)

    def test_links(self, sizes: Sequence[int]) -> Iterator[TransferResult]:
        """Time a transfer of each size, in bytes, between every pair of workers. This slows their other work."""
        with self._streaming(self._cluster.TestLinks, pb.TestLinksRequest(sizes=sizes)) as call:
            for message in call:
                yield from_message(message, TransferResult)

    def diagnose(self) -> Iterator[Check]:
        """Check each worker, and try a hand-off over each link."""
        with self._streaming(self._cluster.Diagnose, pb.DiagnoseRequest()) as call:
            for message in call:
                yield from_message(message, Check)

    def drain(self, worker: str, *, undo: bool = False, timeout: float | None = None) -> WorkerStatus:
        """Move a worker's requests elsewhere and route no more to it. `undo` puts it back in service."""
        answer = self._call(self._cluster.Drain, pb.DrainRequest(worker=worker, undo=undo), timeout)
        return from_message(answer.worker, WorkerStatus)

    def set_role(self, worker: str, role: Role, *, timeout: float | None = None) -> WorkerStatus:
        answer = self._call(self._cluster.SetRole, pb.SetRoleRequest(worker=worker, role=role), timeout)
        return from_message(answer.worker, WorkerStatus)

    def update_weights(
        self, weights: Weights, *, on_progress: OnProgress | None = None, timeout: float | None = None
    ) -> WeightsUpdate:
        """Upload a local checkpoint folder or a `state_dict`, and return once new requests use those weights."""
        upload = WeightsUpload(weights, on_progress)
        send = self._cluster.UpdateWeights.future
        with upload.raising_read_errors(), self._streaming(send, iter(upload), timeout) as call:
            return from_message(call.result(), WeightsUpdate)

    def load_lora(
        self, name: str, path: Folder, *, on_progress: OnProgress | None = None, timeout: float | None = None
    ) -> LoraAdapter:
        """Upload a local folder that peft saved, or an adapter on the hub. Requests can then pass `model=name`."""
        upload = AdapterUpload(name, path, on_progress)
        with (
            upload.raising_read_errors(),
            self._streaming(self._cluster.LoadLora.future, iter(upload), timeout) as call,
        ):
            return from_message(call.result().adapter, LoraAdapter)

    def unload_lora(self, name: str, *, timeout: float | None = None) -> None:
        """Stop serving an adapter. Running requests finish on it."""
        self._call(self._cluster.UnloadLora, message_of(pb.UnloadLoraRequest, name=name), timeout)

    def list_loras(self, *, timeout: float | None = None) -> list[LoraAdapter]:
        return list(self.status(timeout=timeout).adapters)

    def stop(self, *, timeout: float | None = None) -> None:
        """Stop every worker and gateway."""
        self._call(self._cluster.Stop, pb.StopRequest(), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_context(
        self, method: Any, request: object, on_progress: OnProgress | None, timeout: float | None
    ) -> Context:
        with self._streaming(method, request, timeout) as call:
            for message in call:
                if on_progress:
                    on_progress(message.tokens_done, message.tokens)
        return from_message(message.context, Context)

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self._translated_errors():
            return method(request, **self._call_options(timeout))
