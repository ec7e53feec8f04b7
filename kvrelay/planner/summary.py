"""Says what a plan's figures mean."""

from collections.abc import Iterator
from math import inf

from kvrelay.planner.comparison import Comparison
from kvrelay.planner.display import format_merit
from kvrelay.planner.estimate import Estimate
from kvrelay.planner.simulator.search import Result
from kvrelay.planner.worker_profile import WorkerProfile
from kvrelay.units import format_bytes, format_rate, format_seconds


def about_estimate(estimate: Estimate, basis: WorkerProfile) -> Iterator[str]:
    tokens, sizes, rate = f"{estimate.prompt_tokens:,} tokens", basis.prices.sizes, estimate.break_even_bytes_per_s
    state, copies = "state" if sizes.snapshot else "K and V", estimate.kv_copies
    size = format_bytes(estimate.prompt_tokens * sizes.kv * copies + sizes.snapshot)
    if copies > 1:
        size += f", as a worker's devices take {copies:g} copies"
    yield (
        f"Recomputing {tokens} takes {format_seconds(estimate.recompute_s)}. Loading their {state} "
        f"({size}) is quicker on any link above {_both_ways(rate)}."
    )
    hidden_share = sizes.hidden / (sizes.kv * copies or 1)
    if sizes.snapshot:
        yield f"Of that, {format_bytes(sizes.snapshot)} is a snapshot, whose size is the same for any prompt."
    elif sizes.hidden_is_smaller and estimate.hidden_break_even_bytes_per_s:
        least = _both_ways(estimate.hidden_break_even_bytes_per_s)
        yield f"Hidden states are {hidden_share:.0%} of that size, and beat recomputing from {least}."
    elif hidden_share >= 1:
        yield f"Hidden states are {hidden_share:.2g}x that size, so they are never worth shipping."

    seconds = next(link.seconds for link in estimate.links if link.name == basis.link.name)
    gain = seconds["recompute"] / seconds["auto"]
    if gain >= 1.05:
        verdict = f"a cached prompt is ready {gain:,.{int(gain < 10)}f}x sooner than a recomputed one"
    else:
        verdict = "fetching a cached prompt gains next to nothing"
    yield f"Over {basis.link.name}, {verdict}."
    yield f"A worker's pool holds {estimate.pool_tokens:,} tokens: {_count(estimate.requests_in_memory)} of {tokens}."


def about_comparison(comparison: Comparison, basis: WorkerProfile) -> Iterator[str]:
    split, colocated = comparison.of("kvrelay"), comparison.of("colocated")
    assert colocated
    best = split if split and comparison.splitting_pays else colocated
    if not best.merit:
        yield f"In simulation, {_why_nothing_meets(best)}"
        return
    if colocated.at_least:
        yield "In simulation, the targets held however fast the requests came, so the trace is too short to tell."
        return
    if split and comparison.splitting_pays:
        against = f"{split.merit / colocated.merit:.2f}x as many as" if colocated.merit else "which is beyond"
        yield f"In simulation, splitting pays: {_ratio(split)} {_serve(split)}, {against} colocated workers."
    elif split and comparison.splitting_pays is None:
        yield (
            f"In simulation, it is too close to tell: {_ratio(split)} {_serve(split)}, "
            f"and colocated workers {_serve(colocated)}."
        )
    elif split:
        yield (
            f"In simulation, splitting does not pay: colocated workers {_serve(colocated)}, "
            f"and the best split, {_ratio(split)}, manages {split.merit / colocated.merit:.2f}x that."
        )
    else:
        yield f"In simulation, with nothing to split, the colocated workers {_serve(colocated)}."
    if (ttft := best.outcome.first_token_ms) and ttft.p99 / 1000 > (comparison.ttft_slo_s or inf):
        yield f"The slowest 1% of requests then wait {format_seconds(ttft.p99 / 1000)} or more for their first token."
    workers = {"--prefill": best.prefill, "--decode": best.decode}
    targets = {"--ttft-slo": comparison.ttft_slo_s, "--tpot-slo": comparison.tpot_slo_s}
    flags = [f"{flag} {count}" for flag, count in workers.items()]
    flags += [f"{flag}-tp {basis.devices}" for flag, count in workers.items() if count and basis.devices > 1]
    flags += [f"{flag} {1000 * seconds:.10g}ms" for flag, seconds in targets.items() if seconds]
    yield f"Serve with {' '.join(flags)}."
    if best.at_least:
        yield "The targets held however fast the requests came, so the trace is too short to find the limit."
    if best.outcome.refused:
        yield f"{_count(best.outcome.refused)} would not fit in a worker's pool, and missed the targets for that."
    yield _about_caching(comparison.reusable_share, best.outcome.cached_share, bool(basis.prices.tiers))


def _why_nothing_meets(result: Result) -> str:
    if result.outcome.refused:
        return f"the targets are not met: {_count(result.outcome.refused)} would not fit in a worker's pool."
    when = "at this load" if result.goodput is None else "even by a nearly idle cluster"
    return (
        f"the targets are missed {when}, where {result.outcome.slo_share:.0%} of requests meet them. "
        "Loosen --ttft-slo or --tpot-slo, or give each worker more devices."
    )


def _about_caching(reusable: float, reused: float, has_tiers: bool) -> str:
    if not reusable:
        return "The trace shows no shared prefixes, so it cannot tell whether caching pays."
    advice = "" if reused > 0.8 * reusable else f" {'A larger' if has_tiers else 'A'} --host-cache may supply more."
    return f"Caches supply {reused:.1%} of the prompts' tokens, of the {reusable:.1%} that repeat.{advice}"


def _serve(result: Result) -> str:
    if result.goodput is None:
        return f"answer {format_merit(result)} of the requests within the targets"
    return f"serve {format_merit(result)} requests/s within the targets"


def _ratio(result: Result) -> str:
    return f"{result.prefill} prefill and {result.decode} decode workers"


def _both_ways(bytes_per_s: float) -> str:
    return f"{format_bytes(bytes_per_s)}/s ({format_rate(bytes_per_s)})"


def _count(requests: int) -> str:
    return f"{requests:,} request{'s' * (requests != 1)}"
