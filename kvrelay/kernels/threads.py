"""Sets how many threads the CPU kernels and torch's operations run on."""

import torch


def use_threads(count: int) -> None:
    """Set the number of threads for the calling thread's kernels and torch operations."""
    torch.get_num_threads()  # This makes torch set the thread up now. Done later, that would undo the next line.
    torch.set_num_threads(count)
