"""The named kinds of load, and running one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from statistics import mean

from kvrelay.bench.load.driver import STREAM, Driver, Run
from kvrelay.bench.load.goodput import Trial, find_goodput
from kvrelay.bench.load.latency import Slo
from kvrelay.bench.load.metrics import ScenarioMetrics, summarise
from kvrelay.bench.load.workload import Request, poisson
from kvrelay.errors import InvalidRequestError


@dataclass(frozen=True)
class Defaults:
    request: Request
    requests: int
    rounds: int
    apart_s: float = 0.0


FIXED_SCENARIOS = {
    "single": Defaults(Request(512, 128), requests=1, rounds=3),
    "burst": Defaults(Request(256, 64), requests=16, rounds=3),
    "interference": Defaults(Request(2048, 16), requests=4, rounds=3, apart_s=3.0),
}
TRACE_SCENARIOS = dict.fromkeys(("poisson", "trace", "goodput"), Defaults(Request(512, 128), requests=100, rounds=1))
SCENARIOS = FIXED_SCENARIOS | TRACE_SCENARIOS


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What the user chose. None leaves it to the scenario."""

    trace: Sequence[Request] = ()
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None
    rounds: int | None = None
    per_s: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Scenario:
    name: str
    choices: LoadOptions

    @property
    def _uses_trace(self) -> bool:
        return bool(self.choices.trace) and self.name in TRACE_SCENARIOS

    @property
    def requests(self) -> list[Request]:
        choices, defaults = self.choices, SCENARIOS[self.name]
        if self._uses_trace:
            requests = list(choices.trace)
        else:
            request = Request(
                choices.prompt_tokens or defaults.request.prompt_tokens,
                choices.output_tokens or defaults.request.output_tokens,
            )
            count = 1 if self.name == "single" else choices.requests or defaults.requests
            requests = [replace(request, at_s=number * defaults.apart_s) for number in range(count)]
        if self.name in ("poisson", "goodput"):
            # Goodput sets its own rates. A fixed one here puts the seed, but not --rate, in the workload's digest.
            return poisson(requests, choices.per_s if self.name == "poisson" else 1.0, choices.seed)
        return requests

    def check_fits(self, max_model_len: int | None) -> None:
        requests = [*self.requests, STREAM] if self.name == "interference" else self.requests
        longest = max(request.prompt_tokens + request.output_tokens for request in requests)
        if max_model_len and longest > max_model_len:
            if self._uses_trace:
                advice = f"lower --length-scale by a factor of {longest / max_model_len + 0.01:.2f} or more"
            elif self.name == "interference" and max_model_len < STREAM.prompt_tokens + STREAM.output_tokens:
                advice = "leave it out of --scenarios"
            else:
                advice = "lower --prompt-tokens or --output-tokens"
            problem = f"{self.name} has a request of {longest:,} tokens, and the server allows {max_model_len:,}"
            raise InvalidRequestError(f"{problem}; {advice}")

    async def run_once(self, driver: Driver) -> Run:
        return await (driver.beside_streams if self.name == "interference" else driver.replay)(self.requests)

    async def measure(self, driver: Driver, slo: Slo, on_trial: Callable[[Trial], None]) -> ScenarioMetrics:
        began, began_cpu, goodput = time.monotonic(), time.process_time(), None
        if self.name == "goodput":
            goodput, run = await find_goodput(
                driver, self.requests, slo, self.choices.per_s, self.choices.seed, on_trial
            )
            runs = [run]
        else:
            runs = [await self.run_once(driver) for _ in range(self.choices.rounds or SCENARIOS[self.name].rounds)]
        client_cores = (time.process_time() - began_cpu) / (time.monotonic() - began)
        return summarise(self.name, self.describe_workload(), runs, slo, client_cores, goodput)

    def describe_workload(self) -> str:
        requests = self.requests
        shapes = [(r.prompt_tokens, r.output_tokens, round(r.at_s, 3), r.block_ids) for r in requests]
        prompt, output = mean(r.prompt_tokens for r in requests), mean(r.output_tokens for r in requests)
        digest = sha256(repr(shapes).encode()).hexdigest()[:8]
        return f"{len(requests)} of {prompt:.0f} tokens in and {output:.0f} out ({digest})"
