"""The gRPC InferenceService: Generate, GenerateStream, GenerateBatch, Ask, Tokenize and Detokenize."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

import msgspec
from google.protobuf.message import Message

from kvrelay.api.answer import Answer
from kvrelay.api.auth import Caller
from kvrelay.api.grpc.calls import Call, UnreadError, caller_of, headers_of, write_in_time
from kvrelay.api.grpc.requests import parse_question, parse_request
from kvrelay.api.grpc.serialization import as_field, serialize_whole
from kvrelay.api.limits.inputs import SMALL_BYTES
from kvrelay.api.openai.endpoints import start_answer
from kvrelay.api.request_log import new_request_id, record_refusal
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, KvrelayError, UnavailableError, status_of
from kvrelay.protobuf import REQUEST_ID_HEADER, chunk_to_message, to_message, to_plain
from kvrelay.results import Chunk
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc

Parsed = TypeVar("Parsed")
Asked = TypeVar("Asked", bound=Message)

BATCH_WINDOW = 32
"""How many of a batch's requests run at once."""


class Inference(rpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> None:  # type: ignore[override]
        # The write comes before the answer is closed, so the answer counts as held until the client has read it.
        async with self._answer(request, call) as answer:
            await call.write(await _join(await serialize_whole(answer)))

    async def GenerateStream(self, request: pb.GenerateRequest, call: Call) -> None:  # type: ignore[override]
        # Chunks are written, not yielded, so that a cancelled call unwinds this frame without a garbage collection.
        async with self._answer(request, call) as answer:
            async for chunk in answer:
                await call.write(chunk_to_message(chunk))

    async def Ask(self, request: pb.AskRequest, call: Call) -> None:  # type: ignore[override]
        caller = caller_of(self._service, call)
        request_id = caller.request_id or new_request_id()
        caller = replace(caller, request_id=request_id)  # The notes and the answer are all logged under this id.
        question, options = await self._parse(parse_question, request, caller)
        await call.send_initial_metadata(((REQUEST_ID_HEADER, request_id),))
        async with aclosing(self._service.ask(question, options, caller, call.time_remaining())) as events:
            async for event in events:
                message = to_message({"chunk" if isinstance(event, Chunk) else "note": event}, pb.AskResponse)
                await write_in_time(call, message)

    async def Tokenize(self, request: pb.TokenizeRequest, call: Call) -> pb.TokenizeResponse:
        caller = caller_of(self._service, call)
        parsed = await self._parse(parse_request, request.request, caller)
        return pb.TokenizeResponse(token_ids=await self._service.tokenize(parsed.prompts[0], parsed.options, caller))

    async def Detokenize(self, request: pb.DetokenizeRequest, call: Call) -> pb.DetokenizeResponse:
        caller = caller_of(self._service, call)
        fields = await self._parse(to_plain, request, caller)
        return pb.DetokenizeResponse(text=await self._service.detokenize(fields["token_ids"], caller))

    async def GenerateBatch(self, requests: AsyncIterator[pb.GenerateBatchRequest], call: Call) -> None:  # type: ignore[override]
        caller = caller_of(self._service, call)
        inputs = self._service.inputs
        window = asyncio.Semaphore(BATCH_WINDOW)
        writing = asyncio.Lock()
        indices = itertools.count()

        async def run(index: int, item: pb.GenerateBatchRequest) -> None:
            with ExitStack() as held:
                outcome = await self._batch_outcome(item, caller, call, held)
                response = await _join([pb.GenerateBatchResponse(index=index).SerializeToString(), *outcome])
                async with writing:
                    try:
                        await write_in_time(call, response)
                    except UnreadError as error:
                        unsent = held.pop_all()  # gRPC still holds this answer, so it still counts.
                        error.writing.add_done_callback(lambda _: unsent.close())
                        raise
            window.release()

        try:
            async with asyncio.TaskGroup() as running:
                async for item in requests:
                    await window.acquire()
                    if (size := item.ByteSize()) > SMALL_BYTES:
                        await inputs.bytes.wait_for_half(caller.tenant, size)
                    reservation = inputs.hold(caller.tenant, size)
                    running.create_task(run(next(indices), item)).add_done_callback(lambda _, h=reservation: h.close())  # type: ignore[misc]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _batch_outcome(
        self, item: pb.GenerateBatchRequest, caller: Caller, call: Call, held: ExitStack
    ) -> list[bytes]:
        """Return one item's serialized answer or error. UnavailableError is raised, as every later item would fail."""
        service = self._service
        try:
            if item.HasField("openai"):
                body = item.openai.body.encode()
                answer, response, _ = await start_answer(service, item.openai.url, body, caller, background=True)
                held.enter_context(closing(answer))
                return as_field(
                    pb.GenerateBatchResponse.OPENAI_BODY_FIELD_NUMBER, [msgspec.json.encode(await response.whole())]
                )
            request = replace(await self._parse(parse_request, item.request, caller), background=True)
            answer = held.enter_context(closing(await service.answer(request, caller)))
            return as_field(pb.GenerateBatchResponse.RESPONSE_FIELD_NUMBER, await serialize_whole(answer))
        except UnavailableError:
            raise
        except KvrelayError as error:
            record_refusal(service.gateway.metrics, error, headers_of(call), caller.tenant)
            field = error.field if isinstance(error, InvalidRequestError) else None
            refusal = pb.BatchError(code=status_of(error).grpc, message=str(error)[:1000], field=field)
            return [pb.GenerateBatchResponse(error=refusal).SerializeToString()]

    @asynccontextmanager
    async def _answer(self, request: pb.GenerateRequest, call: Call) -> AsyncIterator[Answer]:
        caller = caller_of(self._service, call)
        parsed = await self._parse(parse_request, request, caller)
        with closing(await self._service.answer(parsed, caller, call.time_remaining())) as answer:
            # The id is sent at once, because a call that times out never gets the report or the trailers.
            await call.send_initial_metadata(((REQUEST_ID_HEADER, answer.request_id),))
            yield answer

    async def _parse(self, parse: Callable[[Asked], Parsed], message: Asked, caller: Caller) -> Parsed:
        return await self._service.inputs.run(caller.tenant, message.ByteSize(), partial(parse, message))


async def _join(parts: list[bytes]) -> bytes:
    """Concatenate the parts. A large join runs on a thread, where it releases the GIL and frees the event loop."""
    return await asyncio.to_thread(b"".join, parts) if sum(map(len, parts)) > SMALL_BYTES else b"".join(parts)
