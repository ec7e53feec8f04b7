"""The gRPC service that generates."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace

import msgspec

from kvrelay.api.access import Caller
from kvrelay.api.answer import Answer
from kvrelay.api.grpc_calls import Call, as_statuses, caller_of, prompt_in
from kvrelay.api.openai_calls import answer_whole
from kvrelay.api.outbox import UNREAD_S
from kvrelay.api.request import (
    MAX_ITEMS,
    QUESTION,
    Options,
    Question,
    Request,
    check,
    check_count,
    check_options,
)
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, KvrelayError, UnavailableError, invalid
from kvrelay.protobuf import status_code, to_message, to_plain
from kvrelay.results import Chunk
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc

BATCH_WINDOW = 32
"""A batch's requests that run at once."""


class Inference(rpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> pb.GenerateResponse:
        async with self._answer(request, call) as answer:
            return to_message(await answer.whole(), pb.GenerateResponse)

    async def GenerateStream(self, request: pb.GenerateRequest, call: Call) -> None:  # type: ignore[override]
        # Written rather than yielded: a cancelled call then unwinds this frame, and does not wait to be collected.
        async with self._answer(request, call) as answer:
            async for chunk in answer:
                await call.write(to_message(chunk, pb.GenerateStreamResponse))

    async def Ask(self, request: pb.AskRequest, call: Call) -> None:  # type: ignore[override]
        async with as_statuses(call):
            caller = caller_of(self._service, call.invocation_metadata())
            question, options = await asyncio.to_thread(_parse_question, request)
            async with aclosing(self._service.ask(question, options, caller, call.time_remaining())) as events:
                async for event in events:
                    message = to_message({"chunk" if isinstance(event, Chunk) else "note": event}, pb.AskResponse)
                    writing = asyncio.ensure_future(call.write(message))
                    try:
                        await asyncio.wait_for(asyncio.shield(writing), UNREAD_S)
                    except TimeoutError:
                        await events.aclose()  # which frees its room, and its version of the weights
                        await writing  # no status can follow a write that was cut short
                        raise KvrelayError(f"the client read nothing for {UNREAD_S:g} s") from None

    async def GenerateBatch(self, requests: AsyncIterator[pb.GenerateBatchRequest], call: Call) -> None:  # type: ignore[override]
        caller = caller_of(self._service, call.invocation_metadata())
        window, writing, indices = asyncio.Semaphore(BATCH_WINDOW), asyncio.Lock(), itertools.count()

        async def run(index: int, item: pb.GenerateBatchRequest) -> None:
            response = await self._batch_outcome(item, caller)
            response.index = index
            async with writing:
                await call.write(response)
            window.release()

        async with as_statuses(call):
            try:
                async with asyncio.TaskGroup() as running:
                    async for item in requests:
                        await window.acquire()
                        running.create_task(run(next(indices), item))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _batch_outcome(self, item: pb.GenerateBatchRequest, caller: Caller) -> pb.GenerateBatchResponse:
        """With the server unavailable every later request would fail too, so that ends the call."""
        service = self._service
        try:
            if item.HasField("openai"):
                body = await answer_whole(service, item.openai.url, item.openai.body.encode(), caller)
                return pb.GenerateBatchResponse(openai_body=msgspec.json.encode(body).decode())
            request = replace(await asyncio.to_thread(_parse, item.request), background=True)
            with closing(await service.answer(request, caller)) as answer:
                return pb.GenerateBatchResponse(response=to_message(await answer.whole(), pb.GenerateResponse))
        except UnavailableError:
            raise
        except KvrelayError as error:
            field = error.field if isinstance(error, InvalidRequestError) else None
            code = status_code(error).name
            return pb.GenerateBatchResponse(error=pb.BatchError(code=code, message=str(error)[:1000], field=field))

    @asynccontextmanager
    async def _answer(self, request: pb.GenerateRequest, call: Call) -> AsyncIterator[Answer]:
        async with as_statuses(call):
            caller = caller_of(self._service, call.invocation_metadata())
            parsed = await asyncio.to_thread(_parse, request)
            answer = await self._service.answer(parsed, caller, call.time_remaining())
            try:
                yield answer
            finally:
                answer.close()


def _parse(message: pb.GenerateRequest) -> Request:
    check_count("logit_bias", message.logit_bias, MAX_ITEMS)
    prompt, fields = prompt_in(message, "prompt")
    return Request([prompt], check_options(fields))


def _parse_question(message: pb.AskRequest) -> tuple[Question, Options]:
    check_count("logit_bias", message.options.logit_bias, MAX_ITEMS)
    for field, _ in message.options.ListFields():
        if field.name in ("prompt", "token_ids", "messages"):
            raise invalid(field.name, "cannot be sent together with a document")
    fields = to_plain(message)
    options = {name: value for name, value in fields.pop("options", {}).items() if value not in ("", [])}
    return check(QUESTION, fields), check_options(options)
