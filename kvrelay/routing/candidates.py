"""Shortlists the routes and workers worth a full prediction, so that routing stays quick in a large cluster."""

from bisect import insort
from collections.abc import Iterator
from operator import itemgetter

from kvrelay.routing.pipeline import MAX_STAGES
from kvrelay.routing.prediction import Candidate, Predictor, Prefill
from kvrelay.routing.score import Scorer
from kvrelay.routing.views import ClusterView, RoutingRequest, WorkerView

SHORTLIST = 2
"""This many of each role's best workers become candidates."""


class Shortlist:
    def __init__(self, request: RoutingRequest, cluster: ClusterView, predictor: Predictor, scorer: Scorer) -> None:
        self._request = request
        self._workers = cluster.workers
        self._may_pipeline = request.may_pipeline and cluster.sizes.layers > 0
        self._may_pipeline &= not (request.scores_prompt or request.segments)
        self._predictor = predictor
        self._scorer = scorer
        cached, tier_hits = ({}, {}) if request.scores_prompt else (request.cached_tokens, request.tier_hits)
        self._reusable_tokens = cached
        """A prefill on each worker can take this much of the prompt from its pool."""
        self._tier_hits = {name: hit for name, hit in tier_hits.items() if hit.tokens > cached.get(name, 0)}
        self._prefix_tokens = {**cached, **{name: hit.tokens for name, hit in self._tier_hits.items()}}
        """Each worker holds this much of the prompt, in its pool or in a lower tier."""
        self._copy_source = max(
            self._prefix_tokens, key=lambda name: (self._prefix_tokens[name], cached.get(name, 0)), default=""
        )

    def candidates(self) -> Iterator[Candidate]:
        """Yield the candidates on each route that the request allows: `local`, then `remote`, then `stay`."""
        route = self._request.route
        decode_workers = [worker for worker in self._workers if worker.role == "decode"]
        decodes = {worker.id: self._predictor.decode(worker) for worker in decode_workers}
        decode_costs = {name: self._scorer.decode_cost_s(decode) for name, decode in decodes.items()}
        if route in (None, "local"):
            for prefill in self._prefills(decode_workers, decode_costs, decodes=True):
                yield Candidate("local", prefill, decodes[prefill.worker.id])
        prefill_workers = [worker for worker in self._workers if worker.role == "prefill"]
        if route == "local" or not prefill_workers:
            return
        prefills = self._prefills(prefill_workers, {}, decodes=False)
        if route != "stay" and decode_workers:
            # The best receiver is paired with every prefill, and each other one only with the prefill that looks best.
            best, *others = self._receivers(decode_workers, decode_costs)
            for prefill in prefills:
                yield Candidate("remote", prefill, decodes[best.id])
            for receiver in others:
                yield Candidate("remote", self._best_prefill_for(receiver, prefills), decodes[receiver.id])
        if route != "remote":
            if self._request.codec == "progressive":
                prefills = self._prefills(prefill_workers, {}, decodes=True)
            with_slot = [worker.id for worker in decode_workers if worker.free_slots > 0]
            alternative = decodes[min(with_slot, key=decode_costs.__getitem__)] if with_slot else None
            for prefill in prefills:
                yield Candidate("stay", prefill, self._predictor.decode(prefill.worker), alternative)

    def _prefills(self, workers: list[WorkerView], decode_costs: dict[str, float], decodes: bool) -> list[Prefill]:
        """Return the best prefills that use a worker's own cache, one that copies a prefix, and one in a pipeline."""
        if not workers:
            return []
        prefills = [self._prefill(workers[0])] if len(workers) == 1 else self._best_prefills(workers, decode_costs)
        others = (self._prefill_after_copy(workers, decode_costs, decodes), self._prefill_in_stages(prefills[0]))
        return [*prefills, *filter(None, others)]

    def _prefill_in_stages(self, alone: Prefill) -> Prefill | None:
        """Return the best pipeline that ends on this prefill's worker. Its other stages are idle prefill workers."""
        worker, cached = alone.worker, self._reusable_tokens
        start = cached.get(worker.id, 0)
        is_long = self._request.prompt_tokens - start > worker.compute.chunk_tokens
        if not (self._may_pipeline and worker.processor and is_long) or alone.tier_hit:
            return None
        if self._predictor.admission_wait_s(worker):  # The other stages would hold their blocks while it waited.
            return None
        # A helper makes no hidden states for tokens that it has cached, so it must have no more than the worker.
        helpers = {
            other.processor: other
            for other in self._workers
            if other.role == "prefill"
            and other.processor not in ("", worker.processor)
            and not (other.backlog_s or other.decoding or self._predictor.admission_wait_s(other))
            and cached.get(other.id, 0) <= start
        }
        best_first = sorted(
            helpers.values(), key=lambda other: (-cached.get(other.id, 0), other.compute.token_s, other.id)
        )
        counts = range(1, min(len(helpers) + 1, MAX_STAGES))
        pipelines = (self._predictor.prefill_in_stages(best_first[:count], alone) for count in counts)
        return min(filter(None, pipelines), key=self._scorer.prefill_cost_s, default=None)

    def _best_prefills(self, workers: list[WorkerView], decode_costs: dict[str, float]) -> list[Prefill]:
        """Predict workers in the order of a lower bound on their cost, until none of the rest can make the list."""
        bounds = [(decode_costs.get(worker.id, 0.0) + self._min_prefill_cost_s(worker), worker) for worker in workers]
        best: list[tuple[float, Prefill]] = []
        for bound_s, worker in sorted(bounds, key=itemgetter(0)):
            if len(best) == SHORTLIST and bound_s >= best[-1][0]:
                break
            prefill = self._prefill(worker)
            cost_s = decode_costs.get(worker.id, 0.0) + self._scorer.prefill_cost_s(prefill)
            insort(best, (cost_s, prefill), key=itemgetter(0))
            del best[SHORTLIST:]
        return [prefill for _, prefill in best]

    def _prefill(self, worker: WorkerView) -> Prefill:
        if hit := self._tier_hits.get(worker.id):
            return self._predictor.prefill_after_load(worker, hit)
        return self._predictor.prefill(worker, self._reusable_tokens.get(worker.id, 0))

    def _min_prefill_cost_s(self, worker: WorkerView) -> float:
        """Return a lower bound on `Scorer.prefill_cost_s`, which is quicker to find than a prediction."""
        start, end, compute = self._prefix_tokens.get(worker.id, 0), self._request.prompt_tokens, worker.compute
        work_s = compute.arithmetic_s(start, end)
        return worker.backlog_s + work_s * (1 + self._scorer.min_stream_weight * worker.streams)

    def _prefill_after_copy(
        self, workers: list[WorkerView], decode_costs: dict[str, float], decodes: bool
    ) -> Prefill | None:
        """Return the better copy of the longest cached prefix: to the least loaded worker, or to the one lacking least.

        The worker that prefilled a conversation's last turn lacks only the answer, which a decode worker has.
        """
        source, cached = self._copy_source, self._reusable_tokens
        if not source:
            return None
        tokens = self._prefix_tokens[source]
        lacking = [worker for worker in workers if cached.get(worker.id, 0) < tokens and worker.id != source]
        if not lacking:
            return None
        lacking.sort(key=lambda worker: decode_costs.get(worker.id, 0.0) + worker.backlog_s)
        least_loaded, most_cached = lacking[0], max(lacking, key=lambda worker: cached.get(worker.id, 0))
        receivers = [least_loaded] if most_cached is least_loaded else [least_loaded, most_cached]
        hit = self._tier_hits.get(source)
        copies = (self._predictor.prefill_after_copy(receiver, source, tokens, hit, decodes) for receiver in receivers)
        return min(
            filter(None, copies),
            key=lambda prefill: decode_costs.get(prefill.worker.id, 0.0) + self._scorer.prefill_cost_s(prefill),
            default=None,
        )

    def _receivers(self, workers: list[WorkerView], decode_costs: dict[str, float]) -> list[WorkerView]:
        """Return the least loaded decode workers, best first, and the one that has the most of the prompt cached."""
        if len(workers) == 1:
            return workers
        by_load = sorted(workers, key=lambda worker: decode_costs[worker.id] + self._predictor.admission_wait_s(worker))
        best = by_load[:SHORTLIST]
        most_cached = max(workers, key=lambda worker: self._request.cached_tokens.get(worker.id, 0))
        return best if most_cached in best else [*best, most_cached]

    def _best_prefill_for(self, receiver: WorkerView, prefills: list[Prefill]) -> Prefill:
        def rough_cost_s(prefill: Prefill) -> float:
            return self._scorer.prefill_cost_s(prefill) + self._predictor.rough_restore_s(prefill, receiver)

        return min(prefills, key=rough_cost_s) if len(prefills) > 1 else prefills[0]
