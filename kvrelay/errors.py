"""The errors that kvrelay raises on purpose."""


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


class ContextLengthError(InvalidRequestError):
    """The prompt and its answer together would have more tokens than the model may take."""


class QuotaExceededError(InvalidRequestError):
    """The tenant's contexts would take more tokens than the server allows."""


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


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: {problem}", field)
