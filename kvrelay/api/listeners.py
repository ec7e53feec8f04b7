"""Binds the ports, and runs the gRPC and HTTP servers on one event loop."""

import asyncio
import os
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import uvicorn

from kvrelay.api.http.connections import IDLE_S, MAX_HEADER_BYTES, SPARE_CONNECTIONS, Connections
from kvrelay.api.tracing.endpoint import parse_endpoint
from kvrelay.errors import SetupError
from kvrelay.settings import Settings

if TYPE_CHECKING:
    from kvrelay.api.service import Service


@dataclass(frozen=True)
class Addresses:
    grpc: str
    http: str

    def __str__(self) -> str:
        return f"gRPC on {self.grpc}, HTTP on {self.http}"


def check_listening(settings: Settings) -> None:
    """Check the TLS files and the ports now, so that a mistake shows before the model has loaded."""
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            files = " and ".join(str(file) for file in (settings.tls_cert, settings.tls_key) if file)
            raise SetupError(f"{files} must hold a PEM certificate and its key, with no password: {error}") from error
    with (
        _bind(settings.host, settings.grpc_port, "--grpc-port"),
        _bind(settings.host, settings.http_port, "--http-port"),
    ):
        pass


def reserve_ports(settings: Settings) -> ExitStack:
    """Check the settings, and keep the ports from other servers until the result is closed.

    Nothing listens on them meanwhile, so callers and probes are refused while the model loads.
    """
    check_listening(settings)
    if settings.otlp_traces_endpoint:
        parse_endpoint(settings.otlp_traces_endpoint, os.environ)
    with ExitStack() as reserved:
        for port, flag in ((settings.grpc_port, "--grpc-port"), (settings.http_port, "--http-port")):
            with _bind(settings.host, port, flag) as probe:
                family, address = probe.family, probe.getsockname()
            holder = reserved.enter_context(socket.socket(family))
            # The previous server's connections may still be in TIME_WAIT.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Otherwise another server could bind it too.
        return reserved.pop_all()


@asynccontextmanager
async def listen(service: "Service") -> AsyncIterator[Addresses]:
    """Serve both protocols until the block exits. Running requests then get a grace period to finish."""
    # The two servers import transformers. Importing them late lets `serve` reserve its ports and start Ray first.
    from kvrelay.api.grpc.server import serve_grpc
    from kvrelay.api.http.app import http_app

    settings = service.settings
    check_listening(settings)
    scheme = "https" if settings.tls_cert else "http"
    host = _bracketed(settings.host)
    most_connections = settings.max_requests + SPARE_CONNECTIONS
    connections = Connections(most_connections)
    # The usual soft limit of 1,024 open files is too low for both protocols' connections.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, max(soft, 3 * most_connections)), hard))
    with _bind(settings.host, settings.http_port, "--http-port") as http_socket:
        # gRPC binds the address that HTTP resolved, so that a host name means the same address to both.
        bound = _bracketed(http_socket.getsockname()[0])
        async with serve_grpc(service, f"{bound}:{settings.grpc_port}") as grpc_port:
            addresses = Addresses(f"{host}:{grpc_port}", f"{scheme}://{host}:{http_socket.getsockname()[1]}")
            config = uvicorn.Config(
                http_app(service),
                http=connections.protocol(),
                ws="none",
                h11_max_incomplete_event_size=MAX_HEADER_BYTES,
                timeout_keep_alive=IDLE_S,
                log_config=None,
                access_log=False,
                lifespan="off",
                timeout_graceful_shutdown=1,
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=settings.tls_key,
            )
            http = _HttpServer(config)
            serving = asyncio.create_task(http.serve([http_socket]))
            sweeping = asyncio.create_task(service.contexts.purger.run())
            enforcing = asyncio.create_task(connections.enforce_deadlines())
            try:
                yield addresses
            finally:
                sweeping.cancel()
                enforcing.cancel()
                await service.close()
                http.should_exit = True
                await serving
                if exporter := service.history.exporter:
                    await asyncio.to_thread(exporter.close)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, because the command that runs the server has its own."""
        yield


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        # gRPC takes either wildcard to mean every address of both families, so HTTP does too.
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
            listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 sorts first
            listener = socket.create_server(address, family=family)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port} ({error.strerror}); change --host or {flag}") from error
    # Connections inherit TCP_NODELAY, without which tokens wait for ACKs. asyncio sets it only on its own sockets.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
