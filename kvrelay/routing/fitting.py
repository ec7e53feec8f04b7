"""Fits a worker's prices to minutes of steps, for `kvrelay plan`. The router's own prices follow the last second."""

import numpy as np

from kvrelay.results import Calibration
from kvrelay.routing.costs import BATCH_CLASSES, PRICES, ComputeCosts, batch_class
from kvrelay.routing.work import StepWork

MEMORY_S = 300.0
PRIOR_S = 0.2
"""The current prices are a prior with the weight of this many seconds of steps."""
FREAK = 4
"""A step's time is capped at this multiple of its prediction, so that an outlier barely counts."""
LEAST_SHARE = 0.05
"""A fitted price is at least this share of the current one, so that noise cannot make it negative."""


class PriceFit:
    """A weighted least-squares fit over every step, which assumes that a step's variance grows with its length."""

    def __init__(self) -> None:
        self._moments = np.zeros((PRICES + 1, PRICES + 1))  # second moments of the amounts and the time
        self._decode_totals = np.zeros((BATCH_CLASSES, PRICES + 1))  # the same amounts and time, summed by batch size

    def add(self, work: StepWork, predicted_s: float, took_s: float, core_factor: float = 1.0) -> None:
        row = np.array([*work.on_cores(core_factor), min(took_s, FREAK * predicted_s)], float)
        decay = max(0.0, 1 - predicted_s / MEMORY_S)
        self._moments *= decay
        self._moments += np.outer(row, row / predicted_s)
        self._decode_totals *= decay
        if work.streams and not (work.tokens or work.projected):
            self._decode_totals[batch_class(int(work.streams))] += row

    def calibration(self, present: ComputeCosts) -> Calibration:
        """Return the fitted prices, with all that `kvrelay plan` needs to count the work that they are for."""
        costs = self.prices(present)
        fields = costs._asdict() | costs.sparsity._asdict()
        del fields["sparsity"]
        return Calibration(**fields, batch_factors=self.batch_factors(costs))

    def batch_factors(self, costs: ComputeCosts) -> tuple[float, ...]:
        """Return the measured time of a decode step as a multiple of its price, for each `batch_class`.

        No line fits every batch size: small batches are memory-bound, and kernels work in tiles of several rows.
        A class with few steps takes the factor of the class below it.
        """
        factors = [1.0]
        for *amounts, took_s in self._decode_totals.tolist():
            factors.append((took_s + PRIOR_S * factors[-1]) / (costs.work_s(StepWork(*amounts)) + PRIOR_S))
        return tuple(factors[1:])

    def prices(self, present: ComputeCosts) -> ComputeCosts:
        """Return the fitted prices. `present` settles those that the steps do not use or cannot tell apart."""
        prices, moments = np.array(present.prices), self._moments
        least = LEAST_SHARE * prices
        free = (moments.diagonal()[:PRICES] > 0) & (prices > 0)
        prior = moments.diagonal()[:PRICES] * PRIOR_S / max(moments[PRICES, PRICES], PRIOR_S)
        normal = moments[:PRICES, :PRICES] + np.diag(prior)
        target = moments[:PRICES, PRICES] + prior * prices
        while free.any():
            rest = target[free] - normal[np.ix_(free, ~free)] @ prices[~free]
            prices[free] = np.linalg.solve(normal[np.ix_(free, free)], rest)
            lowest = np.divide(prices, least, out=np.full(PRICES, np.inf), where=least > 0).argmin()
            if prices[lowest] >= least[lowest]:
                break
            prices[lowest] = least[lowest]
            free[lowest] = False
        return present.with_prices(prices.tolist())
