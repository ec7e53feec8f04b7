"""Makes and checks request ids, and logs and counts refused requests."""

import logging
import re
import secrets
from collections.abc import Mapping

from kvrelay.errors import status_of
from kvrelay.gateway.metrics import Metrics
from kvrelay.protobuf import REQUEST_ID_HEADER

request_log = logging.getLogger("kvrelay.requests")

MAX_REQUEST_ID = 128
REQUEST_ID = re.compile(rf"[\w.:=+/@|-]{{1,{MAX_REQUEST_ID}}}", re.ASCII)


def new_request_id() -> str:
    return secrets.token_hex(12)


def callers_request_id(headers: Mapping[str, str]) -> str | None:
    """Return the id that the caller sent, unless it would be unsafe in a header or a log line."""
    sent = headers.get(REQUEST_ID_HEADER, "")
    return sent if REQUEST_ID.fullmatch(sent) else None


def record_refusal(metrics: Metrics, error: Exception, headers: Mapping[str, str], tenant: str | None) -> str:
    """Count and log a request that ended with `error`, unless its answer already has. Return the request's id.

    The log line leaves out the error's message, which may quote the request.
    """
    if recorded := getattr(error, "request_id", None):
        return str(recorded)
    request_id = callers_request_id(headers) or new_request_id()
    outcome = status_of(error).outcome
    metrics.requests.labels(outcome).inc()
    request_log.info("Request %s of %s refused: %s", request_id, tenant or "an unknown caller", outcome)
    return request_id
