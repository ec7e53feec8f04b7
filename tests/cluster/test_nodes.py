import pytest

from kvrelay.cluster.nodes import NodeInfo, assign_resources


@pytest.mark.parametrize(("cpus", "cores", "threads"), [(16, (0, 1, 2, 3), 4), (8, (), 4), (4, (), 2), (0.5, (), 1)])
def test_ranks_under_a_quota_divide_it_and_are_not_pinned(cpus, cores, threads):
    node_info = NodeInfo("node", list(range(8)), 0.0, False, processors=16)
    share = assign_resources(node_info, {"CPU": cpus, "memory": 1 << 30}, [node_info], "cpu")
    assert (share.pinned_cores, share.threads) == (cores, threads)
