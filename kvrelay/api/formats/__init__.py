"""Recognises how a model writes reasoning and tool calls, parses its answers, and enforces calls by grammar."""
