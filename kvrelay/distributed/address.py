"""Where a follower waits for its leader. The controller passes it on, so it needs no torch."""

from typing import NamedTuple


class RankAddress(NamedTuple):
    host: str
    port: int
