"""Keeps web pages from using a server that takes callers without a key.

A browser can reach addresses that the page's author cannot, such as loopback. A page can send a request there from
its own origin, or point its own DNS name at the server so that it can read the answers too (DNS rebinding).
"""

import ipaddress
import socket
from collections.abc import Mapping

from kvrelay.errors import PermissionDeniedError
from kvrelay.settings import Settings

PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")
"""Nobody can register a public DNS name under these suffixes."""


class CrossSiteCheck:
    def __init__(self, settings: Settings) -> None:
        self._allowed = {name.lower() for name in settings.allowed_hosts}
        self._allowed_origins = settings.allowed_origins
        self._own_names = {settings.host.lower(), socket.gethostname().lower(), *self._allowed}
        self._has_certificate = settings.tls_cert is not None
        self._is_private = settings.is_private

    def __call__(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        # Off loopback, programs reach the server by names that it cannot know, such as a Kubernetes service's.
        may_be_a_page = self._is_private or origin or headers.get("user-agent", "").startswith("Mozilla/")
        # A browser refuses a certificate for another name, so a server that has one cannot be rebound.
        if may_be_a_page and not self._has_certificate and not self._is_own(_name_in(host)):
            raise PermissionDeniedError(
                "a caller without a key must reach this server by its address or its own name; "
                "if the name in the Host header is yours, start the server with it in --allowed-hosts"
            )
        if origin in self._allowed_origins or "*" in self._allowed_origins:
            return
        origin_host = origin.partition("://")[2]
        if site := headers.get("sec-fetch-site"):
            is_navigation = not origin and headers.get("sec-fetch-mode") == "navigate"
            from_another_site = site not in ("same-origin", "none") and not is_navigation
        else:
            from_another_site = bool(origin) and origin_host != host
        if from_another_site and _name_in(origin_host) not in self._allowed:
            raise PermissionDeniedError(
                "a web page from another origin may not use this server without an API key, "
                "unless the server is started with that origin in --allowed-origins"
            )

    def _is_own(self, name: str) -> bool:
        if name in self._own_names or "." not in name or name.endswith(PRIVATE_SUFFIXES):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _name_in(host: str) -> str:
    """Return the name or address in a Host header, without its port."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
