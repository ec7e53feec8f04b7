"""A process never joins a segment that it has open. So here a child holds each segment that a load should find."""

import contextlib
import gc
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import torch

from kvrelay.kernels import shared_memory
from kvrelay.kernels.batch import Span
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.shared_weights import SharedWeights
from kvrelay.models.select import load_model
from tests.support import families

pytestmark = pytest.mark.skipif(not shared_memory.CAN_SHARE, reason="shared memory needs Linux")

HEAD, FIRST, SECOND = (torch.full((300, 10), value) for value in (1.0, 2.0, 3.0))


@pytest.fixture
def group():
    return secrets.token_hex(8)


def segments(group):
    """Return the inode and the committed bytes of each of the group's segments that this process has open."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if group in str(path.readlink()):
                found[int(path.name)] = (path.stat().st_ino, path.stat().st_blocks * 512)
    return found


@contextlib.contextmanager
def neighbour(group, load):
    """Run `load`, and leave its segments open in a child process alone. Yield their inodes and sizes."""
    loaded = load()
    held = segments(group)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=list(held)):
        del loaded
        gc.collect()
        assert not segments(group)
        yield set(held.values())


def load_tensors(group, *tensors):
    return list(map(SharedWeights(group).share, tensors))


@pytest.mark.parametrize(("family", "name"), [(None, "auto"), (None, "reference"), ("mamba", "reference")])
def test_a_second_worker_adds_no_memory_and_gets_the_same_logits(group, tiny_folder, tmp_path_factory, family, name):
    folder = families.saved(family, tmp_path_factory) if family else tiny_folder

    def load(shares=True):
        kernels = select_kernels("cpu", "float32", name)
        kernels.shared_weights = SharedWeights(group) if shares else None
        return load_model(folder, lambda _: kernels)

    def logits(model):
        pages = model.new_pool(1).layers + model.new_store(model.snapshot_states, 1).layers
        return model.forward([1, 2, 3], [Span([0], 0, 3, 0)], pages, [0])

    with neighbour(group, load) as held:
        model = load()
        assert len(held) == 1 and set(segments(group).values()) == held
    assert torch.equal(logits(model), logits(load(shares=False)))


def test_weights_that_differ_are_not_shared_and_overwrite_nothing(group):
    with neighbour(group, lambda: load_tensors(group, HEAD, FIRST)) as held:
        loaded = load_tensors(group, HEAD, SECOND)
        assert all(map(torch.equal, loaded, [HEAD, SECOND])) and len(segments(group)) == 2
        loaded[0].zero_()
        del loaded
        loaded = load_tensors(group, HEAD, FIRST)
        assert all(map(torch.equal, loaded, [HEAD, FIRST])) and set(segments(group).values()) == held


def test_each_version_has_a_segment_that_is_freed_with_it(group):
    weights, versions = SharedWeights(group), []
    for layer in (FIRST, SECOND):
        versions.append([weights.share(HEAD), weights.share(layer)])
        weights.end_load()
    assert len(segments(group)) == 2
    del versions[0]
    assert len(segments(group)) == 1


def test_a_version_with_the_same_head_does_not_keep_a_neighbours_older_one(group, tmp_path):
    def load(content):
        (tmp_path / "model.safetensors").write_bytes(content)
        weights = SharedWeights(group)
        weights.begin_load(tmp_path)
        return weights.share(HEAD)

    with neighbour(group, lambda: load(b"older")) as held:
        head = load(b"newer")
        assert torch.equal(head, HEAD) and held.isdisjoint(segments(group).values())


def test_a_neighbour_that_froze_with_the_lock_does_not_stop_a_load(group, monkeypatch, caplog):
    monkeypatch.setattr(shared_memory, "LOCK_WAIT_S", 0.01)
    weights = SharedWeights(group)
    head = weights.share(HEAD)
    [descriptor] = segments(group)
    name = os.readlink(f"/proc/self/fd/{descriptor}").removeprefix("/memfd:").split()[0]  # noqa: PTH115
    with shared_memory.host_lock(name):
        assert weights.share(FIRST) is FIRST and weights.share(SECOND) is SECOND
    assert torch.equal(head, HEAD) and caplog.text.count("keeps its own copy") == 1
