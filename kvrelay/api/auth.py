"""Identifies a caller by its API key, and checks what it may do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256

from kvrelay.api.cross_site import CrossSiteCheck
from kvrelay.api.request_log import callers_request_id
from kvrelay.errors import AuthenticationError, PermissionDeniedError
from kvrelay.settings import Settings, split_key

ANONYMOUS_TENANT, OPERATOR_TENANT = "anonymous", "operator"
METRICS_TENANT = "(metrics)"
"""No tenant in the settings can have this name."""
TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Caller:
    tenant: str
    is_operator: bool = False
    request_id: str | None = None
    """The id that the caller gave to the present call, if it gave one."""
    trace_headers: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The call's W3C trace context."""

    @property
    def is_read_only(self) -> bool:
        return self.tenant == METRICS_TENANT

    @property
    def sees_cluster(self) -> bool:
        """Whether the caller may see workers, links, and figures that reflect other tenants' requests."""
        return self.is_operator or self.is_read_only

    def require_operator(self) -> None:
        if not self.is_operator:
            raise PermissionDeniedError("this call needs a key that the server was given as --operator-key")


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        # Keys are looked up by digest, so that the time of a look-up reveals nothing about them.
        self._callers = {_digest(key): Caller(tenant) for tenant, key in map(split_key, settings.api_key)}
        self._callers |= {
            _digest(key.get_secret_value()): Caller(OPERATOR_TENANT, True) for key in settings.operator_key
        }
        self._checks_keys = bool(settings.api_key)
        is_open = settings.allow_anonymous or not settings.api_key
        self._anonymous = Caller(ANONYMOUS_TENANT, settings.is_private and not self._callers) if is_open else None
        self.tenants = {caller.tenant for caller in (*self._callers.values(), self._anonymous) if caller}
        self._callers |= {_digest(key.get_secret_value()): Caller(METRICS_TENANT) for key in settings.metrics_key}
        self._check_cross_site = CrossSiteCheck(settings)

    def caller(self, headers: Mapping[str, str], read_only: bool = False) -> Caller:
        """Identify the sender of HTTP headers or gRPC metadata. A metrics key may make only `read_only` calls."""
        caller = self.identify(headers.get("authorization"), headers.get("x-api-key"))
        if caller is self._anonymous:
            self._check_cross_site(headers)
        if caller.is_read_only and not read_only:
            raise PermissionDeniedError("a --metrics-key may only read the metrics, the status and the dashboard")
        trace_headers = {name: headers[name] for name in TRACE_HEADERS if name in headers}
        return replace(caller, request_id=callers_request_id(headers), trace_headers=trace_headers)

    def identify(self, authorization: str | None, api_key: str | None = None) -> Caller:
        """Return the owner of the key in an Authorization or x-api-key header, without checking what it may do."""
        scheme, _, bearer = (authorization or "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else None, api_key):
            if key and (caller := self._callers.get(_digest(key.strip()))):
                return caller
        # OpenAI's and Anthropic's clients insist on sending some key, even to a server that has none.
        if (authorization or api_key) and self._checks_keys:
            raise AuthenticationError("the API key is not one that this server knows")
        if self._anonymous is None:
            raise AuthenticationError("this server needs an API key, sent as `Authorization: Bearer KEY`")
        return self._anonymous


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
