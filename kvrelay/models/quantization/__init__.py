"""Quantized weights: what a config says of them, how each format stores them, and quantizing on load."""
