import pytest

from kvrelay.worker.cores import split_cores


@pytest.mark.parametrize(
    ("workers", "groups"),
    [(1, [(0, 2, 4, 6, 8)]), (2, [(0, 2, 4), (6, 8)]), (5, [(0,), (2,), (4,), (6,), (8,)]), (6, [()] * 6)],
)
def test_core_groups_are_disjoint_or_empty(workers, groups):
    assert split_cores([0, 2, 4, 6, 8], workers) == groups
