"""What both clients share: the gRPC channel, building requests, and turning gRPC statuses into errors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import grpc
from google.protobuf.message import Message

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
from kvrelay.results import BatchResult, Chunk, Codec, Completion, MarginNote, RestoreMethod, RouteOption
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1.kvrelay_pb2_grpc import ClusterServiceStub, ContextServiceStub, InferenceServiceStub

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
"""Text, token ids, or chat messages with a `role` and `content`."""

OnProgress = Callable[[int, int], object]
"""A callback that gets the number of tokens or bytes done, and the total."""

Request = TypeVar("Request", bound=Message)

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),  # By default, a restarted gateway goes unnoticed for up to two minutes.
    ("grpc.enable_http_proxy", 0),  # gRPC would otherwise send even loopback traffic through https_proxy.
    *KEEPALIVE_OPTIONS,
]


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    logprobs: int | None
    n: int | None
    ignore_eos: bool | None
    route: RouteOption | None
    restore: RestoreMethod | None
    codec: Codec | None
    context: str | None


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


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    return message_of(pb.GenerateRequest, **_prompt_fields(prompt, "prompt"), **_option_fields(options))


def ask_request(
    document: str, question: str, segment_tokens: int | None, note_tokens: int | None, options: Options
) -> pb.AskRequest:
    sizes = {"segment_tokens": segment_tokens, "note_tokens": note_tokens}
    answer_options = message_of(pb.GenerateRequest, **_option_fields(options))
    return message_of(pb.AskRequest, document=document, question=question, **sizes, options=answer_options)


def ask_event(message: pb.AskResponse) -> MarginNote | Chunk | None:
    """Return the note or chunk in the message, or None for a kind of event that a newer server has added."""
    if message.HasField("note"):
        return from_message(message.note, MarginNote)
    return from_message(message.chunk, Chunk) if message.HasField("chunk") else None


def _option_fields(options: Options) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    fields: dict[str, Any] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return fields


def context_request(content: Prompt, ttl_seconds: int | None, name: str) -> pb.CreateContextRequest:
    return message_of(pb.CreateContextRequest, **_prompt_fields(content, "text"), ttl_seconds=ttl_seconds, name=name)


def batch_requests(prompts: Iterable[Prompt], options: Options) -> list[pb.GenerateBatchRequest]:
    """Build every request up front, because gRPC swallows an exception that its request iterator raises."""
    if isinstance(prompts, str):
        raise invalid("prompts", "should be a list of prompts, not one text")
    return [pb.GenerateBatchRequest(request=generate_request(prompt, options)) for prompt in prompts]


def batch_result(message: pb.GenerateBatchResponse) -> BatchResult:
    if not message.HasField("error"):
        return BatchResult(index=message.index, completion=from_message(message.response, Completion))
    error = message.error
    return BatchResult(index=message.index, error=error_from(error.code, error.message, error.field or None))


def _prompt_fields(prompt: Prompt, text_field: str) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {text_field: prompt}
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
        raise invalid(
            text_field, f"must be text, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    return {"messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids": prompt}


def message_of(kind: type[Request], **fields: Any) -> Request:
    """Build a message one field at a time, so that an error can name the field."""
    request = kind()
    for name, value in fields.items():
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid(name, str(error)) from error
    return request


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
