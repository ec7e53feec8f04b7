import pytest

from kvrelay.errors import UnavailableError
from kvrelay.scheduler.routes import WorkerLoad, place

PREFILL = [WorkerLoad("p0", "prefill", 1, 900), WorkerLoad("p1", "prefill", 3, 60)]
DECODE = [WorkerLoad("d0", "decode", 2, 10), WorkerLoad("d1", "decode", 1, 500)]


@pytest.mark.parametrize(
    ("wanted", "workers", "expected"),
    [
        (None, PREFILL + DECODE, ("remote", "p1", "d1")),
        ("local", PREFILL + DECODE, ("local", "d1", "d1")),
        ("stay", PREFILL + DECODE, ("stay", "p1", "p1")),
        (None, DECODE, ("local", "d1", "d1")),
        (None, PREFILL, ("stay", "p1", "p1")),
    ],
)
def test_prefill_load_is_tokens_and_decode_load_is_requests(wanted, workers, expected):
    placement = place(wanted, workers)
    assert (placement.route, placement.prefill, placement.decode) == expected


@pytest.mark.parametrize(
    ("wanted", "workers", "missing"),
    [("remote", DECODE, "prefill"), ("remote", PREFILL, "decode"), ("local", PREFILL, "decode"), (None, [], "decode")],
)
def test_a_route_without_its_worker_names_the_role(wanted, workers, missing):
    with pytest.raises(UnavailableError, match=f"needs a {missing} worker"):
        place(wanted, workers)
