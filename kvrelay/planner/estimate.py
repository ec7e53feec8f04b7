"""Estimates the size of one prompt's KV cache, and the time that an idle worker takes to restore it by each method."""

from dataclasses import dataclass

from kvrelay.planner.hardware import LINKS, Link
from kvrelay.planner.simulator.cluster import WorkerPrices
from kvrelay.planner.worker_profile import WorkerProfile
from kvrelay.results import RestoreMethod
from kvrelay.routing.restore import RestoreInputs, plan_restore


@dataclass(frozen=True, kw_only=True)
class LinkTimes:
    name: str
    bytes_per_s: float
    source: str
    seconds: dict[RestoreMethod, float]


@dataclass(frozen=True, kw_only=True)
class HandOffBytes:
    """What a hand-off of the prompt sends, by the kind of layer. A worker also holds this much for the prompt."""

    full_attention: int
    windowed: int
    snapshot: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    prompt_tokens: int
    bytes_per_token: dict[str, int]
    snapshot_bytes: int
    """The size of the recurrent state, which does not grow with the prompt. It is sent with any KV cache."""
    hand_off_bytes: HandOffBytes
    kv_copies: float = 1.0
    """The KV cache crosses a link between workers once, however many of their devices hold it."""
    held_kv_copies: float
    recompute_s: float
    break_even_bytes_per_s: float
    """The link rate above which loading the KV cache is faster than recomputing it."""
    hidden_break_even_bytes_per_s: float | None
    """The same for hidden states, which are projected as they arrive. None if projecting is slower than prefill."""
    pool_tokens: int
    requests_in_memory: int
    links: tuple[LinkTimes, ...]


def estimate(profile: WorkerProfile, tokens: int) -> Estimate:
    prices = profile.prices
    sizes = prices.sizes
    recompute_s = _restore_seconds(prices, tokens, 1.0)["recompute"]
    projects_in_time = sizes.hidden and tokens * prices.compute.project_s < recompute_s
    links = {link.name: link for link in (*LINKS.values(), *profile.links)}
    slowest_first = sorted(links.values(), key=lambda link: link.bytes_per_s)
    full_bytes = (sizes.kv - sizes.windowed) * tokens
    sent = HandOffBytes(
        full_attention=full_bytes,
        windowed=sizes.kv_bytes(0, tokens) - full_bytes,
        snapshot=sizes.snapshot_bytes(tokens),
        total=sizes.state_bytes(0, tokens),
    )
    return Estimate(
        prompt_tokens=tokens,
        bytes_per_token={
            "kv": sizes.kv,
            "hidden": sizes.hidden,
            "kv_8bit": round(sizes.kv * sizes.encoding("kv", "int8", prices.link, streams=0)[1]),
            "hidden_8bit": round(sizes.hidden * sizes.encoding("hidden", "int8", prices.link, streams=0)[1]),
        },
        snapshot_bytes=sizes.snapshot,
        hand_off_bytes=sent,
        held_kv_copies=profile.held_kv_copies,
        recompute_s=recompute_s,
        break_even_bytes_per_s=sent.total / recompute_s,
        hidden_break_even_bytes_per_s=tokens * sizes.hidden / recompute_s if projects_in_time else None,
        pool_tokens=prices.pool_tokens,
        requests_in_memory=prices.prompts_held(tokens),
        links=tuple(link_times(prices, tokens, link) for link in slowest_first),
    )


def link_times(prices: WorkerPrices, tokens: int, link: Link) -> LinkTimes:
    seconds = _restore_seconds(prices, tokens, link.bytes_per_s)
    return LinkTimes(name=link.name, bytes_per_s=link.bytes_per_s, source=link.source, seconds=seconds)


def _restore_seconds(prices: WorkerPrices, tokens: int, bytes_per_s: float) -> dict[RestoreMethod, float]:
    sizes = prices.sizes
    link = prices.link._replace(byte_s=1 / bytes_per_s)
    inputs = RestoreInputs(
        start=0,
        tokens=tokens,
        compute=prices.compute,
        kv_token_s=sizes.kv_bytes(0, tokens) / tokens * link.byte_s,
        hidden_token_s=sizes.hidden * link.byte_s,
        hidden_tokens=0 if sizes.snapshot else tokens,
        link_wait_s=link.message_s,
        receiving_share=link.receiving_share(),
        snapshot_s=sizes.snapshot_bytes(tokens) * link.byte_s,
    )
    methods: tuple[RestoreMethod, ...] = (
        ("kv", "recompute", "auto") if sizes.snapshot else ("kv", "hidden", "recompute", "auto")
    )
    # A worker keeps hidden states only where they are smaller than the KV cache.
    for_auto = inputs if sizes.hidden_is_smaller else inputs._replace(hidden_tokens=0)
    return {method: plan_restore(for_auto if method == "auto" else inputs, method).seconds for method in methods}
