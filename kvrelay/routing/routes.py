"""Chooses a request's route and workers: shortlist the candidates, predict each, and rank them by one score."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from kvrelay.errors import UnavailableError
from kvrelay.results import Route
from kvrelay.routing.candidates import Shortlist
from kvrelay.routing.prediction import Predictor, Prefill
from kvrelay.routing.restore import RestorePlan
from kvrelay.routing.score import Score, Scorer
from kvrelay.routing.views import ClusterView, RoutingRequest, SLOs, WorkerView


class Placement(NamedTuple):
    """A route and its workers, with the parts of the prediction that a gateway acts on."""

    score: Score
    route: Route
    prefill: Prefill
    decode: WorkerView
    hand_off: RestorePlan | None
    restore_s: float


def place(request: RoutingRequest, cluster: ClusterView) -> list[Placement]:
    """Return the best placement on each route that is open to the request, best first."""
    predictor = Predictor(request, cluster)
    scorer = Scorer(cluster.slos, request.output_tokens)
    best: dict[Route, Placement] = {}
    for candidate in Shortlist(request, cluster, predictor, scorer).candidates():
        prediction = predictor.predict(candidate)
        score = scorer.score(prediction)
        route = candidate.route
        if route not in best or score < best[route].score:
            best[route] = Placement(
                score, route, prediction.prefill, prediction.decode.worker, prediction.hand_off, prediction.restore_s
            )
    if not best:
        has_prefill = any(worker.role == "prefill" for worker in cluster.workers)
        missing = "decode" if has_prefill or request.route in (None, "local") else "prefill"
        raise UnavailableError(f"the request needs a {missing} worker, and none is running")
    # The sort is stable, so a tie goes to `local`, and then to `remote`.
    return sorted(best.values(), key=attrgetter("score"))


def cannot_meet_ttft_slo(placements: Sequence[Placement], slos: SLOs) -> bool:
    """Return whether the prompt would miss the SLO even on an idle worker, and so should let later prompts go first."""
    return slos.ttft_s is not None and all(placement.prefill.alone_s > slos.ttft_s for placement in placements)
