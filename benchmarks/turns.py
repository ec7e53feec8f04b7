"""Times several servers with one client. They take turns, so that a drift in the host's speed affects all alike."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from statistics import median

from kvrelay.bench.load.driver import Driver, Run
from kvrelay.bench.load.sampling import Sampling
from kvrelay.bench.load.targets import openai_target
from kvrelay.bench.load.workload import Request

SAMPLING = Sampling(temperature=0.7, top_p=0.9)


async def take_turns(urls: Mapping[str, str], requests: Sequence[Request], rounds: int) -> dict[str, list[Run]]:
    """Send each server the requests once in each round, and exit if any fails."""
    runs: dict[str, list[Run]] = {name: [] for name in urls}
    async with AsyncExitStack() as stack:
        drivers = {}
        for name, url in urls.items():
            target = await stack.enter_async_context(openai_target(url, None, None, None, None, SAMPLING))
            drivers[name] = Driver(target)
            await drivers[name].warm_up()
        for number in range(rounds):
            for name in reversed(drivers) if number % 2 else drivers:
                run = await drivers[name].replay(requests)
                if run.errors:
                    sys.exit(f"{name}: {run.errors[0]}")
                runs[name].append(run)
    return runs


def ratio_with_range(values: Sequence[float], baseline: Sequence[float]) -> str:
    """Each ratio is taken within a round."""
    ratios = [own / other for own, other in zip(values, baseline, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
