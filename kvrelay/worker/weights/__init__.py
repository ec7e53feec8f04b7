"""A worker's side of live weight updates and of LoRA adapters."""
