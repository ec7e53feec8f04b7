"""The gRPC service for named contexts."""

from contextlib import aclosing
from functools import partial
from typing import Any

from google.protobuf.message import Message

from kvrelay.api.auth import Caller
from kvrelay.api.contexts.operations import in_parts
from kvrelay.api.contexts.writer import Steps
from kvrelay.api.grpc.calls import Call, caller_of
from kvrelay.api.grpc.requests import ContentRequest, prompt_in
from kvrelay.api.request import APPEND_OPTIONS, CONTEXT_OPTIONS, LIFETIME, REPLACE_OPTIONS, Prompt, check
from kvrelay.api.service import Service
from kvrelay.protobuf import to_message
from kvrelay.results import Context
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc


class Contexts(rpc.ContextServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def CreateContext(self, request: pb.CreateContextRequest, call: Call) -> None:  # type: ignore[override]
        caller, prompt, fields = await self._parse(request, call)
        steps = self._service.create_context(prompt, check(CONTEXT_OPTIONS, fields), caller)
        await _write(steps, call, pb.CreateContextResponse)

    async def AppendContext(self, request: pb.AppendContextRequest, call: Call) -> None:  # type: ignore[override]
        caller, prompt, fields = await self._parse(request, call)
        steps = self._service.change_context(request.id, prompt, check(APPEND_OPTIONS, fields), caller)
        await _write(steps, call, pb.AppendContextResponse)

    async def ReplaceContext(self, request: pb.ReplaceContextRequest, call: Call) -> None:  # type: ignore[override]
        caller, prompt, fields = await self._parse(request, call)
        steps = self._service.change_context(request.id, prompt, check(REPLACE_OPTIONS, fields), caller)
        await _write(steps, call, pb.ReplaceContextResponse)

    async def ListContexts(self, request: pb.ListContextsRequest, call: Call) -> pb.ListContextsResponse:
        found = await self._service.contexts.describe(caller_of(self._service, call))
        response = pb.ListContextsResponse()
        async for part in in_parts(found):
            response.MergeFrom(to_message({"contexts": part}, pb.ListContextsResponse))
        return response

    async def GetContext(self, request: pb.GetContextRequest, call: Call) -> pb.GetContextResponse:
        [found] = await self._service.contexts.describe(caller_of(self._service, call), request.id)
        return to_message({"context": found}, pb.GetContextResponse)

    async def ExtendContext(self, request: pb.ExtendContextRequest, call: Call) -> pb.ExtendContextResponse:
        ttl_s = check(LIFETIME, {"ttl_seconds": request.ttl_seconds}).ttl_seconds
        extended = await self._service.contexts.extend(request.id, ttl_s, caller_of(self._service, call))
        return to_message({"context": extended}, pb.ExtendContextResponse)

    async def DeleteContext(self, request: pb.DeleteContextRequest, call: Call) -> pb.DeleteContextResponse:
        await self._service.contexts.delete(request.id, caller_of(self._service, call))
        return pb.DeleteContextResponse()

    async def GetContextUsage(self, request: pb.GetContextUsageRequest, call: Call) -> pb.GetContextUsageResponse:
        tenants = await self._service.contexts.usage(caller_of(self._service, call))
        return to_message({"tenants": tenants}, pb.GetContextUsageResponse)

    async def _parse(self, request: ContentRequest, call: Call) -> tuple[Caller, Prompt, dict[str, Any]]:
        """Return the caller, the content and the options."""
        caller = caller_of(self._service, call)
        parse = partial(prompt_in, request, "text")
        prompt, fields = await self._service.inputs.run(caller.tenant, request.ByteSize(), parse)
        fields.pop("id", None)
        return caller, prompt, fields


async def _write(steps: Steps, call: Call, response: type[Message]) -> None:
    async with aclosing(steps):
        async for step in steps:
            if isinstance(step, Context):
                progress = {"tokens_done": step.tokens, "tokens": step.tokens, "context": step}
            else:
                progress = step._asdict()
            await call.write(to_message(progress, response))
