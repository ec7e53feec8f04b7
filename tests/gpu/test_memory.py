"""The default size of a GPU's KV cache."""

import weakref

import pytest
import torch

from kvrelay.cache.keys import blocks_for
from kvrelay.errors import SetupError
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.routing.costs import GPU_CHUNK_TOKENS
from kvrelay.settings import Settings
from kvrelay.worker.gpu_memory import default_pool_bytes
from kvrelay.worker.loading import load_engine, spare_bytes
from kvrelay.worker.resources import ResourceShare
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support import tiny

GIB = 1 << 30


@pytest.mark.parametrize(
    ("spare", "weights", "replayable", "pool"),
    [(63, 15, True, 45), (45, 33, True, 42), (60, 15, False, 34)],
    ids=["room for an update", "an update would take too much", "attention in plain torch"],
)
def test_the_pool_leaves_room_for_steps_and_for_an_update_that_is_cheap(spare, weights, replayable, pool):
    assert default_pool_bytes(spare * GIB, GIB, weights * GIB, replayable) == pool * GIB


def test_a_gpu_with_no_room_for_a_kv_cache_is_refused_with_the_figures():
    with pytest.raises(SetupError, match=r"has 2048 MiB of GPU memory .* may need 3072 MiB.*--pool-tokens"):
        default_pool_bytes(2 * GIB, GIB, 14 * GIB, replayable=True)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_the_largest_step_runs_within_the_workers_share_beside_the_default_pool(tmp_path):
    sizes = {"vocab_size": 128_256, "max_position_embeddings": 4096, "hidden_size": 512, "intermediate_size": 16_384}
    folder = tiny.save(tiny.random_model("llama", **sizes), tmp_path)
    settings, share = Settings(model=str(folder)), ResourceShare("cuda", (), 64 * GIB, 0.1)
    engine = load_engine("decode-0", settings, share)
    engine.calibrate()
    spans = [Span(range(blocks_for(GPU_CHUNK_TOKENS)), 0, GPU_CHUNK_TOKENS), *[Span([0], 0, 1)] * 255]
    engine.model.forward([0] * (GPU_CHUNK_TOKENS + 255), spans, engine.executor.pages, range(256))
    allowed = share.gpu_fraction * torch.cuda.mem_get_info()[1]
    assert allowed / 2 < torch.cuda.memory_reserved() < allowed
    assert spare_bytes(settings, share) > 0


def test_replaced_weights_are_freed_with_their_graphs_and_need_no_garbage_collection(tiny_folder):
    kernels = triton_kernels(torch.float32)
    if DEVICE.type == "cpu":
        kernels.new_recorder = lambda: lambda _: lambda: None  # Like a CUDA graph, it does not keep its action.
    model = Decoder(tiny_folder, kernels)
    model.capture_graphs(model.new_pool(1).layers)
    alive = weakref.ref(model)
    del model
    assert alive() is None
