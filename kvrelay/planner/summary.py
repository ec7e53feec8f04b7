"""The sentences that explain a plan's figures and give its advice."""

from collections.abc import Iterator
from math import inf

from kvrelay.cache.windows import FoldedWindow
from kvrelay.planner.comparison import Comparison
from kvrelay.planner.display import format_merit
from kvrelay.planner.estimate import Estimate
from kvrelay.planner.simulator.search import Result
from kvrelay.planner.worker_profile import WorkerProfile
from kvrelay.results import RestoreMethod
from kvrelay.routing.costs import StateSizes
from kvrelay.units import format_bytes, format_rate, format_seconds


def summarize_estimate(estimate: Estimate, profile: WorkerProfile) -> Iterator[str]:
    tokens = f"{estimate.prompt_tokens:,} tokens"
    sizes = profile.prices.sizes
    size = format_bytes(estimate.hand_off_bytes.total)
    yield (
        f"Recomputing {tokens} takes {format_seconds(estimate.recompute_s)}. Loading their KV cache "
        f"({size}) is faster on any link above {_bytes_and_bits(estimate.break_even_bytes_per_s)}."
    )
    hidden_share = sizes.hidden * estimate.prompt_tokens / estimate.hand_off_bytes.total
    if sizes.hidden_is_smaller and hidden_share < 1 and estimate.hidden_break_even_bytes_per_s:
        least = _bytes_and_bits(estimate.hidden_break_even_bytes_per_s)
        yield f"Hidden states are {hidden_share:.0%} of that size, and beat recomputing from {least}."
    elif sizes.hidden and not sizes.can_quantize("kv"):
        yield f"Hidden states are {hidden_share:.2g}x that size, and are not kept beside an FP8 KV cache."
    elif hidden_share >= 1:
        yield f"Hidden states are {hidden_share:.2g}x that size, so they are never worth shipping."

    yield from _explain_hand_off(estimate, sizes)
    if (copies := estimate.held_kv_copies) > 1:
        yield f"A worker's devices hold {copies:g} copies of the KV cache, and a hand-off sends one."

    seconds = {link.name: link.seconds for link in estimate.links}
    for link in profile.links:
        yield f"Over {link.name}, {_gain_of_fetching(seconds[link.name])}."
    requests = _requests(estimate.requests_in_memory)
    yield f"A worker's KV cache holds {estimate.pool_tokens:,} tokens: {requests} of {tokens}."


def _explain_hand_off(estimate: Estimate, sizes: StateSizes) -> Iterator[str]:
    """Say what each kind of layer sends, unless every layer sends every token."""
    sent, tokens, window = estimate.hand_off_bytes, estimate.prompt_tokens, sizes.window
    if not sizes.resume_rule.has_end_state:
        return
    parts = []
    if sent.full_attention:
        parts.append(f"{format_bytes(sent.full_attention)} for every token in the full-attention layers")
    if sent.windowed:
        kept = sizes.windowed_tokens(0, tokens)
        which = "every token" if kept == tokens else f"the last {kept:,} tokens"
        where = "that power retention has not folded" if isinstance(window, FoldedWindow) else "in the windowed layers"
        parts.append(f"{format_bytes(sent.windowed)} for {which} {where}")
    if sent.snapshot:
        parts.append(f"{format_bytes(sent.snapshot)} that is a snapshot of recurrent state, whose size is fixed")
    yield f"A hand-off sends {', and '.join(parts)}."
    if isinstance(window, FoldedWindow):
        yield (
            f"From {window.first_fold:,} tokens on, a state of {format_bytes(sizes.snapshot)} is smaller than the KV "
            f"cache and takes its place, except for at most {window.interval - 1} recent tokens."
        )
    elif window and sent.total < sizes.kv * tokens:
        whole = format_bytes(sizes.kv * tokens)
        yield f"The windowed layers attend to {window.size:,} tokens. Sending all would take {whole}."


def _gain_of_fetching(seconds: dict[RestoreMethod, float]) -> str:
    gain = seconds["recompute"] / seconds["auto"]
    if gain < 1.05:
        return "fetching a cached prompt gains next to nothing"
    decimals = 1 if gain < 10 else 0
    return f"a cached prompt is ready {gain:,.{decimals}f}x sooner than a recomputed one"


