"""The scenarios of `kvrelay bench serve`: their requests, and how each is run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from statistics import mean

from kvrelay.bench.load.driver import BACKGROUND_REQUEST, Driver, Run
from kvrelay.bench.load.goodput import Trial, find_goodput
from kvrelay.bench.load.latency import Slo
from kvrelay.bench.load.metrics import ScenarioMetrics, summarise
from kvrelay.bench.load.workload import Request, poisson
from kvrelay.errors import InvalidRequestError


@dataclass(frozen=True)
class ScenarioDefaults:
    request: Request
    requests: int
    rounds: int
    interval_s: float = 0.0


FIXED_SCENARIOS = {
    "single": ScenarioDefaults(Request(512, 128), requests=1, rounds=3),
    "burst": ScenarioDefaults(Request(256, 64), requests=16, rounds=3),
    "interference": ScenarioDefaults(Request(2048, 16), requests=4, rounds=3, interval_s=3.0),
}
TRACE_SCENARIOS = dict.fromkeys(
    ("poisson", "trace", "goodput"), ScenarioDefaults(Request(512, 128), requests=100, rounds=1)
)
SCENARIOS = FIXED_SCENARIOS | TRACE_SCENARIOS


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """These come from the command line. None selects the scenario's default."""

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
    options: LoadOptions

    @property
    def _uses_trace(self) -> bool:
        return bool(self.options.trace) and self.name in TRACE_SCENARIOS

    @property
    def requests(self) -> list[Request]:
        options = self.options
        defaults = SCENARIOS[self.name]
        if self._uses_trace:
            requests = list(options.trace)
        else:
            request = Request(
                options.prompt_tokens or defaults.request.prompt_tokens,
                options.output_tokens or defaults.request.output_tokens,
            )
            count = 1 if self.name == "single" else options.requests or defaults.requests
            requests = [replace(request, at_s=number * defaults.interval_s) for number in range(count)]
        if self.name in ("poisson", "goodput"):
            # The goodput search sets its own rates. A fixed rate here keeps --rate out of the workload's digest.
            return poisson(requests, options.per_s if self.name == "poisson" else 1.0, options.seed)
        return requests

    def check_fits(self, max_model_len: int | None) -> None:
        requests = [*self.requests, BACKGROUND_REQUEST] if self.name == "interference" else self.requests
        longest = max(request.total_tokens for request in requests)
        if max_model_len and longest > max_model_len:
            if self._uses_trace:
                advice = f"lower --length-scale by a factor of {longest / max_model_len + 0.01:.2f} or more"
            elif self.name == "interference" and max_model_len < BACKGROUND_REQUEST.total_tokens:
                advice = "leave it out of --scenarios"
            else:
                advice = "lower --prompt-tokens or --output-tokens"
            problem = f"{self.name} has a request of {longest:,} tokens, and the server allows {max_model_len:,}"
            raise InvalidRequestError(f"{problem}; {advice}")

    async def run_once(self, driver: Driver) -> Run:
        replay = driver.replay_beside_streams if self.name == "interference" else driver.replay
        return await replay(self.requests)

    async def measure(self, driver: Driver, slo: Slo, on_trial: Callable[[Trial], None]) -> ScenarioMetrics:
        began, began_cpu = time.monotonic(), time.process_time()
        goodput = None
        if self.name == "goodput":
            goodput, run = await find_goodput(
                driver, self.requests, slo, self.options.per_s, self.options.seed, on_trial
            )
            runs = [run]
        else:
            runs = [await self.run_once(driver) for _ in range(self.options.rounds or SCENARIOS[self.name].rounds)]
        client_cores = (time.process_time() - began_cpu) / (time.monotonic() - began)
        return summarise(self.name, self.describe_workload(), runs, slo, client_cores, goodput)

    def describe_workload(self) -> str:
        requests = self.requests
        shapes = [(r.prompt_tokens, r.output_tokens, round(r.at_s, 3), r.block_ids) for r in requests]
        prompt, output = mean(r.prompt_tokens for r in requests), mean(r.output_tokens for r in requests)
        digest = sha256(repr(shapes).encode()).hexdigest()[:8]
        return f"{len(requests)} of {prompt:.0f} tokens in and {output:.0f} out ({digest})"
