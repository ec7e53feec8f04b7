"""Chooses a request's route and workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.errors import UnavailableError
from kvrelay.results import Role, Route


@dataclass(frozen=True)
class WorkerLoad:
    id: str
    role: Role
    requests: int
    prompt_tokens: int


@dataclass(frozen=True)
class Placement:
    """`prefill` computes the prompt and `decode` goes on from it. They differ only on the remote route."""

    route: Route
    prefill: str
    decode: str
    reason: str


def place(wanted: Route | None, workers: Sequence[WorkerLoad]) -> Placement:
    """The least loaded of the live `workers`, on the wanted route or else the remote one where there is one."""
    prefill = min((w for w in workers if w.role == "prefill"), key=lambda w: w.prompt_tokens, default=None)
    decode = min((w for w in workers if w.role == "decode"), key=lambda w: w.requests, default=None)
    if wanted:
        route, reason = wanted, f"the request asked for the {wanted} route"
    elif prefill and decode:
        route, reason = "remote", f"{prefill.id} and {decode.id} are the least loaded workers of their roles"
    elif prefill:
        route, reason = "stay", "there is no decode worker"
    else:
        route, reason = "local", "there is no prefill worker"

    first = decode if route == "local" else prefill
    second = prefill if route == "stay" else decode
    if first is None or second is None:
        missing = "prefill" if prefill is None and route != "local" else "decode"
        raise UnavailableError(f"the {route} route needs a {missing} worker, and none is running")
    return Placement(route, first.id, second.id, reason)
