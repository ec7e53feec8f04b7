"""Puts a decision into words."""

from collections.abc import Sequence

from kvrelay.routing.restore import RestorePlan
from kvrelay.routing.routes import Placement


def explain(options: Sequence[Placement], forced: bool) -> str:
    """What was predicted for the chosen placement, which is the first, and for the routes that it beat."""
    chosen, *others = options
    reason = f"{'as asked, ' if forced else ''}{_outlook(chosen)}"
    for other in others:
        worse = "misses a target" if other.misses > chosen.misses else f"costs {_ms(other.cost_s - chosen.cost_s)} more"
        reason += f"; {other.route} {worse} ({_outlook(other)})"
    return reason


def _outlook(option: Placement) -> str:
    prefill, worker = option.prefill, option.prefill.worker
    parts = [f"first token from {worker.id} in {_ms(prefill.queue_s + prefill.compute_s)}"]
    if prefill.copy:
        parts.append(f"after taking {prefill.copy.tokens} cached tokens from {prefill.copy.source}")
    elif prefill.load:
        parts.append(f"with {prefill.load.tokens} tokens in its {prefill.load.tier} cache")
    elif prefill.queue_s >= 0.001:
        parts.append(f"{_ms(prefill.queue_s)} of it queued")
    if worker.streams:
        parts.append(f"stalling {worker.streams} stream{'s' * (worker.streams > 1)} {_ms(prefill.stall_s)}")
    if option.hand_off:
        parts.append(f"then {_ms(option.restore_s)} to restore on {option.decode.id} by {_ways(option.hand_off)}")
    if option.route == "stay":
        parts.append("decoding on a worker that is kept for prompts")
    return ", ".join(parts)


def _ways(plan: RestorePlan) -> str:
    shares = {"K and V": plan.kv, "hidden states": plan.hidden, "recomputing": plan.recompute}
    used = {restore_method: tokens for restore_method, tokens in shares.items() if tokens}
    return " + ".join(
        restore_method if len(used) == 1 else f"{restore_method} ({tokens})" for restore_method, tokens in used.items()
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
