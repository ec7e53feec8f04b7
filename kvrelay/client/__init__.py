"""Python clients for a kvrelay server, over gRPC."""

from kvrelay.client.async_client import AsyncClient
from kvrelay.client.requests import Options, Prompt
from kvrelay.client.sync_client import Client

__all__ = ["AsyncClient", "Client", "Options", "Prompt"]
