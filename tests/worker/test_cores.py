import pytest

from kvrelay.cluster.nodes import NodeInfo, assign_resources
from kvrelay.worker.cores import split_cores


@pytest.mark.parametrize(
    ("workers", "shares"),
    [(1, [(0, 2, 4, 6, 8)]), (2, [(0, 2, 4), (6, 8)]), (5, [(0,), (2,), (4,), (6,), (8,)]), (6, [()] * 6)],
)
def test_shares_are_disjoint_or_empty(workers, shares):
    assert split_cores([0, 2, 4, 6, 8], workers) == shares


@pytest.mark.parametrize(("cpus", "cores", "threads"), [(16, (0, 1, 2, 3), 4), (8, (), 4), (4, (), 2), (0.5, (), 1)])
def test_ranks_under_a_quota_divide_it_and_are_not_pinned(cpus, cores, threads):
    site = NodeInfo("node", list(range(8)), 0.0, False, processors=16)
    share = assign_resources(site, {"CPU": cpus, "memory": 1 << 30}, [site], "cpu")
    assert (share.cores, share.threads) == (cores, threads)
