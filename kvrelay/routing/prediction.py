"""Predicts what a candidate would take, in seconds: its TTFT, its TPOT and the delay to other requests.

Nothing here is weighted, so each figure can be checked against a measurement. The weights are in score.py.
"""

from math import ceil
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.segments import compaction_work
from kvrelay.results import Codec, Route
from kvrelay.routing.chunks import chunk_within
from kvrelay.routing.pipeline import Pipeline, plan_pipeline
from kvrelay.routing.restore import RestoreInputs, RestorePlan, plan_restore
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, TierHit, WorkerView

COPY_RESERVE_TIMEOUT_S = 1.0


class PrefixCopy(NamedTuple):
    """A cached prefix that a worker copies from another before it prefills the rest of the prompt."""

    source: str
    tokens: int
    plan: RestorePlan
    loading_s: float = 0.0
    """The source spends this part of the plan's time loading the prefix from a lower tier."""
    progressive: bool = False
    """Whether the request starts on the prefix's coarse form."""

    @property
    def reserve_timeout_s(self) -> float:
        """Both workers must reserve blocks within this time, since each holds its own while it waits for the other."""
        return COPY_RESERVE_TIMEOUT_S + 2 * self.loading_s


class Prefill(NamedTuple):
    """The prediction for a request on one worker, up to its first token."""

    worker: WorkerView
    queue_s: float
    compute_s: float
    alone_s: float
    """The prefill would take this long if the worker had no streams."""
    delay_s: float
    """The worker's streams are stalled for this long in total."""
    restore_compute_s: float = 0.0
    """The worker computes for this long to restore a prefix from a lower tier or from another worker.

    In a pipeline, this is what the other stages compute.
    """
    restore_delay_s: float = 0.0
    """That computing stalls the worker's streams for this long in total."""
    copy: PrefixCopy | None = None
    tier_hit: TierHit | None = None
    pipeline: Pipeline | None = None

    @property
    def ttft_s(self) -> float:
        return self.queue_s + self.compute_s


class Decode(NamedTuple):
    """The prediction for a request's decode steps on one worker."""

    worker: WorkerView
    step_s: float
    total_s: float
    delay_s: float
    """The request lengthens every step, which delays the worker's other streams by this much in total."""


class Candidate(NamedTuple):
    route: Route
    prefill: Prefill
    decode: Decode
    alternative: Decode | None = None
    """On the route `stay`, this is the best decode worker with a free slot, if there is one."""


class Stay(NamedTuple):
    """The prediction of what later prompts lose when a request decodes on a prefill worker."""

    lost_step_s: float
    """A TPOT SLO makes their chunks smaller, which wastes this much of each step."""
    lost_s: float
    alternative: Decode


class Prediction(NamedTuple):
    prefill: Prefill
    """This holds the TTFT."""
    decode: Decode
    tpot_s: float
    """The mean includes `restore_s`. It is 0 for an answer of one token."""
    hand_off: RestorePlan | None = None
    restore_s: float = 0.0
    """After its first token, the request waits this long for the hand-off to finish."""
    restore_delay_s: float = 0.0
    """The hand-off's computing stalls the decode worker's streams for this long in total."""
    stay: Stay | None = None


