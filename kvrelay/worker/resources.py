"""The part of a machine that one rank of a worker may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceShare:
    device: str
    cores: tuple[int, ...]
    """The rank's own cores. It has none on a host with more ranks than cores."""
    memory_bytes: int
    gpu_fraction: float
    pinned: bool = True
    """Under a CPU quota the rank is not pinned, and `cores` only stand for its part of the quota."""
    has_neighbours: bool = False

    @property
    def pinned_cores(self) -> tuple[int, ...]:
        return self.cores if self.pinned else ()

    @property
    def threads(self) -> int:
        return max(1, len(self.cores))
