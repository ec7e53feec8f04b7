"""NCCL inside CUDA graphs. NCCL refuses two ranks on one GPU, so the group here has one rank."""

import pytest
import torch

from kvrelay.bench.gpu.harness import ModelHarness
from kvrelay.distributed.process_group import RendezvousStore, init_process_group
from kvrelay.models.decoder import Decoder
from kvrelay.models.tensor_parallel import TensorParallelGroup
from tests.gpu.conftest import DEVICE, triton_kernels

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


class LoneRank(TensorParallelGroup):
    """It calls NCCL where a group of one would skip the collective."""

    calls = 0

    def all_reduce(self, partial):
        self.calls += 1
        self.process_group.allreduce([partial]).wait()
        return partial


def test_a_graph_captures_the_collectives_of_every_layer(tiny_folder):
    ranks = LoneRank()
    init_process_group(ranks, RendezvousStore(lambda _: None), DEVICE, "127.0.0.1")
    model = Decoder(tiny_folder, triton_kernels(torch.float32), ranks=ranks)
    harness = ModelHarness(model, 2, 40, 40)
    model.capture_graphs(harness.store.layers)
    captured = ranks.calls
    steps = [{0: range(30), 1: range(9)}, {0: range(30, 31), 1: range(9, 10)}]
    replayed = [harness.step(step) for step in steps]
    assert 0 < captured == ranks.calls
    for logits, step in zip(replayed, steps, strict=True):
        torch.testing.assert_close(logits, harness.step(step, eager=True), atol=1e-4, rtol=1e-4)
