import time
from collections.abc import Callable


def best_s(work: Callable[[], object], tries: int, patience_s: float = float("inf")) -> float:
    """Return the shortest time of `tries` calls. Stop early once the calls have taken `patience_s` in all."""
    times: list[float] = []
    while len(times) < tries and sum(times) < patience_s:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
