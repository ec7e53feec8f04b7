"""Passes fetched blocks between the ranks of one worker that replicate the same heads, such as MLA's latent.

The ranks use links and not collectives. A transfer therefore never waits for a step, and cannot disturb their order.
"""

from collections.abc import Mapping

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.offers import OfferedForm, RankOffers
from kvrelay.models.model import Model
from kvrelay.transport.agent import agent_for
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.outbound import RateLimiter


def relayed_name(query: int, fetched_by: int) -> str:
    """Return the name under which replicas offer the part of a fetch that one of them got from the source."""
    return f"{query}/{fetched_by}"


class Relay:
    """It has an agent of its own, so that --link-limit and --require-transport apply only between workers."""

    _offers: RankOffers

    def __init__(self, model: Model, secret: bytes) -> None:
        self.agent = agent_for(model, secret, lambda name: self._offers.find(name), RateLimiter(), required=None)
        self._names: dict[int, set[str]] = {}

    def serve(self, stores: Mapping[Form, PageStore]) -> None:
        self._offers = RankOffers(stores)

    def offer(self, query: int, fetched_by: int, part: Transfer, has_arrived: bool) -> None:
        """Offer a part's blocks to the next replica, whose fetch waits until they have arrived here."""
        name, tokens = relayed_name(query, fetched_by), part.end - part.start
        self._names.setdefault(query, set()).add(name)
        self._offers.find(name).announce({part.form: OfferedForm(part.blocks, tokens if has_arrived else 0, tokens)})

    def end(self, query: int) -> None:
        """Withdraw a fetch's offers. If the next replica still waits for one, its own fetch fails."""
        for name in self._names.pop(query, ()):
            self._offers.remove(name)
