"""Speculative decoding: a step verifies guessed tokens in extra rows, and keeps those that equal its own draws."""
