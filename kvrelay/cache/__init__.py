"""The paged pool of model state, and prefix reuse."""
