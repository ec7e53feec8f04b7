"""Shows the scheduler the cluster as a gateway knows it, and acts on what it decides."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.cluster import messages
from kvrelay.cluster.journey import Journey
from kvrelay.cluster.member import Member
from kvrelay.engine.job import Job
from kvrelay.results import Route
from kvrelay.scheduler.costs import CHUNK_TOKENS, ComputeCosts
from kvrelay.scheduler.prefixes import PrefixIndex
from kvrelay.scheduler.reasons import explain
from kvrelay.scheduler.routes import ClusterView, Demand, LinkView, Placement, Targets, WorkerView, place

FIRST_GUESS_OUTPUT_TOKENS = 256
NOISE = 0.25
"""Alike workers whose speeds differ by less than this are taken to be equal."""


class Router:
    def __init__(self, members: Mapping[str, Member], prefixes: PrefixIndex, targets: Targets) -> None:
        self._members = members
        self._prefixes = prefixes
        self._targets = targets
        self._usual_output_tokens: float = FIRST_GUESS_OUTPUT_TOKENS

    def begin(self, job: Job, route: Route | None) -> Journey:
        options = self._place(job, route, [member for member in self._members.values() if member.alive])
        self._refresh_avoided_link(options)
        return Journey(job, options[0], explain(options, forced=route is not None), self._members)

    def begin_beside(self, job: Job, holder: Member) -> Journey:
        """Run a job on the worker that already has its prompt."""
        [placement] = self._place(job, "local" if holder.info.role == "decode" else "stay", [holder])
        return Journey(job, placement, "it has the prompt", self._members)

    def note_length(self, job: Job, output_tokens: int) -> None:
        """Most answers end well before their limit, and earlier ones are the best guide to when."""
        if job.sampling.stop_tokens and output_tokens < job.sampling.max_tokens:
            self._usual_output_tokens += (output_tokens - self._usual_output_tokens) / 8

    def _place(self, job: Job, route: Route | None, members: list[Member]) -> list[Placement]:
        info, limit = next(iter(self._members.values())).info, job.sampling.max_tokens
        keys = KeyChain(info.cache_name, job.tenant).keys(job.prompt, 0, (len(job.prompt) - 1) // BLOCK_TOKENS)
        demand = Demand(
            prompt_tokens=len(job.prompt),
            output_tokens=min(limit, round(self._usual_output_tokens) + 1) if job.sampling.stop_tokens else limit,
            cached_tokens=self._prefixes.cached_tokens(keys),
            route=route,
            way=job.way,
            lossy=job.codec != "exact",
        )
        return place(demand, ClusterView(_views(members), self._link, info.sizes, self._targets))

    def _link(self, source: str, receiver: str) -> LinkView:
        """A link that has not been dialled yet is taken to be like its reverse, or else like any other."""
        member = self._members[receiver]
        costs = member.link_costs.get(source) or self._members[source].link_costs.get(receiver)
        costs = costs or next(costs for other in self._members.values() for costs in other.link_costs.values())
        return LinkView(costs, member.link_backlogs[source].seconds)

    def _refresh_avoided_link(self, options: list[Placement]) -> None:
        """A link that loses for being slow gets no traffic, so it must be probed or it would lose for ever."""
        chosen = options[0]
        for option in options:
            if option.hand_off is None or (option is chosen and option.hand_off.link_s):
                continue
            if option.hand_off.recompute or option.restore_s > 0.05 * option.prefill.compute_s + 0.005:
                self._members[option.decode.id].send(
                    messages.Refresh(self._members[option.prefill.worker.id].info.peer)
                )


def _views(members: list[Member]) -> list[WorkerView]:
    """Alike workers share their prices, so that noise in their measurements does not decide between them."""
    alike: defaultdict[object, list[Member]] = defaultdict(list)
    for member in members:
        alike[member.info.peer.host, member.info.device, member.info.kernels, len(member.info.cores)].append(member)
    views = []
    for group in alike.values():
        shared = ComputeCosts._make(map(fmean, zip(*(member.costs for member in group), strict=True)))
        shared_s = shared.prefill_s(0, CHUNK_TOKENS)
        for member in group:
            stands_out = abs(member.costs.prefill_s(0, CHUNK_TOKENS) / shared_s - 1) > NOISE
            views.append(member.view()._replace(compute=member.costs if stands_out else shared))
    return views
