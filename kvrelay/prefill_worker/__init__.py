"""The prefill role: compute a prompt, and stream its state out layer by layer."""
