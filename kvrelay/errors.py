"""The errors that kvrelay raises on purpose, and how the APIs report each."""

from typing import NamedTuple


class KvrelayError(Exception):
    """The base of every kvrelay error. Its message names the cause."""

    request_id: str | None = None
    """The id under which the server logged the request, if the error ended an answer that had begun."""


class InvalidRequestError(KvrelayError):
    """The request cannot be served as written, so sending it again will not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotFoundError(InvalidRequestError):
    """The context does not exist, has expired, or is another tenant's."""


class UnknownResponseError(NotFoundError):
    """The stored response does not exist, has expired, or is another tenant's."""


class ContextLengthError(InvalidRequestError):
    """The prompt and its answer together would have more tokens than the model may take."""


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not have."""


class BodyTooLargeError(InvalidRequestError):
    """An HTTP request's body is over the limit."""


class QuotaExceededError(InvalidRequestError):
    """The tenant's contexts would take more tokens than the server allows."""


class NameTakenError(InvalidRequestError):
    """Another of the tenant's contexts has this name."""


class VersionConflictError(InvalidRequestError):
    """The context is not at the version that the change expects, so it was left as it is."""


class UnavailableError(KvrelayError):
    """The server, or a worker that the request needs, cannot be reached."""


class OverloadedError(KvrelayError):
    """The server is at its limit of requests. Send this one again after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class AuthenticationError(KvrelayError):
    """The API key is missing or wrong."""


class PermissionDeniedError(KvrelayError):
    """The key may not make this call, or a web page from another origin made it without a key."""


class DeadlineExceededError(KvrelayError):
    """The call's timeout passed before the answer was complete."""


class ModelError(KvrelayError):
    """The checkpoint is missing or damaged, or needs something that kvrelay does not implement."""


class SetupError(KvrelayError):
    """The server cannot start with these settings on these machines."""


class RanksError(KvrelayError):
    """One of a worker's tensor-parallel ranks has died or failed, which fails the whole worker."""


class LinkError(Exception):
    """The peer is gone, refused the connection, or broke the protocol. The connection cannot be reused."""


class Status(NamedTuple):
    grpc: str
    http: int
    openai_code: str | None
    outcome: str
    """The request's label in the metrics and the log."""


STATUSES: dict[type[Exception], Status] = {
    InvalidRequestError: Status("INVALID_ARGUMENT", 400, None, "invalid"),
    ContextLengthError: Status("INVALID_ARGUMENT", 400, "context_length_exceeded", "invalid"),
    UnknownModelError: Status("INVALID_ARGUMENT", 404, "model_not_found", "invalid"),
    BodyTooLargeError: Status("INVALID_ARGUMENT", 413, None, "invalid"),
    NotFoundError: Status("NOT_FOUND", 404, "context_not_found", "invalid"),
    UnknownResponseError: Status("NOT_FOUND", 404, "response_not_found", "invalid"),
    NameTakenError: Status("ALREADY_EXISTS", 409, "context_name_taken", "invalid"),
    VersionConflictError: Status("ABORTED", 409, "context_version_conflict", "invalid"),
    QuotaExceededError: Status("RESOURCE_EXHAUSTED", 429, "insufficient_quota", "over_quota"),
    OverloadedError: Status("RESOURCE_EXHAUSTED", 429, "rate_limit_exceeded", "overloaded"),
    AuthenticationError: Status("UNAUTHENTICATED", 401, "invalid_api_key", "unauthenticated"),
    PermissionDeniedError: Status("PERMISSION_DENIED", 403, None, "forbidden"),
    DeadlineExceededError: Status("DEADLINE_EXCEEDED", 408, None, "timeout"),
    UnavailableError: Status("UNAVAILABLE", 503, None, "unavailable"),
    Exception: Status("INTERNAL", 500, None, "failed"),
}
"""A gRPC client raises the first error here that has the status that it received."""


def status_of(error: Exception) -> Status:
    return next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES)


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {problem}", field)
