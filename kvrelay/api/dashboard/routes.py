"""Serves the page to anyone, and its data to callers with a key."""

import time
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvrelay.api.dashboard.latency import PERIOD_S
from kvrelay.api.dashboard.request_view import encoded
from kvrelay.api.dashboard.shared_status import SharedStatus
from kvrelay.api.http.messages import caller_of, json_response
from kvrelay.api.service import Service

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With this, the browser itself refuses to parse a string as HTML.
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
FOLLOWED_SHOWN = 16


def add_dashboard_routes(app: FastAPI, service: Service) -> None:
    status = SharedStatus(service.status, time.monotonic)
    page_files = {
        entry.name: (entry.read_bytes(), media_type)
        for entry in (files("kvrelay.api.dashboard") / "page").iterdir()
        if (media_type := MEDIA_TYPES.get(PurePath(entry.name).suffix))
    }

    @app.get("/")
    async def page() -> Response:
        return await file("index.html")

    @app.get("/dashboard/page/{name}")
    async def file(name: str) -> Response:
        if name not in page_files:
            raise HTTPException(404, "the dashboard has no such file")
        content, media_type = page_files[name]
        return Response(content, headers=HEADERS, media_type=media_type)

    @app.get("/dashboard/snapshot")
    async def snapshot(request: Request) -> Response:
        history = service.history
        caller = caller_of(service, request, read_only=True)
        followed = set(request.query_params.getlist("follow")[:FOLLOWED_SHOWN])
        traces = [] if caller.is_read_only else history.recent(caller, followed)
        snapshot = {
            "cluster": await (status.encoded() if caller.sees_cluster else service.status_for(caller)),
            "serving": service.serving,
            "has_chat_template": service.has_chat_template,
            "caller": {"tenant": caller.tenant, "is_operator": caller.is_operator, "sees_cluster": caller.sees_cluster},
            "running": history.running(caller),
            "period_s": PERIOD_S,
            "latencies": history.latencies(caller),
            "requests": [encoded(trace) for trace in traces],
        }
        return json_response(snapshot, headers=HEADERS)
