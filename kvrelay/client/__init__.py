"""Python clients for a kvrelay server, over gRPC."""

from kvrelay.client.async_client import AsyncClient
from kvrelay.client.llm import LLM, BatchError
from kvrelay.client.requests import Options, Prompt
from kvrelay.client.sync_client import Client

__all__ = ["LLM", "AsyncClient", "BatchError", "Client", "Options", "Prompt"]
