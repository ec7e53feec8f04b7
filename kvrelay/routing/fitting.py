"""A worker's prices over minutes of work, for planning. Those that the scheduler uses follow the last second."""

import numpy as np

from kvrelay.routing.costs import ComputeCosts, StepWork

MEMORY_S = 300.0
PRIOR_S = 0.2
"""The present prices count for as much as this long a measurement."""
FREAK = 4
LEAST_SHARE = 0.05
PRICES = len(StepWork._fields)


class PriceFit:
    """Least squares over every step, with a step's variance taken to grow with its length."""

    def __init__(self) -> None:
        self._moments = np.zeros((PRICES + 1, PRICES + 1))  # of the amounts and the time

    def add(self, work: StepWork, predicted_s: float, took_s: float) -> None:
        row = np.array([*work, min(took_s, FREAK * predicted_s)], float)
        self._moments *= max(0.0, 1 - predicted_s / MEMORY_S)
        self._moments += np.outer(row, row / predicted_s)

    def prices(self, present: ComputeCosts) -> ComputeCosts:
        """A present price stands where the steps say nothing of it, and decides where they cannot tell two apart."""
        prices, moments = np.array(present[:PRICES]), self._moments
        least, free = LEAST_SHARE * prices, moments.diagonal()[:PRICES] > 0
        pull = moments.diagonal()[:PRICES] * PRIOR_S / max(moments[PRICES, PRICES], PRIOR_S)
        normal, target = moments[:PRICES, :PRICES] + np.diag(pull), moments[:PRICES, PRICES] + pull * prices
        while free.any():
            rest = target[free] - normal[np.ix_(free, ~free)] @ prices[~free]
            prices[free] = np.linalg.solve(normal[np.ix_(free, free)], rest)
            lowest = (prices / least).argmin()
            if prices[lowest] >= least[lowest]:
                break
            prices[lowest], free[lowest] = least[lowest], False  # noise must not make a price negative
        return ComputeCosts._make([*prices.tolist(), *present[PRICES:]])
