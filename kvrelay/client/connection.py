"""What both clients share: the gRPC channel, reading responses, and turning gRPC statuses into errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from kvrelay.connecting import DEFAULT_ADDRESS, KEY
from kvrelay.errors import InvalidRequestError, KvrelayError, OverloadedError, UnavailableError, invalid
from kvrelay.protobuf import (
    FIELD_TRAILER,
    KEEPALIVE_OPTIONS,
    REQUEST_ID_HEADER,
    RETRY_TRAILER,
    error_from,
    from_message,
)
from kvrelay.results import BatchResult, Chunk, Completion, MarginNote
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2_grpc import ClusterServiceStub, ContextServiceStub, InferenceServiceStub

OnProgress = Callable[[int, int], object]
"""A callback that gets the number of tokens or bytes done, and the total."""


CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),  # By default, a restarted gateway goes unnoticed for up to two minutes.
    ("grpc.enable_http_proxy", 0),  # gRPC would otherwise send even loopback traffic through https_proxy.
    *KEEPALIVE_OPTIONS,
]


class Connection:
    _grpc: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | Path | None = None,
    ) -> None:
        """`tls` trusts the default CAs. `tls_ca` implies TLS, and trusts the CAs in that PEM file instead."""
        if api_key and not KEY.fullmatch(api_key):
            raise invalid("api_key", "should be printable ASCII without spaces")
        self._address = address
        self._credentials: dict[str, Any] = {"api_key": api_key, "tls": tls, "tls_ca": tls_ca}
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else None
        if tls or tls_ca:
            credentials = grpc.ssl_channel_credentials(_read_ca_certificates(Path(tls_ca)) if tls_ca else None)
            self._channel = self._grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._inference: Any = InferenceServiceStub(self._channel)
        self._contexts: Any = ContextServiceStub(self._channel)
        self._cluster: Any = ClusterServiceStub(self._channel)

    def _call_options(self, timeout: float | None) -> dict[str, Any]:
        """Return the keyword arguments of a gRPC call."""
        # gRPC treats NaN, and any timeout that overflows its clock, as a deadline that has passed.
        if timeout is not None and not timeout >= 0:
            raise invalid("timeout", f"should be 0 seconds or more, not {timeout}")
        return {"timeout": None if timeout is None or timeout > 1e9 else timeout, "metadata": self._metadata}

    @contextmanager
    def _streaming(self, method: Any, request: object, timeout: float | None = None) -> Iterator[Any]:
        """Yield a streaming call. Translate its errors, and cancel it if the caller stops reading early."""
        call = method(request, **self._call_options(timeout))
        try:
            with self._translated_errors():
                yield call
        finally:
            call.cancel()

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None


def ask_event(message: pb.AskResponse) -> MarginNote | Chunk | None:
    """Return the note or chunk in the message, or None for a kind of event that a newer server has added."""
    if message.HasField("note"):
        return from_message(message.note, MarginNote)
    return from_message(message.chunk, Chunk) if message.HasField("chunk") else None


def batch_result(message: pb.GenerateBatchResponse) -> BatchResult:
    if not message.HasField("error"):
        return BatchResult(index=message.index, completion=from_message(message.response, Completion))
    error = message.error
    return BatchResult(index=message.index, error=error_from(error.code, error.message, error.field or None))


def _read_ca_certificates(file: Path) -> bytes:
    try:
        if b"BEGIN CERTIFICATE" not in (content := file.read_bytes()):
            raise invalid("tls_ca", f"{file} holds no PEM certificate")
    except OSError as error:
        raise invalid("tls_ca", f"cannot read {file}: {error.strerror}") from None
    return content


def _translate(error: Any, address: str) -> KvrelayError:
    code = error.code()
    details = error.details() or ""
    trailers = dict(tuple(error.trailing_metadata() or ()))
    if RETRY_TRAILER in trailers:
        return OverloadedError(details, int(trailers[RETRY_TRAILER]) / 1000)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return InvalidRequestError(f"the request is too large: {details}")
    if code is grpc.StatusCode.UNAVAILABLE:
        return UnavailableError(f"the server at {address} is unavailable: {details}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:  # The client ends such a call itself, so there are no trailers.
        headers = dict(tuple(error.initial_metadata() or ()))
        if request_id := headers.get(REQUEST_ID_HEADER):
            details += f" (request {request_id})"
    return error_from(code.name, details, trailers.get(FIELD_TRAILER))
