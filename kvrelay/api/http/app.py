"""The FastAPI app, with the routes for completions, models, status, metrics and health."""

import time
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvrelay.api.anthropic.routes import add_anthropic_routes
from kvrelay.api.auth import Caller
from kvrelay.api.dashboard.routes import add_dashboard_routes
from kvrelay.api.http.contexts import add_context_routes
from kvrelay.api.http.cors import CorsApp
from kvrelay.api.http.delivery import Deliveries
from kvrelay.api.http.messages import (
    EventStream,
    ResponseMiddleware,
    caller_of,
    error_response,
    json_response,
    read_body,
    server_sent,
)
from kvrelay.api.http.tokens import add_token_routes
from kvrelay.api.openai.endpoints import CALLS, start_answer
from kvrelay.api.request import JsonObject
from kvrelay.api.responses.routes import add_responses_routes
from kvrelay.api.service import Service
from kvrelay.errors import KvrelayError


def http_app(service: Service) -> FastAPI:
    deliveries = Deliveries()
    routes = _Routes(service, deliveries)
    app = CorsApp(service.settings.allowed_origins)
    keyed = APIRouter(dependencies=[Depends(routes.caller)])
    for url in CALLS:
        keyed.post(url)(routes.generate)
    add_responses_routes(keyed, service, deliveries)
    add_anthropic_routes(keyed, service, deliveries)
    add_token_routes(keyed, service)
    add_context_routes(keyed, service)
    app.include_router(keyed)
    read_only = APIRouter(dependencies=[Depends(routes.reader)])
    read_only.get("/v1/models")(routes.models)
    read_only.get("/v1/models/{name:path}")(routes.model)
    read_only.get("/v1/cluster")(routes.cluster)
    read_only.get("/metrics")(routes.metrics)
    app.include_router(read_only)
    app.get("/health")(routes.health)
    add_dashboard_routes(app, service)
    for kind in (KvrelayError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, partial(error_response, service))
    app.add_middleware(ResponseMiddleware)
    return app


class _Routes:
    def __init__(self, service: Service, deliveries: Deliveries) -> None:
        self._service = service
        self._deliveries = deliveries
        self._started_at = int(time.time())

    async def caller(self, request: Request) -> Caller:
        return caller_of(self._service, request)

    async def reader(self, request: Request) -> Caller:
        return caller_of(self._service, request, read_only=True)

    async def models(self) -> Response:
        names = [self._service.name, *(adapter.name for adapter in self._service.adapters.loaded)]
        return json_response({"object": "list", "data": [self._model(name) for name in names]})

    async def model(self, name: str) -> Response:
        self._service.check_model(name)
        return json_response(self._model(name or self._service.name))

    async def cluster(self, request: Request) -> Response:
        return json_response(await self._service.status_for(request.state.caller))

    async def metrics(self, request: Request) -> Response:
        caller = request.state.caller
        exposition = self._service.gateway.metrics.exposition(None if caller.sees_cluster else caller.tenant)
        return Response(exposition, media_type="text/plain; version=0.0.4")

    async def health(self) -> Response:
        if not self._service.serving:
            stalled = self._service.gateway.stalled
            raise HTTPException(503, "the service makes no progress" if stalled else "no request would be served")
        return json_response({"status": "ok"})

    async def generate(self, request: Request) -> Response:
        service = self._service
        caller = request.state.caller
        service.check_capacity(caller)
        body = await read_body(service, request)
        answer, response, delivery = await start_answer(service, request.scope["route"].path, body, caller)
        headers = self._deliveries.begin(request, answer)
        if not delivery.stream:
            return json_response(await response.whole(), headers=headers)
        return EventStream(server_sent(response.events(delivery.stream_options)), headers)

    def _model(self, name: str) -> JsonObject:
        parent = None if name == self._service.name else self._service.name
        described = {"id": name, "object": "model", "created": self._started_at, "owned_by": "kvrelay"}
        return described | {"parent": parent, "max_model_len": self._service.max_model_len}
