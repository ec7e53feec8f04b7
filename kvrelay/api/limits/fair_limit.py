"""Divides a limited resource of the gateway, such as its slots for answers or its memory, among tenants."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable

from kvrelay.errors import OverloadedError

RETRY_S = 0.05


class FairLimit:
    """A limit that tenants share. Any may take what is free, and at the limit each may still reach an equal share.

    Nothing is taken back from a tenant that is above its share, so the total can exceed the limit until that
    tenant's requests end. A tenant that holds nothing may take any amount, so every valid request can be served.
    """

    def __init__(self, limit: int, unit: str, retry_after_s: Callable[[], float] = lambda: 1) -> None:
        self.limit = limit
        self.total = 0
        self._unit = unit
        self._retry_after_s = retry_after_s
        self._held: Counter[str] = Counter()

    def check(self, tenant: str, amount: int) -> None:
        """Raise OverloadedError unless the tenant may take `amount` more. The message shows no other tenant's use."""
        if not self._admits(tenant, amount, self.limit):
            retry_s = self._retry_after_s()
            raise OverloadedError(
                f"the server is full, and this tenant has {self._held[tenant]:,} of {self.limit:,} {self._unit}; "
                f"try again in {retry_s} s",
                retry_s,
            )

    async def wait_for_half(self, tenant: str, amount: int) -> None:
        """Wait until `amount` fits in half of the limit. Batches wait like this, which leaves room for others."""
        while not self._admits(tenant, amount, self.limit / 2):
            await asyncio.sleep(RETRY_S)

    def hold(self, tenant: str, amount: int = 0, exempt: int = 0) -> "Reservation":
        """Take `amount` until the reservation is closed. Its first `exempt` units are neither counted nor refused."""
        reservation = Reservation(self, tenant, exempt)
        reservation.resize(amount)
        return reservation

    def change(self, tenant: str, amount: int) -> None:
        if amount > 0:
            self.check(tenant, amount)
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]

    def _admits(self, tenant: str, amount: int, limit: float) -> bool:
        held = self._held[tenant]
        return not held or self.total + amount <= limit or held + amount <= math.ceil(limit / len(self._held))


class Reservation:
    """One request's part of a `FairLimit`. Closing it more than once is harmless."""

    def __init__(self, share: FairLimit, tenant: str, exempt: int) -> None:
        self._share = share
        self._tenant = tenant
        self._exempt = exempt
        self._counted = 0

    def resize(self, amount: int) -> None:
        counted = max(0, amount - self._exempt)
        if counted != self._counted:
            self._share.change(self._tenant, counted - self._counted)
            self._counted = counted

    def close(self) -> None:
        self.resize(0)
