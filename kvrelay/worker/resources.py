"""The part of a machine that one worker process may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceShare:
    """What one rank may use of its machine."""

    device: str
    cores: tuple[int, ...]
    """The cores that it is pinned to, if it is pinned."""
    memory_bytes: int
    gpu_fraction: float
    unpinned_threads: int = 1

    @property
    def threads(self) -> int:
        return len(self.cores) or self.unpinned_threads
