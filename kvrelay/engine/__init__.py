"""Continuous batching, the model runner and sampling."""
