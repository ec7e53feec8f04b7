"""The address at which a follower listens for its leader. The controller imports this, so it must not need torch."""

from typing import NamedTuple


class RankAddress(NamedTuple):
    host: str
    port: int
