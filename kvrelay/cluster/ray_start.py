"""Shortens `ray.init` for a private cluster.

Ray has no options for this, so these are methods of a private class. Where one is gone, Ray starts as it usually does.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

UNUSED_SERVICES = ("start_monitor", "start_api_server")
"""Ray's `Node` starts the autoscaler and the dashboard's process with these methods, even with the dashboard off."""


@contextmanager
def shortened_start(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Start no unused service, and call `meanwhile` where Ray would sleep until the node's agents are up.

    A thread could do that work too, but two threads that import the same packages can see them half initialized.
    """
    try:
        from ray._private.node import Node

        start_raylet = Node.start_raylet
    except (ImportError, AttributeError):
        yield
        return

    def start_raylet_and_work(*arguments: Any, **options: Any) -> None:
        start_raylet(*arguments, **options)
        meanwhile()

    with ExitStack() as patches:
        for name in UNUSED_SERVICES:
            patches.enter_context(mock.patch.object(Node, name, create=True))
        patches.enter_context(mock.patch.object(Node, "start_raylet", start_raylet_and_work))
        yield
