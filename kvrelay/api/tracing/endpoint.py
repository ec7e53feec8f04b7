"""Works out where traces go, and by which protocol, from `--otlp-traces-endpoint` and OpenTelemetry's variables."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple
from urllib.parse import SplitResult, urlsplit

from kvrelay.errors import SetupError

GRPC_PORT = 4317
HTTP_PATH = "/v1/traces"
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
SCHEMES = ("grpc", "grpcs", "http", "https")
HOST = re.compile(r"[\w.:%-]+")

Protocol = Literal["grpc", "http/protobuf"]


class Endpoint(NamedTuple):
    protocol: Protocol
    url: str
    """The scheme is http or https for both protocols, and says whether to use TLS."""


def parse_endpoint(text: str, environment: Mapping[str, str]) -> Endpoint:
    url = _split(text)
    if _protocol(url, environment) == "http/protobuf":
        return Endpoint("http/protobuf", url._replace(path=url.path if url.path.strip("/") else HTTP_PATH).geturl())
    if url.path.strip("/") or url.query:
        raise _refusal(f"an endpoint for gRPC has no path; for HTTP, use http:// and a port other than {GRPC_PORT}")
    scheme = "https" if url.scheme in ("grpcs", "https") else "http"
    port = url.port or {"http": 80, "https": 443}.get(url.scheme, GRPC_PORT)
    host = f"[{url.hostname}]" if ":" in str(url.hostname) else url.hostname
    return Endpoint("grpc", f"{scheme}://{host}:{port}")


def _split(text: str) -> SplitResult:
    try:
        url = urlsplit(text)
        is_valid = url.scheme in SCHEMES and HOST.fullmatch(url.hostname or "") and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise _refusal(f"should be a URL such as grpc://HOST:{GRPC_PORT} or http://HOST:4318{HTTP_PATH}")
    if url.username is not None:
        raise _refusal("should have no user or password; put credentials in OTEL_EXPORTER_OTLP_HEADERS")
    return url


def _protocol(url: SplitResult, environment: Mapping[str, str]) -> Protocol:
    if url.scheme in ("grpc", "grpcs"):
        return "grpc"
    for variable in PROTOCOL_VARIABLES:
        match stated := environment.get(variable, "").strip():
            case "grpc":
                return "grpc"
            case "http/protobuf":
                return "http/protobuf"
        if stated:
            raise SetupError(f"{variable} should be grpc or http/protobuf, not {stated!r}")
    # OpenTelemetry's own convention writes a gRPC endpoint as http://HOST:4317.
    return "grpc" if url.port == GRPC_PORT else "http/protobuf"


def _refusal(problem: str) -> SetupError:
    """The message does not quote the URL, which may hold a password."""
    return SetupError(f"otlp_traces_endpoint: {problem}")
