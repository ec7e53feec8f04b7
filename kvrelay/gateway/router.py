"""Routes a gateway's jobs: builds the inputs of `routing.routes.place`, and starts an attempt on its choice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.resume import ResumeRule
from kvrelay.cache.segments import usable_slots
from kvrelay.gateway.attempt import Attempt
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job
from kvrelay.results import Route, TierName
from kvrelay.routing.costs import CHUNK_TOKENS, UNMEASURED_LINK
from kvrelay.routing.load_tracker import AnswerLengths, LinkLoad
from kvrelay.routing.prefixes import Level
from kvrelay.routing.reasons import explain
from kvrelay.routing.routes import Placement, cannot_meet_ttft_slo, place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, SLOs, TierHit, WorkerView

ROLES_NEEDED = {"local": {"decode"}, "remote": {"prefill", "decode"}, "stay": {"prefill"}}
SPEED_TOLERANCE = 0.25
"""A worker uses its group's mean prices unless its prefill speed differs from theirs by more than this share."""


class Router:
    """Before it places a job, the caller must make sure that some worker is serving the job's weights and adapter."""

    def __init__(self, registry: WorkerRegistry, slos: SLOs) -> None:
        self._registry = registry
        self._workers = registry.workers
        self._slos = slos
        self._lengths = AnswerLengths()

    def keys(self, job: Job) -> list[bytes]:
        """Return the block keys by which `place` looks up the prompt. Any thread may call this."""
        namespace = job.cache_namespace(self._registry.cache_name(self._version(job)))
        return namespace.block_keys(job.prompt[:-1])

    def cached_blocks(self, keys: list[bytes], levels: Iterable[Level]) -> int:
        """Return the most blocks of a prompt that any worker has at those cache levels."""
        return max(self._registry.prefixes[level].longest(keys) for level in levels)

    def place(self, job: Job, keys: list[bytes], route: Route | None, avoid: str = "") -> Attempt:
        """Place a job. It goes to the worker named by `avoid` only if no other is in service."""
        serving = self._registry.serving(self._version(job), job.adapter)
        serving = [worker for worker in serving if worker.id != avoid] or serving
        shared_keys = [] if job.scores_prompt else keys  # A prompt that is scored needs blocks of its own.
        views = _views(serving, shared_keys, job.background)
        roles = {view.role for view in views}
        preface = ""
        if route and (missing := ROLES_NEEDED[route] - roles):
            preface = f"{route} needs a {min(missing)} worker, and none is in service; "
            route = None
        forced = route is not None
        if why := self._workers[views[0].id].info.immovable:
            route = "local" if "decode" in roles else "stay"
            forced = False
            preface = f"this model's state cannot be moved, since {why}; "
        placements = self._placements(job, keys, route, views)
        if not (job.background or job.answered) and cannot_meet_ttft_slo(placements, self._slos):
            job = replace(job, yields=True)
            preface += "it cannot meet --ttft-slo, so others go first; "
            placements = self._placements(job, keys, route, _views(serving, shared_keys, background=True))
        self._probe_avoided_link(placements)
        return Attempt(job, keys, placements[0], preface + explain(placements, forced=forced), self._workers)

    def place_on(self, job: Job, keys: list[bytes], holder: WorkerClient) -> Attempt:
        """Run a job on the worker that already has its prompt."""
        [placement] = self._placements(job, keys, "local" if holder.role == "decode" else "stay", [holder.view(keys)])
        return Attempt(job, keys, placement, "it has the prompt", self._workers)

    def place_hand_off(self, job: Job, source: WorkerClient, receiver: WorkerClient) -> Attempt:
        """Hand a job off from one worker to another, whatever their roles."""
        views = [source.view([])._replace(role="prefill"), receiver.view([])._replace(role="decode")]
        return Attempt(job, [], self._placements(job, [], "remote", views)[0], "as asked", self._workers)

    def record_output_length(self, job: Job, output_tokens: int) -> None:
        if job.sampling.stop_tokens and output_tokens < job.sampling.max_tokens:
            self._lengths.note(output_tokens)

    def _version(self, job: Job) -> str:
        return job.version or self._registry.release.version

    def _can_be_source(self, name: str, job: Job) -> bool:
        worker = self._workers.get(name)
        return bool(worker and worker.healthy and worker.has_loaded(self._version(job), job.adapter))

    def _placements(self, job: Job, keys: list[bytes], route: Route | None, views: list[WorkerView]) -> list[Placement]:
        sizes = self._workers[views[0].id].info.sizes
        cached = self._cached_tokens("pool", job, keys, sizes.resume_rule)
        request = RoutingRequest(
            prompt_tokens=len(job.prompt),
            output_tokens=min(job.tokens_left, self._lengths.expected) if job.sampling.stop_tokens else job.tokens_left,
            cached_tokens={name: count for name, count in cached.items() if self._can_be_source(name, job)},
            tier_hits={} if job.restore_method == "recompute" else self._tier_hits(job, keys, sizes.resume_rule),
            route=route,
            restore_method=job.restore_method,
            codec=job.codec,
            may_pipeline=route is None and job.restore_method == "auto" and not (job.background or job.yields),
            scores_prompt=job.scores_prompt,
            segments=job.segments,
        )
        return place(request, ClusterView(views, self._link, sizes, self._slos))

    def _cached_tokens(self, level: Level, job: Job, keys: list[bytes], rule: ResumeRule) -> dict[str, int]:
        held = self._registry.prefixes[level].resumable_tokens(keys, rule)
        if level == "disk":
            for name, tokens in self._convertible_tokens(job):
                held[name] = max(tokens, held.get(name, 0))
        return {name: usable_slots(job.segments, tokens) for name, tokens in held.items()} if job.recipe else held

    def _convertible_tokens(self, job: Job) -> Iterator[tuple[str, int]]:
        """Yield the workers that have the prompt's blocks from an earlier release, each with its number of tokens."""
        disks = self._registry.prefixes["disk"]
        for name in self._registry.former_cache_names(self._version(job)):
            namespace = job.cache_namespace(name)
            if disks.longest(namespace.block_keys(job.prompt[:BLOCK_TOKENS])):
                yield from disks.cached_tokens(namespace.block_keys(job.prompt[:-1])).items()

    def _tier_hits(self, job: Job, keys: list[bytes], rule: ResumeRule) -> dict[str, TierHit]:
        """Return each worker's lower tier that has the most of the prompt. A tie goes to the faster tier."""
        best: dict[str, TierHit] = {}
        for tier in get_args(TierName):
            for name, tokens in self._cached_tokens(tier, job, keys, rule).items():
                if self._can_be_source(name, job) and (name not in best or tokens > best[name].tokens):
                    best[name] = TierHit(tier, tokens, self._workers[name].tier_costs[tier])
        return best

    def _link(self, source: str, receiver: str) -> LinkView:
        """A link that is not open yet is assumed to be like its reverse, or else like any measured link."""
        worker = self._workers[receiver]
        costs = worker.link_costs.get(source) or self._workers[source].link_costs.get(receiver)
        costs = costs or next(
            (c for other in self._workers.values() for c in other.link_costs.values()), UNMEASURED_LINK
        )
        return LinkView(costs, LinkLoad(self._workers[source].load_tracker, worker.load_tracker).backlog_s)

    def _probe_avoided_link(self, placements: list[Placement]) -> None:
        """Measure a link again if it was avoided for being slow, since no traffic will show that it has recovered."""
        chosen = placements[0]
        for placement in placements:
            if placement.hand_off is None or (placement is chosen and placement.hand_off.link_s):
                continue
            if placement.hand_off.recompute or placement.restore_s > 0.05 * placement.prefill.compute_s + 0.005:
                source = self._workers[placement.prefill.worker.id]
                self._workers[placement.decode.id].send(messages.MeasureLink(source.info.peer))


def _views(workers: list[WorkerClient], keys: list[bytes], background: bool) -> list[WorkerView]:
    """Return the workers' views. Equal workers on a host share mean prices, so noise does not pick one of them."""
    alike: defaultdict[object, list[WorkerClient]] = defaultdict(list)
    for worker in workers:
        alike[worker.info.peer.host, worker.info.device, worker.info.kernels, len(worker.info.cores)].append(worker)
    views = []
    for group in alike.values():
        shared = group[0].costs.with_prices(map(fmean, zip(*(worker.costs.prices for worker in group), strict=True)))
        shared_s = shared.prefill_s(0, CHUNK_TOKENS)
        for worker in group:
            stands_out = abs(worker.costs.prefill_s(0, CHUNK_TOKENS) / shared_s - 1) > SPEED_TOLERANCE
            views.append(worker.view(keys, background)._replace(compute=worker.costs if stands_out else shared))
    return views
