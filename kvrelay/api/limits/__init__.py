"""Limits on what callers can make a gateway hold and parse. docs/limits.md lists their values."""