def summarize_comparison(comparison: Comparison, profile: WorkerProfile) -> Iterator[str]:
    disaggregated = comparison.of("kvrelay")
    colocated = comparison.of("colocated")
    assert colocated
    best = disaggregated if disaggregated and comparison.splitting_pays else colocated
    if not best.merit:
        yield f"In simulation, {why_slos_are_missed(best)}"
        return
    if colocated.at_least:
        yield "In simulation, the SLOs held however fast the requests came, so the trace is too short to tell."
        return
    if disaggregated and comparison.splitting_pays:
        against = f"{disaggregated.merit / colocated.merit:.2f}x as many as" if colocated.merit else "which is beyond"
        serves = f"{_ratio(disaggregated)} {_throughput(disaggregated)}"
        yield f"In simulation, disaggregation pays: {serves}, {against} colocated workers."
    elif disaggregated and comparison.splitting_pays is None:
        yield (
            f"In simulation, it is too close to tell: {_ratio(disaggregated)} {_throughput(disaggregated)}, "
            f"and colocated workers {_throughput(colocated)}."
        )
    elif disaggregated:
        yield (
            f"In simulation, disaggregation does not pay: colocated workers {_throughput(colocated)}, "
            f"and the best ratio, {_ratio(disaggregated)}, reaches {disaggregated.merit / colocated.merit:.2f}x that."
        )
    else:
        yield f"In simulation, with no prefill worker, the colocated workers {_throughput(colocated)}."
    ttft = best.outcome.first_token_ms
    if ttft and ttft.p99 / 1000 > (comparison.ttft_slo_s or inf):
        yield f"The slowest 1% of requests then have a TTFT of {format_seconds(ttft.p99 / 1000)} or more."
    if (used := best.outcome.link_utilization).busiest:
        yield f"The links are busy {used.mean:.1%} of the time on average, and the busiest {used.busiest:.1%}."
    workers = {"--prefill": best.prefill, "--decode": best.decode}
    slos = {"--ttft-slo": comparison.ttft_slo_s, "--tpot-slo": comparison.tpot_slo_s}
    flags = [f"{flag} {count}" for flag, count in workers.items()]
    flags += [f"{flag}-tp {profile.devices}" for flag, count in workers.items() if count and profile.devices > 1]
    flags += [f"{flag} {1000 * seconds:.10g}ms" for flag, seconds in slos.items() if seconds]
    yield f"Serve with {' '.join([*flags, *profile.serve_flags])}."
    if best.at_least:
        yield "The SLOs held however fast the requests came, so the trace is too short to find the limit."
    if best.outcome.refused:
        yield f"{_requests(best.outcome.refused)} would not fit in a worker's KV cache, and missed the SLOs for that."
    yield _summarize_caching(comparison.reusable_share, best.outcome.cached_share, bool(profile.prices.tiers))


def why_slos_are_missed(result: Result) -> str:
    if result.outcome.refused:
        return f"the SLOs are not met: {_requests(result.outcome.refused)} would not fit in a worker's KV cache."
    when = "at this load" if result.goodput is None else "even by a nearly idle cluster"
    return (
        f"the SLOs are missed {when}, where {result.outcome.slo_share:.0%} of requests meet them. "
        "Loosen --ttft-slo or --tpot-slo, or give each worker more devices."
    )


def _summarize_caching(reusable: float, reused: float, has_tiers: bool) -> str:
    if not reusable:
        return "The trace shows no shared prefixes, so it cannot tell whether prefix caching pays."
    advice = "" if reused > 0.8 * reusable else f" {'A larger' if has_tiers else 'A'} --host-cache may supply more."
    return f"The prefix cache supplies {reused:.1%} of prompt tokens, out of the {reusable:.1%} that repeat.{advice}"


def _throughput(result: Result) -> str:
    if result.goodput is None:
        return f"answer {format_merit(result)} of the requests within the SLOs"
    return f"serve {format_merit(result)} requests/s within the SLOs"


def _ratio(result: Result) -> str:
    return f"{result.prefill} prefill and {result.decode} decode workers"


def _bytes_and_bits(bytes_per_s: float) -> str:
    return f"{format_bytes(bytes_per_s)}/s ({format_rate(bytes_per_s)})"


def _requests(requests: int) -> str:
    return "1 request" if requests == 1 else f"{requests:,} requests"
