"""One prompt's state on an idle worker: its size, and the time to get it in each way."""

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
class Estimate:
    prompt_tokens: int
    bytes_per_token: dict[str, int]
    snapshot_bytes: int
    """A sequence's state that does not grow with its tokens. It moves together with K and V, if there are any."""
    kv_copies: float
    """How often K and V cross a link between workers: once for each device that shares a KV head."""
    recompute_s: float
    break_even_bytes_per_s: float
    """Above it, loading K and V is quicker than recomputing them."""
    hidden_break_even_bytes_per_s: float | None
    """The same for hidden states, which are projected as they arrive. None if that alone takes too long."""
    pool_tokens: int
    requests_in_memory: int
    links: tuple[LinkTimes, ...]


def estimate(basis: WorkerProfile, tokens: int) -> Estimate:
    prices = basis.prices
    sizes, recompute_s = prices.sizes, _seconds(prices, tokens, 1.0, 1.0)["recompute"]
    lossy = sizes.wire_ratio(lossy=True, link=prices.link, streams=0)
    projects_in_time = sizes.hidden and tokens * prices.compute.project_s < recompute_s
    links = sorted(
        {link.name: link for link in (*LINKS.values(), basis.link)}.values(), key=lambda link: link.bytes_per_s
    )
    return Estimate(
        prompt_tokens=tokens,
        bytes_per_token={
            "kv": sizes.kv,
            "hidden": sizes.hidden,
            "kv_8bit": round(sizes.kv * lossy),
            "hidden_8bit": round(sizes.hidden * lossy),
        },
        snapshot_bytes=sizes.snapshot,
        kv_copies=prices.kv_copies,
        recompute_s=recompute_s,
        break_even_bytes_per_s=(tokens * sizes.kv * prices.kv_copies + sizes.snapshot) / recompute_s,
        hidden_break_even_bytes_per_s=tokens * sizes.hidden / recompute_s if projects_in_time else None,
        pool_tokens=prices.pool_tokens,
        requests_in_memory=prices.pool_tokens // tokens,
        links=tuple(link_times(prices, tokens, link) for link in links),
    )


def link_times(prices: WorkerPrices, tokens: int, link: Link) -> LinkTimes:
    seconds = _seconds(prices, tokens, link.bytes_per_s, 1.0 if link.is_tier else prices.kv_copies)
    return LinkTimes(name=link.name, bytes_per_s=link.bytes_per_s, source=link.source, seconds=seconds)


def _seconds(prices: WorkerPrices, tokens: int, bytes_per_s: float, kv_copies: float) -> dict[RestoreMethod, float]:
    sizes, link = prices.sizes, prices.link._replace(byte_s=1 / bytes_per_s)
    situation = RestoreInputs(
        start=0,
        tokens=tokens,
        compute=prices.compute,
        kv_token_s=sizes.kv * kv_copies * link.byte_s,
        hidden_token_s=sizes.hidden * link.byte_s,
        hidden_tokens=0 if sizes.snapshot else tokens,
        link_wait_s=link.message_s,
        receiving_share=link.receiving_share(),
        snapshot_s=sizes.snapshot * link.byte_s,
    )
    ways: tuple[RestoreMethod, ...] = (
        ("kv", "recompute", "auto") if sizes.snapshot else ("kv", "hidden", "recompute", "auto")
    )
    # A worker keeps hidden states only where they are smaller than one copy of K and V.
    as_kept = situation if sizes.hidden_is_smaller else situation._replace(hidden_tokens=0)
    return {way: plan_restore(as_kept if way == "auto" else situation, way).seconds for way in ways}
