"""The part of a machine that one rank of a worker may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceShare:
    device: str
    cores: tuple[int, ...]
    """The cores that the process is pinned to. It is empty if the process is not pinned."""
    memory_bytes: int
    gpu_fraction: float
    unpinned_threads: int = 1

    @property
    def threads(self) -> int:
        return len(self.cores) or self.unpinned_threads
