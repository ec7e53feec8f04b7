"""The worker process: its start-up, its connections to gateways, and its weights."""
