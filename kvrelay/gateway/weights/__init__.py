"""Live weight updates and LoRA adapters: the gateway's side. A worker's side is in kvrelay/worker/weights."""
