"""What a server's settings and its clients agree on. Clients import this, since the settings take long to import."""

import re

DEFAULT_HOST = "127.0.0.1"
DEFAULT_GRPC_PORT = 50051
DEFAULT_ADDRESS = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"
KEY = re.compile(r"[!-~]+")
"""An API key must fit in a header as it is."""
