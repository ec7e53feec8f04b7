"""Lets the web pages of `--allowed-origins` call the server."""

from collections.abc import Collection

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from kvrelay.api.anthropic import errors as anthropic
from kvrelay.protobuf import REQUEST_ID_HEADER

EXPOSED_HEADERS = (REQUEST_ID_HEADER, anthropic.REQUEST_ID_HEADER, "retry-after", "x-should-retry")


class CorsApp(FastAPI):
    """An app with CORS outside all else. `add_middleware` would leave the response to an internal error without it."""

    def __init__(self, origins: Collection[str]) -> None:
        self._origins = origins
        super().__init__(openapi_url=None)

    def build_middleware_stack(self) -> ASGIApp:
        app = super().build_middleware_stack()
        if not self._origins:
            return app
        # Keys travel in headers and never in cookies, so credentials stay off.
        return CORSMiddleware(
            app,
            allow_origins=self._origins,
            allow_methods=("GET", "POST", "PATCH", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=EXPOSED_HEADERS,
        )
