"""Chooses a request's route and workers: the least waiting, its own and that which it causes others."""

from bisect import insort
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import nsmallest
from operator import itemgetter
from typing import NamedTuple

from kvrelay.errors import UnavailableError
from kvrelay.results import Route
from kvrelay.routing.chunks import chunk_within
from kvrelay.routing.prediction import PrefixCopy
from kvrelay.routing.restore import IDLE_PROCESSOR_WEIGHT, RestoreInputs, RestorePlan, plan_restore
from kvrelay.routing.views import ClusterView, RoutingRequest, SLOs, TierHit, WorkerView

SHORTLIST = 2
"""Restores are planned for this many of each role's best workers, so a decision stays quick in a large cluster."""
SLIGHT_WASTE = 0.15
"""Of a prefill worker's time. Where a stream costs it less, it is about as good at decoding as any other worker."""


class Prefill(NamedTuple):
    """The prompt on one worker, up to the first token."""

    cost_s: float
    worker: WorkerView
    queue_s: float
    compute_s: float
    stall_s: float
    """For each of the worker's streams."""
    alone_s: float
    """`compute_s` on a worker with nothing else to do."""
    copy: PrefixCopy | None = None
    load: TierHit | None = None


class Placement(NamedTuple):
    misses: int
    """How many of the operator's targets it is predicted to miss."""
    cost_s: float
    route: Route
    prefill: Prefill
    decode: WorkerView
    hand_off: RestorePlan | None = None
    restore_s: float = 0.0


def place(demand: RoutingRequest, cluster: ClusterView) -> list[Placement]:
    """The best placement on each route that is open to the request, best first."""
    best: dict[Route, Placement] = {}
    for option in _Options(demand, cluster):
        if option.route not in best or option[:2] < best[option.route][:2]:
            best[option.route] = option
    if not best:
        has_prefill = any(worker.role == "prefill" for worker in cluster.workers)
        missing = "decode" if has_prefill or demand.route in (None, "local") else "prefill"
        raise UnavailableError(f"the request needs a {missing} worker, and none is running")
    # The sort is stable, so a tie goes to the route that involves the least.
    return sorted(best.values(), key=lambda option: option[:2])


def cannot_meet_ttft_slo(options: Sequence[Placement], targets: SLOs) -> bool:
    """Whether the prompt would miss its target on an idle worker. Going first, it would take others with it."""
    limit_s = targets.ttft_s
    return limit_s is not None and all(option.prefill.alone_s > limit_s for option in options)


def _whole_cost_s(pair: tuple[float, Prefill]) -> float:
    return pair[0] + pair[1].cost_s


def _held_tokens(worker: WorkerView) -> int:
    return max(worker.context_tokens - worker.shared_tokens, 0)


def _fill(worker: WorkerView) -> float:
    held, free = _held_tokens(worker), worker.free_tokens
    return held / (held + free) if free > 0 and worker.free_slots > 0 else 1.0


