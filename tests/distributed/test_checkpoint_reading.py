"""What a worker's ranks read of a checkpoint, and what they say of a damaged one."""

import hashlib
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.errors import ModelError, SetupError
from kvrelay.kernels.select import select_kernels
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import weight_files
from kvrelay.models.options import ModelOptions
from kvrelay.models.reading import Reading, copy_id
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.settings import Settings
from kvrelay.worker.loading import load_engine
from kvrelay.worker.resources import ResourceShare
from tests.support import tiny
from tests.support.clusters import local_cluster

WIDE = {"hidden_size": 32, "intermediate_size": 2048, "num_hidden_layers": 2, "num_key_value_heads": 4}
"""A rank's part of a row of the down projection is at least a page from the next, as in a real model."""
MODELS = {
    "dense": ("llama", WIDE),
    "experts": ("mixtral", WIDE | {"num_local_experts": 4}),
    "stacked experts": ("gpt_oss", WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.save(tiny.random_model(family, **changes), tmp_path_factory.mktemp(family))
        for name, (family, changes) in MODELS.items()
    }


@pytest.fixture
def own_copy(folders, tmp_path):
    return shutil.copytree(folders["dense"], tmp_path / "copy")


@pytest.fixture
def reads(monkeypatch):
    """Return a list that gets the size of each read of a tensor's bytes."""
    sizes, preadv = [], os.preadv

    def counted(*arguments):
        sizes.append(size := preadv(*arguments))
        return size

    monkeypatch.setattr(os, "preadv", counted)
    return sizes


@pytest.fixture
def keeps_hashes(monkeypatch):
    monkeypatch.setattr("kvrelay.models.digests.SMALLEST_KEPT_BYTES", 0)
    monkeypatch.setattr("kvrelay.models.digests.SETTLED_S", -1)


def weights_file(folder):
    return folder / "model.safetensors"


def load(folder, reading, ranks=None, **options):
    kernels = select_kernels("cpu", "float32", "reference")
    return Decoder(folder, kernels, ModelOptions(**options), ranks=ranks, reading=reading)


def expected_hash(folder):
    """Disk caches hold this hash in their keys, so its definition must never change."""
    tensors = {name.removeprefix("model."): tensor for name, tensor in load_file(weights_file(folder)).items()}
    named = [name.encode() + hashlib.sha256(tensors[name].numpy().tobytes()).digest() for name in sorted(tensors)]
    return hashlib.sha256(b"".join(named)).hexdigest()


@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [("dense", False), ("experts", False), ("experts", True), ("stacked experts", False), ("stacked experts", True)],
)
def test_each_rank_reads_only_its_share(folders, reads, name, expert_parallel):
    folder = folders[name]
    already_hashed = Reading(known_versions={copy_id(weight_files(folder)): "known"})
    for rank in range(4):
        reads.clear()
        load(folder, already_hashed, TensorParallelGroup(rank, 4), enable_expert_parallel=expert_parallel)
        assert sum(reads) / weights_file(folder).stat().st_size == pytest.approx(1 / 4, abs=0.02)


async def test_ranks_hash_each_tensor_once_between_them_and_not_at_all_on_a_later_start(
    folders, reads, keeps_hashes, tmp_path
):
    folder = folders["dense"]
    for passes in (2, 1):
        async with local_cluster(folder, prefill=0, decode=0, decode_tp=4, state_dir=tmp_path) as cluster:
            reads.clear()
            worker = await cluster.start("decode-0")
        assert sum(reads) / weights_file(folder).stat().st_size == pytest.approx(passes, abs=0.05)
        assert worker.engine.model.fingerprint.weights == expected_hash(folder)


def test_kept_hashes_are_not_used_once_they_or_the_checkpoint_have_changed(own_copy, keeps_hashes, tmp_path):
    reading = Reading(digest_folder=tmp_path / "digests")
    before = load(own_copy, reading).fingerprint.weights
    [kept] = reading.digest_folder.iterdir()
    kept.write_bytes(kept.read_bytes()[:-5])
    assert load(own_copy, reading).fingerprint.weights == before

    status = weights_file(own_copy).stat()
    with weights_file(own_copy).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(torch.ones(1).numpy().tobytes())
    os.utime(weights_file(own_copy), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(own_copy, reading).fingerprint.weights == expected_hash(own_copy) != before


def test_a_load_reports_its_way_through_the_checkpoint(folders):
    reports, share = [], ResourceShare("cpu", (), 64 << 30, 0.0)
    settings = Settings(model=str(folders["dense"]), pool_tokens=64)
    load_engine("decode-0", settings, share, on_progress=lambda *report: reports.append(report))
    sizes = [tensor.nbytes for tensor in load_file(weights_file(folders["dense"])).values()]
    done, totals = zip(*reports, strict=True)
    assert set(totals) == {sum(sizes)}
    assert list(done) == sorted(set(done)) and len(done) == len(sizes)
    assert done[0] == 0 and done[-1] >= sum(sizes) - max(sizes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: os.truncate(file, 10_000), r"cannot read .*model\.safetensors: the file has become shorter"),
        (lambda file: file.unlink(), r"cannot read .*model\.safetensors.*No such file"),
        (lambda file: os.utime(file, (0, 0)), "changed while it was read"),
    ],
    ids=["truncated", "deleted", "rewritten"],
)
def test_a_file_that_changes_during_the_load_is_named(own_copy, change, message):
    def on_progress(done, total):
        if done > total // 2 and weights_file(own_copy).exists():
            change(weights_file(own_copy))

    with pytest.raises(ModelError, match=message):
        load(own_copy, Reading(on_progress=on_progress))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(weights_file(folder), 10_000), r"cannot read .*copy/model\.safetensors"),
        (lambda folder: tiny.edit_config(folder, intermediate_size=64), r"has shape \(2048, 32\), but config\.json"),
    ],
    ids=["truncated", "another config"],
)
@pytest.mark.parametrize("rank", [0, 1])
async def test_one_ranks_damaged_copy_stops_the_worker_with_the_cause(
    folders, own_copy, monkeypatch, rank, damage, message
):
    """The other rank is by then waiting for this one's hashes."""
    damage(own_copy)
    by_rank = [own_copy if other == rank else folders["dense"] for other in range(2)]
    # Only the leader asks for the repository's code.
    monkeypatch.setattr("kvrelay.worker.loading.locate", lambda *_, **code: by_rank[0 if code else 1])
    error, prefix = (SetupError, "rank 1 did not load: .*") if rank else (ModelError, "")
    with pytest.raises(error, match=prefix + message):
        async with local_cluster(folders["dense"], prefill=0, decode_tp=2):
            pass
