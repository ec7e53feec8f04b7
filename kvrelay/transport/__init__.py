"""Links that carry KV cache between workers over UCX or TCP. `agent.py` opens them; `wire.py` is the protocol."""
