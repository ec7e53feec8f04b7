"""Wraps every gRPC call: it authenticates the caller, reads the messages, and turns errors into statuses."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health

from kvrelay.api.auth import ANONYMOUS_TENANT, Caller
from kvrelay.api.grpc.calls import Call, UnreadError, headers_of
from kvrelay.api.limits.element_counts import check_protobuf
from kvrelay.api.limits.fair_limit import FairLimit, Reservation
from kvrelay.api.limits.inputs import BODY_S, SMALL_BYTES
from kvrelay.api.request import MAX_REQUEST_BYTES
from kvrelay.api.request_log import record_refusal
from kvrelay.api.service import Service
from kvrelay.errors import DeadlineExceededError, InvalidRequestError, KvrelayError, OverloadedError, invalid, status_of
from kvrelay.protobuf import FIELD_TRAILER, REQUEST_ID_HEADER, RETRY_TRAILER

OPEN_TO_ALL = f"/{health.SERVICE_NAME}/"
READ_ONLY = ("/kvrelay.v1.ClusterService/GetStatus", "/grpc.reflection.")
OPEN_TO_TENANTS = ("/kvrelay.v1.InferenceService/", "/kvrelay.v1.ContextService/", *READ_ONLY)
"""Every other call is for operators."""
NEED_CAPACITY = ("/Generate", "/GenerateStream", "/Ask", "/CreateContext", "/AppendContext", "/ReplaceContext")
MAX_STREAMING_CALLS = 64
"""The most calls that send a stream of messages, such as batches. Each may be part-way through a large message."""
MAX_HEALTH_CALLS = 4096
"""Health calls need no key, and a health watch never ends."""
SLOW_READ_S = 5.0


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Runs every call as a stream of raw bytes in both directions, which is the same on the wire.

    gRPC would otherwise wait for a request with no deadline, and parse it on the event loop with no limits.
    A method may raise a KvrelayError, and may write bytes that it has serialized itself.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._streaming_calls = FairLimit(MAX_STREAMING_CALLS, "batches and other calls that stream their requests")
        self._health_calls = FairLimit(MAX_HEALTH_CALLS, "health checks and watches")

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None

        async def run(_: object, call: Call) -> None:
            await self._run(handler_call_details.method, handler, call)

        return grpc.stream_stream_rpc_method_handler(run, response_serializer=_serialize)

    async def _run(self, method: str, handler: Any, call: Call) -> None:
        service = self._service
        headers = headers_of(call)
        tenant = None
        try:
            if method.startswith(OPEN_TO_ALL):
                caller = Caller(ANONYMOUS_TENANT)
            else:
                caller = service.auth.caller(headers, read_only=method.startswith(READ_ONLY))
            tenant = caller.tenant
            if not method.startswith((OPEN_TO_ALL, *OPEN_TO_TENANTS)):
                caller.require_operator()
            if method.endswith(NEED_CAPACITY):
                service.check_capacity(caller)
            with closing(self._health_calls.hold(tenant, 1)) if method.startswith(OPEN_TO_ALL) else nullcontext():
                await self._serve(handler, call, tenant)
        except KvrelayError as error:
            request_id = record_refusal(service.gateway.metrics, error, headers, tenant)
            if isinstance(error, UnreadError):
                await error.writing
            await _abort(call, error, request_id)

    async def _serve(self, handler: Any, call: Call, tenant: str) -> None:
        kind = type(handler.request_deserializer(b""))
        behavior = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        with ExitStack() as held:
            if handler.request_streaming:
                held.enter_context(closing(self._streaming_calls.hold(tenant, 1)))
                result = behavior(self._messages(call, kind, tenant), call)
            else:
                reservation = held.enter_context(closing(self._service.inputs.hold(tenant)))
                result = behavior(await self._parse(await _read_request(call, reservation), kind, tenant), call)
            if inspect.isasyncgen(result):
                async for response in result:
                    await call.write(response)
            elif (response := await result) is not None:
                await call.write(response)

    async def _messages(self, call: Call, kind: type[Message], tenant: str) -> AsyncIterator[Message]:
        while isinstance(encoded := await call.read(), bytes):
            yield await self._parse(encoded, kind, tenant)

    async def _parse(self, encoded: bytes, kind: type[Message], tenant: str) -> Message:
        try:
            if len(encoded) <= SMALL_BYTES:
                return kind.FromString(encoded)
            return await self._service.inputs.run(tenant, len(encoded), partial(_parse_large, encoded, kind))
        except DecodeError:
            raise invalid("request", f"is not a valid {kind.DESCRIPTOR.name}") from None


async def _read_request(call: Call, reservation: Reservation) -> bytes:
    """Read a unary request. gRPC hides how much has arrived, so a slow message is charged as the largest possible."""
    reading = asyncio.ensure_future(call.read())
    try:
        await asyncio.wait([reading], timeout=SLOW_READ_S)
        if not reading.done():
            reservation.resize(MAX_REQUEST_BYTES)
            await asyncio.wait([reading], timeout=BODY_S - SLOW_READ_S)
        if not reading.done():
            raise DeadlineExceededError(f"the request took longer than the limit of {BODY_S:g} s to arrive")
    finally:
        reading.cancel()
    if not isinstance(encoded := reading.result(), bytes):
        raise invalid("request", f"is missing, or larger than the limit of {MAX_REQUEST_BYTES} bytes")
    reservation.resize(len(encoded))
    return encoded


def _parse_large(encoded: bytes, kind: type[Message]) -> Message:
    check_protobuf(encoded, kind.DESCRIPTOR)
    return kind.FromString(encoded)


def _serialize(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


async def _abort(call: Call, error: KvrelayError, request_id: str) -> None:
    trailers = [(REQUEST_ID_HEADER, request_id)]
    if isinstance(error, InvalidRequestError) and error.field:
        trailers.append((FIELD_TRAILER, error.field))
    if isinstance(error, OverloadedError):
        trailers.append((RETRY_TRAILER, str(round(error.retry_after_s * 1000))))
    await call.abort(grpc.StatusCode[status_of(error).grpc], str(error)[:1000], tuple(trailers))
