"""Live weight updates: the gateway's side. A worker's side is in kvrelay/worker/weights."""
