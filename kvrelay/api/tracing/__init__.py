"""OpenTelemetry traces. Only `exporter` imports the SDK, and it is loaded only when an endpoint is set."""
