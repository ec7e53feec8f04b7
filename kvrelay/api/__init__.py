"""gRPC and OpenAI-compatible HTTP, over one validator."""
