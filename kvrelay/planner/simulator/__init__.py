"""Replays a trace through the scheduler, on workers and links that exist only as prices."""
