"""Divides a machine's cores among its workers."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def usable_cores() -> list[int]:
    """Return one usable logical processor for each physical core. A core's second thread adds no speed."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    by_core: dict[tuple[int, str], int] = {}
    for processor in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{processor}/topology")
        try:
            core = (int((topology / "physical_package_id").read_text()), (topology / "core_id").read_text())
        except (OSError, ValueError):
            core = (0, f"processor {processor}")
        by_core.setdefault(core, processor)
    # Sorting by socket keeps a worker's cores on one socket where possible.
    return [by_core[core] for core in sorted(by_core, key=lambda core: (core[0], by_core[core]))]


def usable_processors() -> int:
    """Count the logical processors that this process may run on. A CPU quota does not lower the count."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def split_cores(cores: Sequence[int], workers: int) -> list[tuple[int, ...]]:
    """Split the cores into disjoint groups, largest first. With too few cores, all are empty, which means unpinned."""
    if workers > len(cores):
        return [()] * workers
    size, extra = divmod(len(cores), workers)
    edges = [index * size + min(index, extra) for index in range(workers + 1)]
    return [tuple(cores[edges[index] : edges[index + 1]]) for index in range(workers)]


def pin(cores: Sequence[int]) -> None:
    """Keep every thread of this process, and those that they start, on these cores."""
    if cores and sys.platform == "linux":
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
