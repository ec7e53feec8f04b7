import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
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
from kvrelay.client.sync_client import Client
from kvrelay.client.upload import Folder, Weights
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


class AsyncClient(Connection):
    """The asyncio version of `Client`. Create it on the loop that uses it. Cancelling a task cancels its request."""

    _grpc = grpc.aio

    async def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        answer = await self._call(self._inference.Generate, generate_request(prompt, options), timeout)
        return from_message(answer, Completion)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        with self._streaming(self._inference.GenerateStream, generate_request(prompt, options), timeout) as call:
            async for message in call:
                yield chunk_from_message(message)

    async def ask(
        self,
        document: str,
        question: str,
        *,
        segment_tokens: int | None = None,
        note_tokens: int | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[MarginNote | Chunk, None]:
        request = ask_request(document, question, segment_tokens, note_tokens, options)
        with self._streaming(self._inference.Ask, request, timeout) as call:
            async for message in call:
                if event := ask_event(message):
                    yield event

    async def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> AsyncGenerator[BatchResult, None]:
        with self._streaming(self._inference.GenerateBatch, batch_requests(prompts, options)) as call:
            async for message in call:
                yield batch_result(message)

    async def tokenize(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> list[int]:
        request = pb.TokenizeRequest(request=generate_request(prompt, options))
        answer = await self._call(self._inference.Tokenize, request, timeout)
        return list(answer.token_ids)

    async def detokenize(self, tokens: Sequence[int], *, timeout: float | None = None) -> str:
        request = message_of(pb.DetokenizeRequest, token_ids=tokens)
        answer = await self._call(self._inference.Detokenize, request, timeout)
        return str(answer.text)

    async def create_context(
        self,
        content: Prompt,
        *,
        ttl_seconds: int | None = None,
        name: str = "",
        compact: float | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        request = context_request(pb.CreateContextRequest, content, ttl_seconds=ttl_seconds, name=name, compact=compact)
        return await self._write_context(self._contexts.CreateContext, request, on_progress, timeout)

    async def append_context(
        self,
        id: str,
        content: Prompt,
        *,
        expected_version: int | None = None,
        on_new_line: bool = False,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        options = {"id": id, "expected_version": expected_version, "on_new_line": on_new_line}
        request = context_request(pb.AppendContextRequest, content, **options)
        return await self._write_context(self._contexts.AppendContext, request, on_progress, timeout)

    async def replace_context(
        self,
        id: str,
        content: Prompt,
        *,
        expected_version: int | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Context:
        request = context_request(pb.ReplaceContextRequest, content, id=id, expected_version=expected_version)
        return await self._write_context(self._contexts.ReplaceContext, request, on_progress, timeout)

    async def list_contexts(self, *, timeout: float | None = None) -> list[Context]:
        answer = await self._call(self._contexts.ListContexts, pb.ListContextsRequest(), timeout)
        return [from_message(context, Context) for context in answer.contexts]

    async def get_context(self, id: str, *, timeout: float | None = None) -> Context:
        answer = await self._call(self._contexts.GetContext, message_of(pb.GetContextRequest, id=id), timeout)
        return from_message(answer.context, Context)

    async def extend_context(self, id: str, ttl_seconds: int, *, timeout: float | None = None) -> Context:
        request = message_of(pb.ExtendContextRequest, id=id, ttl_seconds=ttl_seconds)
        answer = await self._call(self._contexts.ExtendContext, request, timeout)
        return from_message(answer.context, Context)

    async def delete_context(self, id: str, *, timeout: float | None = None) -> None:
        await self._call(self._contexts.DeleteContext, message_of(pb.DeleteContextRequest, id=id), timeout)

    async def context_usage(self, *, timeout: float | None = None) -> list[ContextUsage]:
        answer = await self._call(self._contexts.GetContextUsage, pb.GetContextUsageRequest(), timeout)
        return [from_message(usage, ContextUsage) for usage in answer.tenants]

    async def status(self, *, timeout: float | None = None) -> ClusterStatus:
        answer = await self._call(self._cluster.GetStatus, pb.GetStatusRequest(), timeout)
        return from_message(answer, ClusterStatus)

    async def test_links(self, sizes: Sequence[int]) -> AsyncIterator[TransferResult]:
        with self._streaming(self._cluster.TestLinks, pb.TestLinksRequest(sizes=sizes)) as call:
            async for message in call:
                yield from_message(message, TransferResult)

    async def diagnose(self) -> AsyncIterator[Check]:
        with self._streaming(self._cluster.Diagnose, pb.DiagnoseRequest()) as call:
            async for message in call:
                yield from_message(message, Check)

    async def drain(self, worker: str, *, undo: bool = False, timeout: float | None = None) -> WorkerStatus:
        answer = await self._call(self._cluster.Drain, pb.DrainRequest(worker=worker, undo=undo), timeout)
        return from_message(answer.worker, WorkerStatus)

    async def set_role(self, worker: str, role: Role, *, timeout: float | None = None) -> WorkerStatus:
        answer = await self._call(self._cluster.SetRole, pb.SetRoleRequest(worker=worker, role=role), timeout)
        return from_message(answer.worker, WorkerStatus)

    async def update_weights(
        self, weights: Weights, *, on_progress: OnProgress | None = None, timeout: float | None = None
    ) -> WeightsUpdate:
        """Run `Client.update_weights` on another thread, which also calls `on_progress`."""
        # When a server refuses in the middle of a write, grpc.aio replaces its reason with an internal error.
        with Client(self._address, **self._credentials) as client:
            return await asyncio.to_thread(client.update_weights, weights, on_progress=on_progress, timeout=timeout)

    async def load_lora(
        self, name: str, path: Folder, *, on_progress: OnProgress | None = None, timeout: float | None = None
    ) -> LoraAdapter:
        """Run `Client.load_lora` on another thread, for the same reason as `update_weights`."""
        with Client(self._address, **self._credentials) as client:
            return await asyncio.to_thread(client.load_lora, name, path, on_progress=on_progress, timeout=timeout)

    async def unload_lora(self, name: str, *, timeout: float | None = None) -> None:
        await self._call(self._cluster.UnloadLora, message_of(pb.UnloadLoraRequest, name=name), timeout)

    async def list_loras(self, *, timeout: float | None = None) -> list[LoraAdapter]:
        return list((await self.status(timeout=timeout)).adapters)

    async def stop(self, *, timeout: float | None = None) -> None:
        await self._call(self._cluster.Stop, pb.StopRequest(), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _write_context(
        self, method: Any, request: object, on_progress: OnProgress | None, timeout: float | None
    ) -> Context:
        with self._streaming(method, request, timeout) as call:
            async for message in call:
                if on_progress:
                    on_progress(message.tokens_done, message.tokens)
        return from_message(message.context, Context)

    async def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with self._translated_errors():
            return await method(request, **self._call_options(timeout))
