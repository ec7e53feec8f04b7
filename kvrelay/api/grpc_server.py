"""The gRPC API, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.api.answer import Answer
from kvrelay.api.request import (
    MAX_ITEMS,
    MAX_REQUEST_BYTES,
    MESSAGES,
    Prompt,
    Request,
    check,
    check_count,
    check_options,
)
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, KvrelayError, SetupError, invalid
from kvrelay.protobuf import FIELD_TRAILER, STATUS_CODES, to_message, to_plain
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc

Context = grpc.aio.ServicerContext[Any, Any]

SERVICES = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server on the port would quietly take half of the calls
]


class Inference(rpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._answer(request, context) as answer:
            return to_message(await answer.whole(), pb.GenerateResponse)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written rather than yielded: a cancelled call then unwinds this frame, and does not wait to be collected.
        async with self._answer(request, context) as answer:
            async for chunk in answer:
                await context.write(to_message(chunk, pb.GenerateStreamResponse))

    @asynccontextmanager
    async def _answer(self, request: pb.GenerateRequest, context: Context) -> AsyncIterator[Answer]:
        async with _as_statuses(context):
            answer = await self._service.answer(await asyncio.to_thread(_parse, request))
            try:
                yield answer
            finally:
                answer.close()


class Cluster(rpc.ClusterServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return to_message(await self._service.status(), pb.GetStatusResponse)

    async def TestLinks(self, request: pb.TestLinksRequest, context: Context) -> None:  # type: ignore[override]
        async with _as_statuses(context), aclosing(self._service.test_links(list(request.sizes))) as results:
            async for result in results:
                await context.write(to_message(result, pb.TestLinksResponse))


@asynccontextmanager
async def _as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except KvrelayError as error:
        field = error.field if isinstance(error, InvalidRequestError) else None
        code = STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL)
        await context.abort(code, str(error)[:1000], ((FIELD_TRAILER, field),) if field else ())


@asynccontextmanager
async def serve_grpc(service: Service, address: str) -> AsyncIterator[int]:
    """Yields the port."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    rpc.add_InferenceServiceServicer_to_server(Inference(service), server)
    rpc.add_ClusterServiceServicer_to_server(Cluster(service), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    for name in SERVICES:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen for gRPC on {address}; choose another --grpc-port") from error

    async def report_the_end() -> None:
        await service.gateway.until_empty()
        await checks.enter_graceful_shutdown()

    await server.start()
    watching = asyncio.create_task(report_the_end())
    try:
        yield port
    finally:
        watching.cancel()
        await server.stop(grace=1)


def _parse(message: pb.GenerateRequest) -> Request:
    check_count("messages", message.messages, MAX_ITEMS)
    check_count("logit_bias", message.logit_bias, MAX_ITEMS)
    fields = to_plain(message)
    text, tokens, messages = fields.pop("prompt", None), fields.pop("token_ids"), fields.pop("messages")
    prompts = [Prompt("prompt", text)] if text is not None else []
    prompts += [Prompt("token_ids", tokens)] if tokens else []
    prompts += [Prompt("messages", check(MESSAGES, messages, "messages"))] if messages else []
    if not prompts:
        raise invalid("prompt", "is empty, and so are token_ids and messages")
    if len(prompts) > 1:
        raise invalid(prompts[1].field, f"cannot be sent together with {prompts[0].field}")
    return Request(prompts, check_options({name: value for name, value in fields.items() if value != ""}))
