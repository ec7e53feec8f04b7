"""Keeps Python's garbage collector out of a process's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Run a block that only makes lasting objects, such as imports. No later collection looks at them.

    Importing torch and transformers otherwise sets off full collections that take a fifth of the time and free nothing.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
