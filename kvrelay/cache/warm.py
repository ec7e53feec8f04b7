"""The keys that a pool keeps warm: whose they are, when they expire, and which go when there are too many."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple


class WarmOwner(NamedTuple):
    tenant: str
    version: str


class _Lease(NamedTuple):
    owner: WarmOwner
    seconds: float


class WarmKeys:
    """The caller refreshes a chain from its last key to its first, so that no key goes before those that extend it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._leases: dict[bytes, _Lease] = {}
        self._expiries: defaultdict[_Lease, OrderedDict[bytes, float]] = defaultdict(OrderedDict)
        """The keys of one lease all last equally long, so the least recently refreshed is the first to expire."""
        self._counts: Counter[str] = Counter()  # by tenant
        self._no_expiry_before = inf
        self.keys: Mapping[bytes, object] = self._leases

    def of_version(self, version: str) -> list[bytes]:
        return [key for lease, keys in self._expiries.items() if lease.owner.version == version for key in keys]

    def refresh(self, key: bytes, owner: WarmOwner, seconds: float, now: float) -> None:
        """Keep a key for `seconds` from now, or for as long as it was last given if that is longer."""
        lease = self._leases.get(key)
        if lease is None or lease.seconds < seconds:
            self.discard(key)
            self._leases[key] = lease = _Lease(owner, seconds)
            self._counts[owner.tenant] += 1
            self._no_expiry_before = min(self._no_expiry_before, now + seconds)
        expiries = self._expiries[lease]
        expiries[key] = now + lease.seconds
        expiries.move_to_end(key)

    def discard(self, key: bytes) -> None:
        if lease := self._leases.pop(key, None):
            del self._expiries[lease][key]
            if not self._expiries[lease]:
                del self._expiries[lease]
            self._counts[lease.owner.tenant] -= 1

    def pop_expired(self, now: float) -> Iterator[bytes]:
        if now < self._no_expiry_before:
            return
        # Shorter leases go first, since their keys may extend those of longer ones.
        for lease in sorted(self._expiries, key=lambda lease: lease.seconds):
            while lease in self._expiries and self._first_expiry(lease) <= now:
                yield self._pop_first(lease)
        self._no_expiry_before = min(map(self._first_expiry, self._expiries), default=inf)

    def pop_excess(self) -> Iterator[bytes]:
        """While there are too many keys, take from the tenant that has most the key that would expire first."""
        while len(self._leases) > self._limit:
            tenant = max(self._counts, key=self._counts.__getitem__)
            leases = [lease for lease in self._expiries if lease.owner.tenant == tenant]
            yield self._pop_first(min(leases, key=self._first_expiry))

    def _first_expiry(self, lease: _Lease) -> float:
        return next(iter(self._expiries[lease].values()))

    def _pop_first(self, lease: _Lease) -> bytes:
        key = next(iter(self._expiries[lease]))
        self.discard(key)
        return key
