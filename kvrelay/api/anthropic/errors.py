"""Formats errors as Anthropic's clients expect them."""

from kvrelay.api.request import JsonObject
from kvrelay.errors import ContextLengthError

MESSAGES_PATH = "/v1/messages"
REQUEST_ID_HEADER = "request-id"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic_path(path: str) -> bool:
    return path == MESSAGES_PATH or path.startswith(f"{MESSAGES_PATH}/")


def error_body(error: Exception, status: int, message: str, request_id: str | None) -> JsonObject:
    if isinstance(error, ContextLengthError):
        # This API has no error codes, so clients recognise a conversation that needs compacting by these words.
        message = f"prompt is too long: {message}"
    described = {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": described, "request_id": request_id}
