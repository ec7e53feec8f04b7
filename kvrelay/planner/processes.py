"""Runs independent searches, in processes of their own if the trace is long."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from typing import TypeVar

Key = TypeVar("Key")
Found = TypeVar("Found")

MIN_REQUESTS_FOR_PROCESSES = 500
"""A shorter trace is not worth starting a process for each search."""


def run_searches(searches: Mapping[Key, Callable[[], Found]], requests: int) -> Iterator[tuple[Key, Found]]:
    """Yield each search's key and result as it ends. `requests` is the length of the trace."""
    if requests < MIN_REQUESTS_FOR_PROCESSES:
        yield from ((key, search()) for key, search in searches.items())
        return
    # With the default handler, Ctrl-C ends the child processes at once and without a traceback.
    default_sigint = (signal.SIGINT, signal.SIG_DFL)
    processes = min(len(searches), os.cpu_count() or 1)
    with ProcessPoolExecutor(processes, get_context("spawn"), signal.signal, default_sigint) as pool:
        keys = {pool.submit(search): key for key, search in searches.items()}
        yield from ((keys[future], future.result()) for future in as_completed(keys))
