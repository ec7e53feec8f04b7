"""Converts prompts and conversations to tokens, and tokens back to text."""
