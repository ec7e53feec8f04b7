"""The gRPC server, with ClusterService and the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.api.grpc.calls import Call, caller_of
from kvrelay.api.grpc.contexts import Contexts
from kvrelay.api.grpc.inference import Inference
from kvrelay.api.grpc.interceptor import CallInterceptor
from kvrelay.api.http.connections import HEADERS_S, IDLE_S, SPARE_CONNECTIONS
from kvrelay.api.request import MAX_REQUEST_BYTES, ROLE, check
from kvrelay.api.service import Service
from kvrelay.errors import SetupError
from kvrelay.gateway.diagnosis import diagnose
from kvrelay.protobuf import KEEPALIVE_OPTIONS, from_message, to_message
from kvrelay.protocol.messages import CheckpointChunk
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc

SERVICES = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
CALLS_PER_CONNECTION = 16_384
HEALTH_EVERY_S = 1.0
"""A stalled cluster produces no event, so health is also checked on a timer."""
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise a second server on the port would quietly take half of the calls.
    ("grpc.server_handshake_timeout_ms", int(HEADERS_S * 1000)),
    ("grpc.max_connection_idle_ms", IDLE_S * 1000),  # Clients reconnect by themselves.
    ("grpc.max_concurrent_streams", CALLS_PER_CONNECTION),
    ("grpc.http2.max_ping_strikes", 0),  # Clients may ping as often as they like.
    ("grpc.keepalive_permit_without_calls", 1),
    *KEEPALIVE_OPTIONS,
]


class Cluster(rpc.ClusterServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def GetStatus(self, request: pb.GetStatusRequest, call: Call) -> pb.GetStatusResponse:
        caller = caller_of(self._service, call, read_only=True)
        return to_message(await self._service.status_for(caller), pb.GetStatusResponse)

    async def TestLinks(self, request: pb.TestLinksRequest, call: Call) -> None:  # type: ignore[override]
        async with aclosing(self._service.test_links(list(request.sizes))) as results:
            async for result in results:
                await call.write(to_message(result, pb.TestLinksResponse))

    async def Diagnose(self, request: pb.DiagnoseRequest, call: Call) -> None:  # type: ignore[override]
        async with aclosing(diagnose(self._service.gateway)) as checks:
            async for found in checks:
                await call.write(to_message(found, pb.DiagnoseResponse))

    async def Drain(self, request: pb.DrainRequest, call: Call) -> pb.DrainResponse:
        worker = await self._service.gateway.drain(request.worker, request.undo)
        return to_message({"worker": worker}, pb.DrainResponse)

    async def SetRole(self, request: pb.SetRoleRequest, call: Call) -> pb.SetRoleResponse:
        worker = await self._service.gateway.set_role(request.worker, check(ROLE, request.role, "role"))
        return to_message({"worker": worker}, pb.SetRoleResponse)

    async def UpdateWeights(
        self, requests: AsyncIterator[pb.UpdateWeightsRequest], call: Call
    ) -> pb.UpdateWeightsResponse:
        chunks = (from_message(request, CheckpointChunk) async for request in requests)
        return to_message(await self._service.update_weights(chunks), pb.UpdateWeightsResponse)

    async def LoadLora(self, requests: AsyncIterator[pb.LoadLoraRequest], call: Call) -> pb.LoadLoraResponse:
        first = await anext(requests, pb.LoadLoraRequest())
        others = (from_message(request, CheckpointChunk) async for request in requests)
        adapter = await self._service.adapters.load(first.name, from_message(first, CheckpointChunk), others)
        return to_message({"adapter": adapter}, pb.LoadLoraResponse)

    async def UnloadLora(self, request: pb.UnloadLoraRequest, call: Call) -> pb.UnloadLoraResponse:
        await self._service.adapters.unload(request.name)
        return pb.UnloadLoraResponse()

    async def Stop(self, request: pb.StopRequest, call: Call) -> pb.StopResponse:
        await asyncio.shield(self._service.stop())  # A caller that hangs up must not interrupt the shutdown.
        return pb.StopResponse()


@asynccontextmanager
async def serve_grpc(service: Service, address: str) -> AsyncIterator[int]:
    """Serve gRPC until the block exits, and yield the bound port."""
    connections = ("grpc.max_allowed_incoming_connections", service.settings.max_requests + SPARE_CONNECTIONS)
    server = grpc.aio.server(options=[*SERVER_OPTIONS, connections], interceptors=[CallInterceptor(service)])
    rpc.add_InferenceServiceServicer_to_server(Inference(service), server)
    rpc.add_ContextServiceServicer_to_server(Contexts(service), server)
    rpc.add_ClusterServiceServicer_to_server(Cluster(service), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        if certificate := service.settings.tls_cert:
            pair = ((service.settings.tls_key or certificate).read_bytes(), certificate.read_bytes())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen for gRPC on {address}; choose another --grpc-port") from error

    async def report_health() -> None:
        states = health_pb2.HealthCheckResponse
        while True:
            serving = service.serving
            for name in ("", *SERVICES):
                await checks.set(name, states.SERVING if serving else states.NOT_SERVING)
            while service.serving == serving:
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEALTH_EVERY_S):
                        await service.gateway.registry.changed()

    watching = asyncio.create_task(report_health())
    await server.start()
    try:
        yield port
    finally:
        watching.cancel()
        await server.stop(grace=1)
