"""The gateway process: a request's life, the worker registry, named contexts and metrics."""