class _Options:
    def __init__(self, demand: RoutingRequest, cluster: ClusterView) -> None:
        self._demand = demand
        self._cluster = cluster
        self._least_stream_weight = cluster.slos.stream_weight(demand.output_tokens)
        cached = demand.cached_tokens
        self._stored = {name: found for name, found in demand.tier_hits.items() if found.tokens > cached.get(name, 0)}
        self._held = {**cached, **{name: found.tokens for name, found in self._stored.items()}}
        self._best_holder = max(self._held, key=lambda name: (self._held[name], cached.get(name, 0)), default="")

    def __iter__(self) -> Iterator[Placement]:
        wanted = self._demand.route
        decoders = [(self._decode_cost_s(w), w) for w in self._cluster.workers if w.role == "decode"]
        prefillers = [(0.0, w) for w in self._cluster.workers if w.role == "prefill"]
        if wanted in (None, "local"):
            for decode_cost_s, prefill in self._shortlist(decoders):
                yield self._placed("local", prefill, prefill.worker, prefill.cost_s + decode_cost_s)
        if wanted == "local":
            return
        prefills = [prefill for _, prefill in self._shortlist(prefillers)]
        if wanted != "stay":
            # The best receiver is tried with every source, and the others with the one that looks best for each.
            for rank, (decode_cost_s, decoder) in enumerate(self._receivers(decoders)):
                partners = nsmallest(1, prefills, key=partial(self._rough_cost_s, decoder)) if rank else prefills
                yield from (self._remote(prefill, decoder, decode_cost_s) for prefill in partners)
        if wanted != "remote":
            with_a_slot = ((cost_s, decoder) for cost_s, decoder in decoders if decoder.free_slots > 0)
            elsewhere = min(with_a_slot, key=itemgetter(0), default=None)
            yield from (self._stay(prefill, elsewhere) for prefill in prefills)

    def _shortlist(self, workers: list[tuple[float, WorkerView]]) -> list[tuple[float, Prefill]]:
        """The best workers to compute the prompt on as they are, and the best to copy its prefix to."""
        cached, listed = self._demand.cached_tokens, list[tuple[float, Prefill]]()
        bounds = [extra_s + self._least_cost_s(w) for extra_s, w in workers]
        for index in sorted(range(len(workers)), key=bounds.__getitem__):
            if len(listed) == SHORTLIST and bounds[index] >= _whole_cost_s(listed[-1]):
                break
            extra_s, w = workers[index]
            prefill = self._prefill_after_load(w) if w.id in self._stored else self._prefill(w, cached.get(w.id, 0))
            insort(listed, (extra_s, prefill), key=_whole_cost_s)
            del listed[SHORTLIST:]
        longest = self._held.get(self._best_holder, 0)
        if lacking := [
            (extra_s, w) for extra_s, w in workers if cached.get(w.id, 0) < longest and w.id != self._best_holder
        ]:
            extra_s, idlest = min(lacking, key=lambda pair: pair[0] + pair[1].backlog_s)
            if copying := self._prefill_after_copy(idlest, longest):
                listed.append((extra_s, copying))
        return listed

    def _receivers(self, decoders: list[tuple[float, WorkerView]]) -> list[tuple[float, WorkerView]]:
        """The least loaded, and the one that lacks the least."""
        listed = nsmallest(SHORTLIST, decoders, key=lambda pair: pair[0] + self._admission_wait_s(pair[1]))
        fullest = max(decoders, key=lambda pair: self._demand.cached_tokens.get(pair[1].id, 0), default=None)
        return listed if fullest is None or fullest in listed else [*listed, fullest]

    def _rough_cost_s(self, decoder: WorkerView, prefill: Prefill) -> float:
        """With all that the decoder lacks sent as K and V."""
        link = self._cluster.link(prefill.worker.id, decoder.id)
        lacking = self._demand.prompt_tokens - self._demand.cached_tokens.get(decoder.id, 0)
        sending_s = lacking * self._cluster.sizes.kv * link.costs.kv_share * link.costs.byte_s
        link_s = max(link.backlog_s, prefill.queue_s) + sending_s
        return prefill.cost_s + max(0.0, link_s - prefill.queue_s - prefill.compute_s)

    def _least_cost_s(self, worker: WorkerView) -> float:
        """No more than the prompt's cost there, and quicker to find."""
        start, end, compute = self._held.get(worker.id, 0), self._demand.prompt_tokens, worker.compute
        work_s = (end - start) * (compute.token_s + compute.pair_s * (start + end) / 2)
        return worker.backlog_s + work_s * (1 + self._least_stream_weight * worker.streams)

    def _prefill(self, worker: WorkerView, start: int) -> Prefill:
        end, compute = self._demand.prompt_tokens, worker.compute
        compute_s = alone_s = compute.prefill_s(start, end)
        stall_s = stalls_s = 0.0
        if worker.streams:
            gap_s = self._cluster.slos.tpot_s
            chunk = chunk_within(gap_s, compute, worker.streams, worker.context_tokens, (start + end) // 2)
            # Chunks share their steps, and so the pass over the weights, with the streams.
            stall_s = compute_s - -(-(end - start) // compute.chunk_tokens) * compute.step_s
            compute_s = stall_s + -(-(end - start) // chunk) * compute.decode_s(worker.streams, worker.context_tokens)
            stalls_s = self._stream_weight(worker) * worker.streams * stall_s
        queue_s = max(worker.backlog_s, self._admission_wait_s(worker))
        return Prefill(queue_s + compute_s + stalls_s, worker, queue_s, compute_s, stall_s, alone_s)

    def _prefill_after_copy(self, worker: WorkerView, tokens: int) -> Prefill | None:
        source, loading_s = self._best_holder, 0.0
        if source in self._stored:
            lender = next((other for other in self._cluster.workers if other.id == source), worker._replace(id=source))
            loading_s = self._load_plan(lender).seconds
        plan = self._plan(source, worker, tokens, begins_s=loading_s, ready_s=loading_s, lossy=False)
        if not plan.link_s:
            return None
        return self._prefill_after(plan, worker, tokens)._replace(copy=PrefixCopy(source, tokens, plan, loading_s))

    def _prefill_after_load(self, worker: WorkerView) -> Prefill:
        stored = self._stored[worker.id]
        return self._prefill_after(self._load_plan(worker), worker, stored.tokens)._replace(load=stored)

    def _load_plan(self, worker: WorkerView) -> RestorePlan:
        stored, sizes, start = (
            self._stored[worker.id],
            self._cluster.sizes,
            self._demand.cached_tokens.get(worker.id, 0),
        )
        situation = RestoreInputs(
            start=start,
            tokens=stored.tokens - start,
            compute=worker.compute,
            kv_token_s=sizes.kv * stored.costs.byte_s,
            hidden_token_s=sizes.hidden * stored.costs.byte_s,
            processor_wait_s=worker.backlog_s,
            streams=worker.streams,
            receiving_share=stored.costs.receiving_share(),
        )
        return plan_restore(situation.as_stored(sizes.hidden_is_smaller), self._demand.restore_method)

    def _prefill_after(self, plan: RestorePlan, worker: WorkerView, tokens: int) -> Prefill:
        rest = self._prefill(worker, tokens)
        queue_s = max(rest.queue_s + plan.processor_s, plan.seconds)
        cost_s = rest.cost_s + queue_s - rest.queue_s + plan.cost_s - plan.seconds
        return rest._replace(cost_s=cost_s, queue_s=queue_s)

    def _remote(self, prefill: Prefill, decoder: WorkerView, decode_cost_s: float) -> Placement:
        if self._demand.output_tokens <= 1 and self._demand.route:
            return self._placed("remote", prefill, decoder, prefill.cost_s)
        # The decode worker's blocks are reserved before the prefill worker hears of the request.
        reserving_s = self._admission_wait_s(decoder)
        prefill = prefill._replace(cost_s=prefill.cost_s + reserving_s, queue_s=prefill.queue_s + reserving_s)
        ready_s = prefill.queue_s + prefill.compute_s
        plan = self._plan(
            prefill.worker.id, decoder, self._demand.prompt_tokens, prefill.queue_s, ready_s, self._demand.lossy
        )
        # The last piece cannot be hidden, and neither can passing the first token on.
        restore_s = plan.seconds - ready_s + self._cluster.link(prefill.worker.id, decoder.id).costs.message_s
        # Work that prefill hides still takes the link and the processor from whoever comes next.
        hidden_work_s = IDLE_PROCESSOR_WEIGHT * (plan.processor_s + plan.link_s)
        cost_s = prefill.cost_s + restore_s + plan.cost_s - plan.seconds + hidden_work_s + decode_cost_s
        return self._placed("remote", prefill, decoder, cost_s, plan, restore_s)

    def _stay(self, prefill: Prefill, elsewhere: tuple[float, WorkerView] | None) -> Placement:
        """A prefill worker is there for prompts, which will stall this stream and be slowed by it.

        So staying gets no credit for relieving the decode workers, and its decoding there is counted on top. But
        where a target keeps the stalls short and wastes little, its pool is as good as theirs once those are half full.
        """
        worker, elsewhere_s, wasted_s = prefill.worker, 0.0, 0.0
        if elsewhere:
            (elsewhere_s, decoder), gap_s = elsewhere, self._cluster.slos.tpot_s
            step_s = self._wasted_step_s(worker, decoder)
            weight = max(0.0, 1 - 2 * _fill(decoder)) if gap_s and step_s < SLIGHT_WASTE * gap_s else 1.0
            elsewhere_s, wasted_s = weight * elsewhere_s, weight * step_s * (self._demand.output_tokens - 1)
        cost_s = prefill.cost_s + elsewhere_s + wasted_s + self._decode_cost_s(worker)
        placed = self._placed("stay", prefill, worker, cost_s)
        # Taking more from later prompts than this one needs itself makes one of them miss in its place.
        return placed._replace(misses=placed.misses + (wasted_s > prefill.alone_s))

    def _wasted_step_s(self, worker: WorkerView, decoder: WorkerView) -> float:
        """The part of a pass over its weights that a prefill worker loses by keeping a chunk within a stream's target.

        That costs nothing where its link could not carry away what it would have computed in that time.
        """
        compute, tokens, gap_s = worker.compute, self._demand.prompt_tokens, self._cluster.slos.tpot_s
        sizes, link = self._cluster.sizes, self._cluster.link(worker.id, decoder.id)
        sending_s = (tokens * sizes.kv * link.costs.kv_share + sizes.snapshot) * link.costs.byte_s
        if sending_s >= compute.prefill_s(0, tokens):
            return 0.0
        chunk = chunk_within(gap_s, compute, worker.decoding + 1, worker.context_tokens + tokens, tokens // 2)
        return compute.step_s * (1 - chunk / compute.chunk_tokens)

    def _plan(
        self, source: str, receiver: WorkerView, end: int, begins_s: float, ready_s: float, lossy: bool
    ) -> RestorePlan:
        demand, sizes, link = self._demand, self._cluster.sizes, self._cluster.link(source, receiver.id)
        start = demand.cached_tokens.get(receiver.id, 0)
        byte_s = link.costs.byte_s * sizes.wire_ratio(lossy, link.costs, receiver.streams)
        situation = RestoreInputs(
            start=start,
            tokens=end - start,
            compute=receiver.compute,
            kv_token_s=sizes.kv * link.costs.kv_share * byte_s,
            hidden_token_s=sizes.hidden * byte_s,
            hidden_tokens=end - start if sizes.hidden_is_smaller or demand.restore_method == "hidden" else 0,
            link_wait_s=max(link.backlog_s, begins_s) + link.costs.message_s,
            processor_wait_s=max(receiver.backlog_s, ready_s if sizes.snapshot else begins_s),
            source_wait_s=ready_s,
            streams=receiver.decoding,  # earlier hand-offs will be streaming by the time that this one restores
            receiving_share=link.costs.receiving_share(),
            snapshot_s=sizes.snapshot * link.costs.byte_s,
        )
        return plan_restore(situation, demand.restore_method)

    def _decode_cost_s(self, worker: WorkerView) -> float:
        """The request's own steps, and what it adds to each step of the others."""
        compute, context = worker.compute, self._demand.prompt_tokens
        added_s = compute.stream_s + context * compute.context_s
        own_s = compute.decode_s(worker.decoding, worker.context_tokens) + added_s
        return self._stream_weight(worker) * (self._demand.output_tokens - 1) * (own_s + worker.decoding * added_s)

    def _stream_weight(self, worker: WorkerView) -> float:
        """Streams that are slowed hold their blocks for longer, which in a full pool delays first tokens too."""
        return max(self._least_stream_weight, _fill(worker) ** 3)

    def _admission_wait_s(self, worker: WorkerView) -> float:
        """Return the wait for a slot and blocks. Both come free as streams end.

        The worker says when the first will end. The others are taken to be about as long as this request.
        """
        lacking_tokens, lacking_slots = self._demand.prompt_tokens - worker.free_tokens, 1 - worker.free_slots
        if lacking_tokens <= 0 and lacking_slots <= 0:
            return 0.0
        must_end = max(lacking_tokens / max(_held_tokens(worker), 1), lacking_slots / max(worker.decoding, 1))
        step_s = worker.compute.decode_s(worker.decoding, worker.context_tokens)
        all_end_s = worker.backlog_s + self._demand.output_tokens * step_s
        return max(all_end_s * min(1.0, must_end), worker.first_end_steps * step_s)

    def _placed(
        self,
        route: Route,
        prefill: Prefill,
        decoder: WorkerView,
        cost_s: float,
        hand_off: RestorePlan | None = None,
        restore_s: float = 0.0,
    ) -> Placement:
        demand, targets, misses = self._demand, self._cluster.slos, 0
        if targets.ttft_s:
            misses += prefill.queue_s + prefill.compute_s > targets.ttft_s
        if targets.tpot_s and demand.output_tokens > 1:
            step_s = decoder.compute.decode_s(decoder.decoding + 1, decoder.context_tokens + demand.prompt_tokens)
            # Prompts and restores fill a worker's steps up to the target, so a stream that joins late never catches up.
            lags = hand_off and hand_off.link_s + hand_off.processor_s > prefill.alone_s
            if hand_off and lags and decoder.backlog_s + hand_off.processor_s > targets.tpot_s:
                step_s = max(step_s, targets.tpot_s)
            misses += step_s + restore_s / (demand.output_tokens - 1) > targets.tpot_s
        return Placement(misses, cost_s, route, prefill, decoder, hand_off, restore_s)
