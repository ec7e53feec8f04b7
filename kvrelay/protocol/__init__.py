"""The messages that gateways and workers exchange."""
