"""A worker's side of live weight updates."""
