"""How long either end of a link waits for a payload."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvrelay.errors import LinkError
from kvrelay.settings import SLOWEST_LINK_BYTES_PER_S

SILENT_S = 30.0


@asynccontextmanager
async def payload_deadline(size: int, on_missed: Callable[[str], None] = lambda _: None) -> AsyncIterator[None]:
    """Raise LinkError if the body outlasts SILENT_S plus the time that the slowest usable link needs for `size`."""
    limit_s = SILENT_S + size / SLOWEST_LINK_BYTES_PER_S
    try:
        async with asyncio.timeout(limit_s):
            yield
    except TimeoutError:
        problem = f"a payload of {size} bytes did not cross the link in {limit_s:.0f} s"
        on_missed(problem)
        raise LinkError(problem) from None
