"""Which workers a cluster's GPUs get, and which GPUs each rank sees. Ray and the GPUs are fakes."""

import os
from unittest.mock import Mock

import pytest
import ray
import torch

from kvrelay.cluster import worker_group
from kvrelay.cluster.actor import WorkerActor
from kvrelay.cluster.layout import with_default_workers
from kvrelay.cluster.nodes import NodeInfo
from kvrelay.settings import Settings, load_settings
from kvrelay.worker.resources import ResourceShare


@pytest.mark.parametrize(
    ("gpus", "cuda_build", "flags", "prefill"),
    [
        (1, True, {}, 0),
        (1, True, {"ray_address": "auto"}, 1),
        (1, True, {"prefill_tp": 2}, 1),
        (1, True, {"link_limit": "1Gbit"}, 1),
        (1, False, {}, 1),
        (0, True, {}, 1),
        (2, True, {}, 1),
        (1, True, {"prefill": 1}, 1),
        (1, True, {"decode": 1}, 1),
        (1, True, {"device": "cpu"}, 1),
        (1, True, {"ray_address": "auto", "by_role": True}, 1),
    ],
)
def test_a_single_gpu_gets_one_colocated_worker_by_default(monkeypatch, gpus, cuda_build, flags, prefill):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8.0} | ({"GPU": float(gpus)} if gpus else {}))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda_build)
    settings = with_default_workers(load_settings({"model": "m", **flags}))
    assert (settings.prefill, settings.decode) == (prefill, 1)


def test_a_count_from_a_variable_or_a_file_is_kept_on_a_single_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": 1.0})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    flags = {"model": "m"}
    (tmp_path / "serve.yaml").write_text("prefill: 1")
    assert with_default_workers(load_settings(flags, tmp_path / "serve.yaml")).prefill == 1
    monkeypatch.setenv("KVRELAY_PREFILL", "1")
    assert with_default_workers(load_settings(flags)).prefill == 1


def test_a_rank_sees_its_own_gpu_first_and_then_its_workers_others_on_that_node(monkeypatch):
    placed = [("a", "5"), ("a", "2"), ("b", "0"), ("a", "7")]
    seen = []

    def start(*_):
        seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return Mock() if len(seen) == 1 else (Mock(), Mock())

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("signal.signal", Mock())
    monkeypatch.setattr("kvrelay.worker.process.start_worker", start)
    monkeypatch.setattr("kvrelay.worker.process.start_follower", start)
    monkeypatch.setattr(ray, "util", Mock())
    monkeypatch.setattr(ray, "remote", remote := Mock())
    monkeypatch.setattr(worker_group, "PlacementGroupSchedulingStrategy", Mock())
    group = worker_group.WorkerGroup("decode-0", "decode", Settings(model="m", decode_tp=4), {}, 1.0)
    _, environment, _ = remote().options().remote.call_args.args
    assert environment["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"

    for monitor, (node, gpu) in zip(group.monitors, placed, strict=True):
        actor = object.__new__(WorkerActor)
        actor._name = monitor.name
        actor._node_info = monitor.report = NodeInfo(node, [0], 1.0, True, gpu_id=gpu)
        monitor.submit = lambda method, *arguments, actor=actor: getattr(actor, method)(*arguments)
    for monitor in group.monitors:
        group.start(monitor, ResourceShare("cuda", (), 1, 1.0), b"", None)
    assert seen == ["5,2,7", "2,5,7", "0", "7,5,2"]
