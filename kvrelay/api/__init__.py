"""The gRPC and OpenAI-compatible APIs. Both validate in request.py, and then call service.py."""
