"""Shows the scheduler the cluster as a gateway knows it, and acts on what it decides."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.gateway.attempt import Attempt
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job
from kvrelay.results import Route, TierName
from kvrelay.routing.costs import CHUNK_TOKENS, UNMEASURED_LINK, ComputeCosts
from kvrelay.routing.load_tracker import AnswerLengths, LinkLoad
from kvrelay.routing.prefixes import Level
from kvrelay.routing.reasons import explain
from kvrelay.routing.routes import Placement, cannot_meet_ttft_slo, place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, SLOs, TierHit, WorkerView

ROLES_NEEDED = {"local": {"decode"}, "remote": {"prefill", "decode"}, "stay": {"prefill"}}
NOISE = 0.25
"""Alike workers whose speeds differ by less than this are taken to be equal."""


class Router:
    """Some worker must be serving a job's version whenever its journey is begun."""

    def __init__(self, registry: WorkerRegistry, targets: SLOs) -> None:
        self._registry = registry
        self._workers = registry.workers
        self._targets = targets
        self._lengths = AnswerLengths()

    def keys(self, job: Job) -> list[bytes]:
        """What `begin` looks its prompt up by. It may be called from any thread."""
        chain = KeyChain(self._registry.cache_name(self._version(job)), job.tenant)
        return chain.keys(job.prompt, 0, (len(job.prompt) - 1) // BLOCK_TOKENS)

    def cached_blocks(self, keys: list[bytes], levels: Iterable[Level]) -> int:
        """The most of a prompt that any worker has at those levels."""
        return max(self._registry.prefixes[level].longest(keys) for level in levels)

    def place(self, job: Job, keys: list[bytes], route: Route | None, avoid: str = "") -> Attempt:
        """Place a job. It goes to the worker named by `avoid` only if no other is in service."""
        serving = self._registry.serving(self._version(job))
        serving = [worker for worker in serving if worker.id != avoid] or serving
        views, excuse = _views(serving, keys, job.background), ""
        if lacking := route and ROLES_NEEDED[route] - {view.role for view in views}:
            route, excuse = None, f"{route} needs a {min(lacking)} worker, and none is in service; "
        asked = route is not None
        if why := self._workers[views[0].id].info.immovable:
            route = "local" if any(view.role == "decode" for view in views) else "stay"
            asked, excuse = False, f"this model's state cannot be moved, since {why}; "
        options = self._place(job, keys, route, views)
        if not (job.background or job.answered) and cannot_meet_ttft_slo(options, self._targets):
            job, excuse = replace(job, yields=True), f"{excuse}it cannot meet --ttft-slo, so others go first; "
            options = self._place(job, keys, route, _views(serving, keys, background=True))
        self._refresh_avoided_link(options)
        return Attempt(job, keys, options[0], excuse + explain(options, forced=asked), self._workers)

    def place_on(self, job: Job, keys: list[bytes], holder: WorkerClient) -> Attempt:
        """Run a job on the worker that already has its prompt."""
        [placement] = self._place(job, keys, "local" if holder.role == "decode" else "stay", [holder.view(keys)])
        return Attempt(job, keys, placement, "it has the prompt", self._workers)

    def place_hand_off(self, job: Job, source: WorkerClient, receiver: WorkerClient) -> Attempt:
        """Hand a job off from one worker to another, whatever their roles."""
        views = [source.view([])._replace(role="prefill"), receiver.view([])._replace(role="decode")]
        return Attempt(job, [], self._place(job, [], "remote", views)[0], "as asked", self._workers)

    def record_output_length(self, job: Job, output_tokens: int) -> None:
        if job.sampling.stop_tokens and output_tokens < job.sampling.max_tokens:
            self._lengths.note(output_tokens)

    def _version(self, job: Job) -> str:
        return job.version or self._registry.release.version

    def _can_lend(self, name: str, job: Job) -> bool:
        worker = self._workers.get(name)
        return bool(worker and worker.healthy and worker.has(self._version(job)))

    def _place(self, job: Job, keys: list[bytes], route: Route | None, views: list[WorkerView]) -> list[Placement]:
        limit, cached = job.tokens_left, self._registry.prefixes["pool"].cached_tokens(keys)
        sizes, snapshots = self._workers[views[0].id].info.sizes, self._registry.prefixes["snapshot"]
        if sizes.snapshot:
            cached = {name: snapshots.last_held(name, keys, tokens) for name, tokens in cached.items()}
        demand = RoutingRequest(
            prompt_tokens=len(job.prompt),
            output_tokens=min(limit, self._lengths.expected) if job.sampling.stop_tokens else limit,
            cached_tokens={name: count for name, count in cached.items() if self._can_lend(name, job)},
            tier_hits={} if job.restore_method == "recompute" else self._stored(job, keys),
            route=route,
            restore_method=job.restore_method,
            lossy=job.codec != "exact",
        )
        return place(demand, ClusterView(views, self._link, sizes, self._targets))

    def _stored(self, job: Job, keys: list[bytes]) -> dict[str, TierHit]:
        """Each worker's tier that has the most, and of equals the faster."""
        best: dict[str, TierHit] = {}
        for tier in get_args(TierName):
            for name, tokens in self._registry.prefixes[tier].cached_tokens(keys).items():
                if self._can_lend(name, job) and (name not in best or tokens > best[name].tokens):
                    best[name] = TierHit(tier, tokens, self._workers[name].tier_costs[tier])
        return best

    def _link(self, source: str, receiver: str) -> LinkView:
        """A link that has not been dialled yet is taken to be like its reverse, or else like any other."""
        worker = self._workers[receiver]
        costs = worker.link_costs.get(source) or self._workers[source].link_costs.get(receiver)
        costs = costs or next(
            (c for other in self._workers.values() for c in other.link_costs.values()), UNMEASURED_LINK
        )
        return LinkView(costs, LinkLoad(self._workers[source].load_tracker, worker.load_tracker).backlog_s)

    def _refresh_avoided_link(self, options: list[Placement]) -> None:
        """A link that loses for being slow gets no traffic, so it must be probed or it would lose for ever."""
        chosen = options[0]
        for option in options:
            if option.hand_off is None or (option is chosen and option.hand_off.link_s):
                continue
            if option.hand_off.recompute or option.restore_s > 0.05 * option.prefill.compute_s + 0.005:
                self._workers[option.decode.id].send(
                    messages.MeasureLink(self._workers[option.prefill.worker.id].info.peer)
                )


def _views(workers: list[WorkerClient], keys: list[bytes], background: bool) -> list[WorkerView]:
    """Alike workers share their prices, so that noise in their measurements does not decide between them."""
    alike: defaultdict[object, list[WorkerClient]] = defaultdict(list)
    for worker in workers:
        alike[worker.info.peer.host, worker.info.device, worker.info.kernels, len(worker.info.cores)].append(worker)
    views = []
    for group in alike.values():
        means = ComputeCosts._make(map(fmean, zip(*(worker.costs for worker in group), strict=True)))
        shared = means._replace(chunk_tokens=group[0].costs.chunk_tokens)
        shared_s = shared.prefill_s(0, CHUNK_TOKENS)
        for worker in group:
            stands_out = abs(worker.costs.prefill_s(0, CHUNK_TOKENS) / shared_s - 1) > NOISE
            views.append(worker.view(keys, background)._replace(compute=worker.costs if stands_out else shared))
    return views
