"""Ranks predictions. Every weight and every SLO check of the router is here."""

from typing import NamedTuple

from kvrelay.routing.prediction import Decode, Prediction, Prefill, Stay
from kvrelay.routing.restore import IDLE_PROCESSOR_WEIGHT
from kvrelay.routing.views import SLOs, WorkerView

TTFT_WEIGHT = 3
"""A delay to a first token also delays the prompts queued behind it, so under both SLOs it counts this many times."""
SLIGHT_LOSS = 0.15
"""A prefill worker that loses less than this share of its time to a stream decodes about as well as any other."""


class Score(NamedTuple):
    """Lower is better. Scores compare as tuples, so an SLO miss outweighs any cost."""

    slo_misses: int
    cost_s: float


class Scorer:
    def __init__(self, slos: SLOs, output_tokens: int) -> None:
        self._slos = slos
        self.min_stream_weight = 1.0
        """A delay to a stream counts at least this much, where a delay to a first token counts 1."""
        if slos.ttft_s and slos.tpot_s:
            # Each kind of delay counts as a share of the time that its own SLO allows.
            self.min_stream_weight = min(1.0, slos.ttft_s / (slos.tpot_s * output_tokens)) / TTFT_WEIGHT

    def score(self, prediction: Prediction) -> Score:
        slos, prefill = self._slos, prediction.prefill
        cost_s = self.prefill_cost_s(prefill)
        misses = 0
        if slos.ttft_s and prefill.ttft_s > slos.ttft_s:
            misses += 1
        if slos.tpot_s and prediction.tpot_s > slos.tpot_s:
            misses += 1
        if plan := prediction.hand_off:
            cost_s += prediction.restore_s + prediction.restore_delay_s + IDLE_PROCESSOR_WEIGHT * plan.processor_s
            # Even work that overlaps the prefill takes the link and the processor from the next request.
            cost_s += IDLE_PROCESSOR_WEIGHT * (plan.processor_s + plan.link_s)
        if stay := prediction.stay:
            # A prefill worker is there for prompts, so `stay` gets no credit for relieving the decode workers.
            weight = self._stay_weight(stay)
            cost_s += weight * (stay.lost_s + self.decode_cost_s(stay.alternative))
            if weight * stay.lost_s > prefill.alone_s:
                misses += 1  # later prompts lose more time than this one needs, so one of them misses in its place
        return Score(misses, cost_s + self.decode_cost_s(prediction.decode))

    def prefill_cost_s(self, prefill: Prefill) -> float:
        cost_s = prefill.ttft_s + prefill.restore_delay_s + IDLE_PROCESSOR_WEIGHT * prefill.restore_compute_s
        if prefill.delay_s:
            cost_s += self._stream_weight(prefill.worker) * prefill.delay_s
        return cost_s

    def decode_cost_s(self, decode: Decode) -> float:
        return self._stream_weight(decode.worker) * (decode.total_s + decode.delay_s)

    def _stream_weight(self, worker: WorkerView) -> float:
        """Slowed streams hold their blocks for longer, which in a full pool delays first tokens too."""
        least = self.min_stream_weight
        return max(least, worker.pool_fill**3) if least < 1 else least

    def _stay_weight(self, stay: Stay) -> float:
        """If a stream costs a prefill worker little, the penalty falls to 0 as the decode pool fills to half."""
        if self._slos.tpot_s and stay.lost_step_s < SLIGHT_LOSS * self._slos.tpot_s:
            return max(0.0, 1 - 2 * stay.alternative.worker.pool_fill)
        return 1.0
