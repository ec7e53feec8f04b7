import pytest

from kvrelay.cluster.cores import divide


@pytest.mark.parametrize(
    ("workers", "shares"),
    [(1, [(0, 2, 4, 6, 8)]), (2, [(0, 2, 4), (6, 8)]), (5, [(0,), (2,), (4,), (6,), (8,)]), (6, [()] * 6)],
)
def test_shares_are_disjoint_or_empty(workers, shares):
    assert divide([0, 2, 4, 6, 8], workers) == shares
