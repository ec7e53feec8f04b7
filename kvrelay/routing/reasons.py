"""Writes the `reason` of a request's report."""

from collections.abc import Sequence

from kvrelay.routing.restore import RestorePlan
from kvrelay.routing.routes import Placement


def explain(placements: Sequence[Placement], forced: bool) -> str:
    """Describe the chosen placement, which is the first, and why each other route lost."""
    chosen, *others = placements
    reason = f"{'as asked, ' if forced else ''}{_describe(chosen)}"
    for other in others:
        if other.score.slo_misses > chosen.score.slo_misses:
            worse = "misses an SLO"
        else:
            worse = f"costs {_ms(other.score.cost_s - chosen.score.cost_s)} more"
        reason += f"; {other.route} {worse} ({_describe(other)})"
    return reason


def _describe(placement: Placement) -> str:
    prefill, worker = placement.prefill, placement.prefill.worker
    parts = [f"first token from {worker.id} in {_ms(prefill.ttft_s)}"]
    if prefill.pipeline:
        stages = (f"{len(stage.layers)} on {stage.worker}" for stage in prefill.pipeline.stages)
        parts.append(f"with its layers pipelined ({', '.join(stages)})")
    elif prefill.copy:
        parts.append(f"after taking {prefill.copy.tokens} cached tokens from {prefill.copy.source}")
    elif prefill.tier_hit:
        parts.append(f"with {prefill.tier_hit.tokens} tokens in its {prefill.tier_hit.tier} cache")
    elif prefill.queue_s >= 0.001:
        parts.append(f"{_ms(prefill.queue_s)} of it queued")
    if worker.streams:
        noun = "streams" if worker.streams > 1 else "stream"
        parts.append(f"stalling {worker.streams} {noun} {_ms(prefill.delay_s / worker.streams)}")
    if plan := placement.hand_off:
        parts.append(f"then {_ms(placement.restore_s)} to restore on {placement.decode.id} by {_methods(plan)}")
    if placement.route == "stay":
        parts.append("decoding on a prefill worker")
    return ", ".join(parts)


def _methods(plan: RestorePlan) -> str:
    tokens = {"KV cache": plan.kv, "hidden states": plan.hidden, "recomputing": plan.recompute}
    used = [method for method in tokens if tokens[method]]
    return used[0] if len(used) == 1 else " + ".join(f"{method} ({tokens[method]})" for method in used)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
