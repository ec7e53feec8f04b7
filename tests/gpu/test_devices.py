"""Each tensor is on the device that its user expects. Without a GPU, only a simulated one can show that."""

import numpy as np
import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.kernels.gpu import packing
from kvrelay.models.decoder import Decoder
from kvrelay.models.graphs import GraphSizes
from kvrelay.models.lora.adapter import PeftAdapter
from kvrelay.models.options import ModelOptions
from kvrelay.protocol.job import Job, Sampling
from tests.gpu.conftest import DEVICE
from tests.gpu.simulated_cuda import CUDA, simulated_cuda
from tests.support import families
from tests.support.adapters import save_adapter
from tests.support.engines import finish, fix_costs, tokens_of

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests use the real GPU")


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x + torch.ones(2), lambda x: torch.ones(2)[x.long()], lambda x: x[:1].numpy(), lambda x: x * x.cpu()],
)
def test_the_simulated_gpu_refuses_to_mix_devices(mistake):
    with simulated_cuda(), pytest.raises(AssertionError, match="device"):
        mistake(torch.ones(2, device=CUDA))


@pytest.mark.parametrize(
    ("name", "quantization"), [("gpt_oss", "int4"), ("qwen3_next", None), ("deepseek_v3", "fp8"), ("brumby", None)]
)
def test_a_family_loads_and_serves_with_no_tensor_on_the_wrong_device(name, quantization, tmp_path, tmp_path_factory):
    folder, events = families.saved(name, tmp_path_factory), []
    adapter = None if name == "brumby" else save_adapter(families.peer(name), tmp_path, target_modules=["o_proj"])
    with simulated_cuda() as kernels:
        model = Decoder(folder, kernels, ModelOptions(quantization=quantization))
        model.graph_sizes = GraphSizes(decode=(2,), mixed=(24,))
        engine = Engine(model, 256, chunk_tokens=32, snapshot_slots=4, speculates=True)
        model.capture_graphs(engine.executor.pages)
        fix_costs(engine, step_s=0.1)  # At this price, drafts are worth their rows.
        if adapter:
            model.adapters["adapter"] = PeftAdapter(adapter).for_model(model)
        for job in ("cold", "cached"):
            sampling = Sampling(8, temperature=0)
            engine.submit(
                Job(job, [0] * 50, sampling, adapter="adapter" if adapter else ""), Purpose.GENERATE, events.append
            )
            finish(engine)
    assert len(tokens_of(events)) == 16 and any(event.drafted for event in events)


def test_a_large_block_passes_through_a_gpus_spare_memory_in_parts(monkeypatch):
    monkeypatch.setattr(packing, "MOST_STAGED_BYTES", 2000)
    states, staged = [LayerState(1, 1, width, torch.float32) for width in (10, 20, 4, 30, 6)], []
    content = np.random.default_rng(0).integers(256, size=70 * 4 * 16, dtype=np.uint8)
    with simulated_cuda() as kernels, monkeypatch.context() as patch:
        allocate = torch.empty_like
        patch.setattr(torch, "empty_like", lambda like, **to: staged.append(like.nbytes) or allocate(like, **to))
        store = PageStore(states, 2, CUDA, copier=kernels.copier)
        store.write_block(1, content)
        assert np.array_equal(store.read_block(1), content)
    assert np.array_equal(torch.cat([layer[1].flatten() for layer in store.layers]).view(torch.uint8), content)
    assert max(staged) <= 2000
