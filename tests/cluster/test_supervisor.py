"""How the supervisor divides a machine among the workers that it starts. Ray is a fake."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray

from kvrelay.cluster import supervisor, worker_group
from kvrelay.cluster.nodes import NodeInfo
from kvrelay.settings import load_settings

PLACED = NodeInfo("node", [0, 1, 2, 3], 0.0, False, processors=4)


class FakeActor:
    """A call's handle is the actor itself, and its result is the actor's state at that time."""

    def __init__(self):
        self.state = PLACED
        self.report = SimpleNamespace(remote=lambda: self)
        self.start = SimpleNamespace(remote=self._start)

    def _start(self, role, settings, share, *_):
        self.state = replace(self.state, share=share)
        return self

    def result(self, timeout):
        if isinstance(self.state, Exception):
            raise self.state
        return self.state


@pytest.mark.parametrize("order", [("prefill-0", "decode-0"), ("decode-0", "prefill-0")])
def test_workers_that_die_together_get_their_shares_back_whichever_returns_first(monkeypatch, order):
    actors = {name: FakeActor() for name in order}
    monkeypatch.setattr(ray, "get", FakeActor.result)
    monkeypatch.setattr(worker_group.WorkerGroup, "_actor", lambda _, name, rank: actors[name])
    monkeypatch.setattr(supervisor, "live_nodes", lambda: {"node": {"Resources": {"CPU": 4, "memory": 1 << 30}}})
    workers = supervisor.WorkerSupervisor(load_settings({"model": "m"}), b"secret", {})

    def settle():
        for _ in range(3):
            workers.reconcile()

    settle()
    shares = {name: actor.state.share for name, actor in actors.items()}
    assert (shares["prefill-0"].cores, shares["decode-0"].cores) == ((0, 1), (2, 3))

    for actor in actors.values():
        actor.state = ray.exceptions.RayActorError()
    settle()
    for name in order:
        actors[name].state = PLACED
        settle()
        assert actors[name].state.share == shares[name]
