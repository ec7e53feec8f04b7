"""The least time that a decode step can take."""

from typing import NamedTuple


class MemoryFloor(NamedTuple):
    """A step reads the weights and its streams' KV cache once, at best at the memory's measured rate."""

    bytes_per_s: float
    weight_bytes: int
    kv_bytes_per_token: int

    def step_s(self, context_tokens: float) -> float:
        """`context_tokens` are those of all of the step's streams together."""
        return (self.weight_bytes + context_tokens * self.kv_bytes_per_token) / self.bytes_per_s
