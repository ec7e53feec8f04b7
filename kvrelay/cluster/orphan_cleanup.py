"""A small process that cleans up after a server that was killed outright.

Ray's agents would otherwise outlive the server by a minute, and its temporary folder would stay for good.
This file is run by its path, so that the process imports nothing of kvrelay.
"""

import contextlib
import select
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

POLL_INTERVAL_S = 1.0


@contextlib.contextmanager
def cleanup_on_crash(folder: Path, spared: Collection[int]) -> Iterator[None]:
    """If this process dies inside the block, `folder` is removed, and its descendants outside `spared` are killed."""
    command = [sys.executable, "-P", __file__, *map(str, (folder, psutil.Process().pid, *spared))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as helper:
        try:
            yield
        finally:
            helper.kill()


def descendants_of(server: psutil.Process, spared: Collection[int]) -> set[psutil.Process]:
    """List the server's descendants, except for the children with these pids and their own descendants."""
    found = set(server.children(recursive=True))
    for child in [process for process in found if process.pid in spared]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found -= {child, *child.children(recursive=True)}
    return found


def kill_processes(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def _wait_and_clean_up(folder: str, server: int, *spared: int) -> None:
    # Orphans get a new parent, so the descendants must be listed while the server lives.
    # Standard input becomes readable only when the server's end of the pipe closes.
    descendants: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], POLL_INTERVAL_S)[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants.update(descendants_of(psutil.Process(server), spared))
        descendants = set(filter(psutil.Process.is_running, descendants))
    kill_processes(descendants - {psutil.Process()})
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_clean_up(sys.argv[1], *map(int, sys.argv[2:]))