class Predictor:
    """Makes the predictions for one request on one view of the cluster."""

    def __init__(self, request: RoutingRequest, cluster: ClusterView) -> None:
        self._request = request
        self._cluster = cluster
        self._decode_steps = request.output_tokens - 1

    def predict(self, candidate: Candidate) -> Prediction:
        route, prefill, decode, alternative = candidate
        # An answer of one token needs no hand-off. One is still priced unless the caller forced the route, so
        # that the router sends such a request by `stay`, which reserves nothing on a decode worker.
        if route == "remote" and (self._decode_steps > 0 or not self._request.route):
            return self._with_hand_off(prefill, decode)
        stay = self._stay(prefill.worker, alternative) if alternative else None
        return Prediction(prefill, decode, self._tpot_s(decode.step_s, 0.0), stay=stay)

    def decode(self, worker: WorkerView) -> Decode:
        compute, tokens, steps = worker.compute, self._request.prompt_tokens, self._decode_steps
        step_s = compute.decode_s(worker.decoding + 1, worker.attended_tokens + compute.sparsity.context(tokens))
        added_s = step_s - compute.decode_s(worker.decoding, worker.attended_tokens)
        return Decode(worker, step_s, steps * step_s, steps * worker.decoding * added_s)

    def prefill(self, worker: WorkerView, start: int) -> Prefill:
        """Predict a chunked prefill on a worker whose pool holds the first `start` tokens."""
        end, compute = self._request.prompt_tokens, worker.compute
        queue_s = max(worker.backlog_s, self.admission_wait_s(worker))
        alone_s = compute.prefill_s(start, end)
        if segments := self._request.segments:
            alone_s += compute.compaction_s(segments, start, end)
            end += compaction_work(segments, start)  # The work is cut into chunks as a prompt's tokens are.
        if not worker.streams:
            return Prefill(worker, queue_s, alone_s, alone_s, 0.0)
        tokens, streams, attended = end - start, worker.streams, worker.attended_tokens
        chunk = chunk_within(self._cluster.slos.tpot_s, compute, streams, attended, (start + end) // 2)
        steps = ceil(tokens / chunk)
        # Each chunk joins a decode step, so of the weights it adds only the experts that the streams do not touch.
        experts_s = compute.passes_s(tokens, chunk, streams) - steps * compute.pass_s(streams)
        stall_s = alone_s - compute.passes_s(tokens, compute.chunk_tokens) + experts_s
        compute_s = stall_s + steps * compute.decode_s(streams, attended)
        return Prefill(worker, queue_s, compute_s, alone_s, streams * stall_s)

    def prefill_after_load(self, worker: WorkerView, hit: TierHit) -> Prefill:
        """Predict a prefill that first loads a prefix from one of the worker's lower tiers."""
        return self._prefill_after(self._load_plan(worker, hit), worker, hit.tokens, worker.streams, tier_hit=hit)

    def prefill_after_copy(
        self, worker: WorkerView, source: str, tokens: int, hit: TierHit | None, decodes: bool
    ) -> Prefill | None:
        """Predict a prefill that first copies a prefix, or return None if recomputing all of that is better.

        `hit` is given if the source must first load the prefix from a lower tier.
        Only a worker that `decodes` the request copies progressively, because no residual could correct a hand-off
        of what it computes on the coarse form.
        """
        loading_s = 0.0
        if hit:
            # A source that takes no requests has no view, so it is assumed to be like the receiver.
            view = next((other for other in self._cluster.workers if other.id == source), None)
            loading_s = self._load_plan(view or worker._replace(id=source), hit).seconds
        link = self._cluster.link(source, worker.id)
        plan = self._transfer_plan(link, worker, tokens, begins_s=loading_s, ready_s=loading_s, codec="exact")
        copy = PrefixCopy(source, tokens, plan, loading_s)
        if decodes and self._request.codec == "progressive":
            coarse = self._transfer_plan(link, worker, tokens, loading_s, loading_s, "progressive")
            # The rest of the prompt is computed on the coarse form, and again once the residual has arrived.
            repeated_s = self.prefill(worker, tokens).alone_s
            if coarse.seconds + repeated_s < plan.seconds:
                plan = coarse._replace(processor_s=coarse.processor_s + repeated_s)
                copy = PrefixCopy(source, tokens, coarse, loading_s, progressive=True)
        return self._prefill_after(plan, worker, tokens, worker.decoding, copy=copy) if plan.link_s else None

    def prefill_in_stages(self, helpers: list[WorkerView], alone: Prefill) -> Prefill | None:
        """Predict `alone` with its first layers on idle helpers, or return None if it has too few layers."""
        worker = alone.worker
        cached, tokens = self._request.cached_tokens, (self._request.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        start = cached.get(worker.id, 0)
        alone_s = [helper.compute.prefill_s(cached.get(helper.id, 0), tokens) for helper in helpers]
        pipeline = plan_pipeline([*helpers, worker], [*alone_s, alone.compute_s], start, tokens, self._cluster)
        if pipeline is None:
            return None
        *earlier, own = pipeline.stages
        seconds = pipeline.seconds + self.prefill(worker, tokens).compute_s
        delay_s = alone.delay_s * len(own.layers) / self._cluster.sizes.layers
        helpers_s = sum(stage.compute_s for stage in earlier)
        return Prefill(
            worker, alone.queue_s, seconds, min(seconds, alone.alone_s), delay_s, helpers_s, pipeline=pipeline
        )

    def rough_restore_s(self, prefill: Prefill, receiver: WorkerView) -> float:
        """Estimate a hand-off's `restore_s` without a plan, as if all that the receiver lacks were sent as KV cache."""
        link = self._cluster.link(prefill.worker.id, receiver.id)
        start, end = self._request.cached_tokens.get(receiver.id, 0), self._request.prompt_tokens
        sending_s = self._cluster.sizes.state_bytes(start, end) * link.costs.kv_share * link.costs.byte_s
        arrived_s = max(link.backlog_s, prefill.queue_s) + sending_s
        return max(0.0, arrived_s - prefill.queue_s - prefill.compute_s)

    def admission_wait_s(self, worker: WorkerView) -> float:
        """Return the wait for a slot and blocks, which come free as streams end.

        The worker reports when its first stream will end. The others are assumed to be as long as this request.
        """
        missing_tokens = self._request.prompt_tokens - worker.free_tokens
        missing_slots = 1 - worker.free_slots
        if missing_tokens <= 0 and missing_slots <= 0:
            return 0.0
        share_to_end = max(missing_tokens / max(worker.held_tokens, 1), missing_slots / max(worker.decoding, 1))
        step_s = worker.compute.decode_s(worker.decoding, worker.attended_tokens)
        all_end_s = worker.backlog_s + self._request.output_tokens * step_s
        return max(all_end_s * min(1.0, share_to_end), worker.first_end_steps * step_s)

    def _with_hand_off(self, prefill: Prefill, decode: Decode) -> Prediction:
        request, receiver = self._request, decode.worker
        # The decode worker reserves its blocks before the prefill worker is sent the request.
        if reserving_s := self.admission_wait_s(receiver):
            prefill = prefill._replace(queue_s=prefill.queue_s + reserving_s)
        link, ttft_s = self._cluster.link(prefill.worker.id, receiver.id), prefill.ttft_s
        begins_s = ttft_s if prefill.pipeline else prefill.queue_s  # A job is offered only once its pipeline has ended.
        plan = self._transfer_plan(
            link, receiver, request.prompt_tokens, begins_s, ttft_s, request.codec, not prefill.pipeline
        )
        # The transfer overlaps the prefill, except for its last payload and the message with the first token.
        restore_s = plan.seconds - ttft_s + link.costs.message_s
        step_s, tpot_slo_s = decode.step_s, self._cluster.slos.tpot_s
        outlasts_prefill = plan.link_s + plan.processor_s > prefill.alone_s
        if tpot_slo_s and outlasts_prefill and receiver.backlog_s + plan.processor_s > tpot_slo_s:
            # Prompts and restores fill the receiver's steps up to the SLO, so a stream that is late never catches up.
            step_s = max(step_s, tpot_slo_s)
        delay_s = receiver.decoding * plan.processor_s
        return Prediction(prefill, decode, self._tpot_s(step_s, restore_s), plan, restore_s, delay_s)

    def _tpot_s(self, step_s: float, restore_s: float) -> float:
        return step_s + restore_s / self._decode_steps if self._decode_steps > 0 else 0.0

    def _stay(self, worker: WorkerView, alternative: Decode) -> Stay:
        compute, tokens, sizes = worker.compute, self._request.prompt_tokens, self._cluster.sizes
        link = self._cluster.link(worker.id, alternative.worker.id).costs
        sending_s = sizes.state_bytes(0, tokens) * link.kv_share * link.byte_s
        if sending_s >= compute.prefill_s(0, tokens):
            return Stay(0.0, 0.0, alternative)  # the link limits this worker's throughput, so slower prefills are free
        tpot_slo_s = self._cluster.slos.tpot_s
        attended = worker.attended_tokens + compute.sparsity.context(tokens)
        chunk = chunk_within(tpot_slo_s, compute, worker.decoding + 1, attended, tokens // 2)
        lost_step_s = compute.pass_s(chunk) - compute.pass_s(compute.chunk_tokens) * chunk / compute.chunk_tokens
        return Stay(lost_step_s, lost_step_s * self._decode_steps, alternative)

    def _prefill_after(
        self,
        plan: RestorePlan,
        worker: WorkerView,
        start: int,
        streams: int,
        copy: PrefixCopy | None = None,
        tier_hit: TierHit | None = None,
    ) -> Prefill:
        rest = self.prefill(worker, start)
        queue_s = max(rest.queue_s + plan.processor_s, plan.seconds)
        restore_delay_s = streams * plan.processor_s
        return Prefill(
            worker,
            queue_s,
            rest.compute_s,
            rest.alone_s,
            rest.delay_s,
            plan.processor_s,
            restore_delay_s,
            copy,
            tier_hit,
        )

    def _load_plan(self, worker: WorkerView, hit: TierHit) -> RestorePlan:
        sizes, start = self._cluster.sizes, self._request.cached_tokens.get(worker.id, 0)
        segments = self._request.segments
        inputs = RestoreInputs(
            start=start,
            tokens=hit.tokens - start,
            compute=worker.compute,
            kv_token_s=sizes.kv_bytes(start, hit.tokens) / max(hit.tokens - start, 1) * hit.costs.byte_s,
            hidden_token_s=sizes.hidden * hit.costs.byte_s,
            processor_wait_s=worker.backlog_s,
            streams=worker.streams,
            receiving_share=hit.costs.receiving_share(),
            snapshot_s=sizes.snapshot_bytes(hit.tokens) * hit.costs.byte_s,
            compaction_s=worker.compute.compaction_s(segments, start, hit.tokens),
        )
        hidden_share = 1.0 if sizes.tiers_store_hidden(hit.tokens) and not segments else 0.0
        return plan_restore(inputs.as_stored(hidden_share), self._request.restore_method)

    def _transfer_plan(
        self,
        link: LinkView,
        receiver: WorkerView,
        end: int,
        begins_s: float,
        ready_s: float,
        codec: Codec,
        keeps_hidden: bool = True,
    ) -> RestorePlan:
        """Plan a restore up to `end`. Its source can start sending at `begins_s` and has it all at `ready_s`."""
        request, sizes = self._request, self._cluster.sizes
        start = request.cached_tokens.get(receiver.id, 0)
        compaction_s = receiver.compute.compaction_s(request.segments, start, end)
        has_hidden = (
            keeps_hidden and not request.segments and (sizes.hidden_is_smaller or request.restore_method == "hidden")
        )
        kv_byte_s = link.costs.byte_s * sizes.encoding("kv", codec, link.costs, receiver.streams)[1]
        hidden_byte_s = link.costs.byte_s * sizes.encoding("hidden", codec, link.costs, receiver.streams)[1]
        inputs = RestoreInputs(
            start=start,
            tokens=end - start,
            compute=receiver.compute,
            kv_token_s=sizes.kv_bytes(start, end) / max(end - start, 1) * link.costs.kv_share * kv_byte_s,
            hidden_token_s=sizes.hidden * hidden_byte_s,
            hidden_tokens=end - start if has_hidden else 0,
            link_wait_s=max(link.backlog_s, begins_s) + link.costs.message_s,
            processor_wait_s=max(receiver.backlog_s, ready_s if sizes.snapshot or compaction_s else begins_s),
            source_wait_s=ready_s,
            streams=receiver.decoding,  # earlier hand-offs will be streaming by the time that this one restores
            receiving_share=link.costs.receiving_share(),
            snapshot_s=sizes.snapshot_bytes(end) * link.costs.byte_s,
            compaction_s=compaction_s,
        )
        return plan_restore(inputs, request.restore_method)
