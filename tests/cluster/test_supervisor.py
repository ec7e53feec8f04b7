"""How the supervisor divides a machine among its workers, and reports on their loads. Ray is a fake."""

import queue
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import ray

from kvrelay.cluster import supervisor, worker_group
from kvrelay.cluster.actor import WorkerActor
from kvrelay.cluster.nodes import NodeInfo
from kvrelay.errors import ModelError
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


def test_a_slow_load_shows_its_progress_and_then_its_error(monkeypatch):
    to_read, said = queue.Queue(), []

    def start_worker(*arguments):
        while done := to_read.get(timeout=60):
            arguments[-1](done, 10 << 30)
            to_read.task_done()
        raise ModelError("cannot read a shard")

    monkeypatch.setattr("kvrelay.worker.process.start_worker", start_worker)
    monkeypatch.setattr("kvrelay.cluster.actor.QUIET_LOAD_S", -1)
    monkeypatch.setattr("kvrelay.cluster.actor.REPORT_WAIT_S", 0)
    monkeypatch.setattr(supervisor, "LINE_EVERY_S", -1)
    monkeypatch.setattr(supervisor, "live_nodes", lambda: {"node": {"Resources": {"CPU": 4, "memory": 1 << 30}}})
    monkeypatch.setattr(ray, "get", lambda call, timeout: call())
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "node"))
    monkeypatch.setattr(ray, "get_gpu_ids", list)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    actor = WorkerActor("decode-0", {}, 0.0)
    calls = {name: SimpleNamespace(remote=partial(partial, getattr(actor, name))) for name in ("start", "report")}
    monkeypatch.setattr(worker_group.WorkerGroup, "_actor", lambda *_: SimpleNamespace(**calls))
    workers = supervisor.WorkerSupervisor(load_settings({"model": "m", "prefill": 0}), b"secret", {}, said.append)
    for _ in range(3):
        workers.reconcile()

    for done in (1 << 30, (1 << 30) + 1, 6 << 30):
        to_read.put(done)
        to_read.join()
        workers.reconcile()
    assert said == ["Reading weights: decode-0 10% of 10 GiB", "Reading weights: decode-0 60% of 10 GiB"]
    assert "is loading the model, at 60% of 10 GiB" in workers.roster().missing["decode-0"]

    to_read.put(None)
    monkeypatch.setattr("kvrelay.cluster.actor.REPORT_WAIT_S", 60)
    with pytest.raises(ModelError, match="cannot read a shard"):
        actor.report()
