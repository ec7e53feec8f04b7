"""The lower bound that memory bandwidth puts on the time of a decode step."""

from typing import NamedTuple


class MemoryFloor(NamedTuple):
    """A decode step reads the weights and its sequences' KV cache once, at best at the measured memory bandwidth."""

    bytes_per_s: float
    weight_bytes: int
    kv_bytes_per_token: int

    def step_s(self, context_tokens: float) -> float:
        """Return the least time of a step whose sequences have `context_tokens` in total."""
        return (self.weight_bytes + context_tokens * self.kv_bytes_per_token) / self.bytes_per_s
